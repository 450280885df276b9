"""Bare loops that fill `out` and know no framework."""
