"""Audits that start from a PyTorch module: of its export, and of its compiled form."""
