"""What is audited: its steps, and how to run a piece or the whole."""
