"""The text of `python -c`, which starts a worker: TARGET FOLDER [NAME PATH]...

Each NAME is a package or module that is lent to this environment from PATH. Putting its folder on
`sys.path` would lend our NumPy and our runtimes along with it.
"""

import sys

sys.path[:] = filter(None, sys.path)  # not the current folder


def _boot(target: str, folder: str, *lent: str) -> None:
    import importlib.util
    import types

    class Lender:
        @staticmethod
        def find_spec(name: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
            if name in lent[::2]:
                return importlib.util.spec_from_file_location(name, lent[lent.index(name) + 1])
            return None

    sys.meta_path.append(Lender)  # last, so its own copy comes first
    # Always this very leantensor, without an `__init__` that an older Python may not read.
    package = sys.modules["leantensor"] = types.ModuleType("leantensor")
    package.__path__ = [lent[1]]
    importlib.import_module("leantensor.backends.worker.main").main(target, folder)


if __name__ == "__main__":
    _boot(*sys.argv[1:])
