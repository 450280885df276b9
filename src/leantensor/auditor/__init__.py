"""The audit: replay each node on known inputs, and name those that come out wrong."""
