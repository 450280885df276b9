"""`--module FILE.py:FUNCTION`: the user's function that builds a module and its arguments."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple, Self

from leantensor.auditor.findings import Progress
from leantensor.auditor.gate import Gate
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.program.errors import did_you_mean, one_line

_NAME = "leantensor_module_builder"


class Builder(NamedTuple):
    file: Path
    function: str

    @classmethod
    def parse(cls, text: str, other_options: Mapping[str, object]) -> Self:
        """None of `other_options` may be set."""
        file, _, function = text.rpartition(":")
        if not (file.endswith(".py") and function.isidentifier()):
            raise ValueError(f"--module is {text!r}; it must look like build.py:make")
        if name := next((x for x, value in other_options.items() if value), None):
            raise ValueError(f"--{name} cannot be given with --module")
        Path(file).stat()
        return cls(Path(file), function)

    def audit(
        self, model: Path, backend: str | None, progress: Progress, gate: Gate
    ) -> AuditReport:
        if importlib.util.find_spec("torch") is None:
            raise ImportError('--module needs PyTorch: pip install "leantensor[torch]"')
        from leantensor.torch.audits.exported.audit import run_export_audit
        from leantensor.torch.audits.values import Arguments

        with self._running():
            built = self._build()
            if not (isinstance(built, tuple | list) and len(built) in (2, 3)):
                raise TypeError(
                    f"{self.function}() returned a {type(built).__name__}; it must return "
                    "(module, args) or (module, args, kwargs)"
                )
            arguments = Arguments.checked(built[1], built[2] if len(built) == 3 else None)
            return run_export_audit(built[0], arguments, model, backend, {}, progress, gate)

    def _build(self) -> Any:
        spec = importlib.util.spec_from_file_location(_NAME, self.file.absolute())
        assert spec
        assert spec.loader
        script = sys.modules[_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(script)
        if not callable(function := getattr(script, self.function, None)):
            hint = did_you_mean(self.function, vars(script))
            raise ValueError(f"{self.file} has no function {self.function!r}{hint}")
        return function()

    @contextmanager
    def _running(self) -> Iterator[None]:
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
