"""Pair a copy with its original: inputs, outputs and inner tensors. It knows no format."""
