"""The checks. Each yields findings, and none reads what another has found."""
