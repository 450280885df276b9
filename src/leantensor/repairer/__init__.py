"""Mend a model: the remedies, the searches among them, and the check of the result."""
