"""Hold a module to another that it should equal."""
