"""Compare two checkpoints or dumps, tensor by tensor."""
