"""The search for inputs that show a fault."""
