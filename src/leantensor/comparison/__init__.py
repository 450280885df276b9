"""How two arrays differ, in one pass and constant memory."""
