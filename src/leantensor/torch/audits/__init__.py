"""Audits that start from a PyTorch module: of its export, its compiled form and a port."""
