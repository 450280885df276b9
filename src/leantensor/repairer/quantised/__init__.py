"""Bring a quantised or broken copy back towards its original."""
