"""One file for each runtime that we know. Like the worker, they import only NumPy."""
