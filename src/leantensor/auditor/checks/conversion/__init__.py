"""Compare a converted model with its original, region by region."""
