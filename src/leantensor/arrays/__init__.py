"""Zero-copy views of users' arrays, and what is known about their dtypes."""
