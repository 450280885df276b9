"""Repair of a GGUF file: its flaws, and a type for each tensor."""
