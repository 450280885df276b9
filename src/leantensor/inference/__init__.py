"""`GraphModel`: a model on a backend, planned once and run many times."""
