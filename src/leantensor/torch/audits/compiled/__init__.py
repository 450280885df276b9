"""Hold `torch.compile` to the eager code."""
