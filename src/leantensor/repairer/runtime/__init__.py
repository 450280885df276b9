"""Edits that take a model round a fault of its runtime."""
