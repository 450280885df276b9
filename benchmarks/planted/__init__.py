"""Random graphs with planted faults, and how many of those the audit names."""
