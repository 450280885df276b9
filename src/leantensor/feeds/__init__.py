"""The inputs and expected outputs that users give, checked against a program."""
