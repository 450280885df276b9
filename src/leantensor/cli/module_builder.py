"""`FILE.py:FUNCTION`: the user's function that builds a module and its arguments."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from leantensor.program.errors import did_you_mean, one_line

if TYPE_CHECKING:
    from leantensor.torch.audits.values import Arguments


def names_function(text: str) -> bool:
    file, _, function = text.rpartition(":")
    return file.endswith(".py") and function.isidentifier()


class ModuleSource(NamedTuple):
    file: Path
    function: str

    @classmethod
    def parse(cls, option: str, text: str) -> Self:
        if not names_function(text):
            raise ValueError(f"{option} is {text!r}; it must look like build.py:make")
        file, _, function = text.rpartition(":")
        Path(file).stat()
        return cls(Path(file), function)

    def build(self) -> tuple[Any, "Arguments | None"]:
        """The module, and its arguments if the function gives them."""
        if importlib.util.find_spec("torch") is None:
            raise ImportError(f'{self.file} needs PyTorch: pip install "leantensor[torch]"')
        from leantensor.torch.audits.values import Arguments

        built = self._call()
        if callable(built):
            return built, None
        if not (isinstance(built, tuple | list) and len(built) in (2, 3)):
            raise TypeError(
                f"{self.function}() returned a {type(built).__name__}; it must return "
                "(module, args) or (module, args, kwargs)"
            )
        return built[0], Arguments.checked(built[1], built[2] if len(built) == 3 else None)

    def _call(self) -> Any:
        name = f"leantensor_builder_{len(sys.modules)}"  # two files may both be loaded
        spec = importlib.util.spec_from_file_location(name, self.file.absolute())
        assert spec
        assert spec.loader
        script = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(script)
        if not callable(function := getattr(script, self.function, None)):
            hint = did_you_mean(self.function, vars(script))
            raise ValueError(f"{self.file} has no function {self.function!r}{hint}")
        return function()

    @contextmanager
    def running(self) -> Iterator[None]:
        """As a script, it can import its neighbours. An error in it is given with its line."""
        folder = str(self.file.absolute().parent)
        sys.path.insert(0, folder)
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [x.lineno for x in frames if x.filename == str(self.file.absolute())]
            if not lines:
                raise
            what = f"{type(error).__name__}: {one_line(error)}"
            raise RuntimeError(f"{self.file}:{lines[-1]} raised {what}") from error
        finally:
            sys.path.remove(folder)
