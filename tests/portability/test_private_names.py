import re
from pathlib import Path

import leantensor

PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._[A-Za-z]\w*|from torch[\w.]* import .*\b_\w+|jax\._src|keras\.src"
)
# `torch._check` is documented, and the libraries are found through the file of `torch._C`.
ALLOWED = re.compile(r"leantensor[\w.]+|torch\._check\(|torch\._C\.__file__|\"torch\.[\w.]+\"")


def test_private_names_stay_in_one_file_for_each_framework():
    found = [
        f"{path.name}: {match.group()}"
        for path in Path(leantensor.__file__).parent.rglob("*.py")
        if not path.name.endswith("_internals.py")
        for match in PRIVATE.finditer(ALLOWED.sub("", path.read_text(encoding="utf-8")))
    ]
    assert found == []
