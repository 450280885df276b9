"""Operations are declared once, free of any framework; a front end for each reads them."""
