from tests.backends.sabotaging import sabotage  # noqa: F401
