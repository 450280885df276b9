"""The `leantensor` command."""
