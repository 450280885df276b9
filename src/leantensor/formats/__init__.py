"""What the audit needs of each format of model."""
