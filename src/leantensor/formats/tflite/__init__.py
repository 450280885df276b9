"""LiteRT's files."""
