from types import SimpleNamespace

import pytest

from tests.cli.conftest import command  # noqa: F401
from tests.language import tiny


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    model, tokenizer = tiny.save_original(folder)
    return SimpleNamespace(folder=folder, model=model, tokenizer=tokenizer)
