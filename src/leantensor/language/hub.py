"""Tokenizers, processors and settings from a Hugging Face folder or id. None of its code is run."""

import importlib.util
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from leantensor.program.errors import one_line

_ID = re.compile(r"([\w][\w.-]*/)?[\w][\w.-]*")
_MODEL_FILE = re.compile(r"\.(onnx|ort|pb|bin|pt2?|pth|safetensors|gguf|json|py)$", re.IGNORECASE)
_EXTRA = 'the extra: in the folder of leantensor, pip install ".[transformers]"'
_SKIP_TWO_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
_NO_LIMIT = 10**8


def names_hub_model(source: object) -> bool:
    """Whether it is a folder of weights for transformers, or looks like an id and is no file."""
    if not isinstance(source, str | os.PathLike):
        return False
    if (path := Path(source)).is_dir():
        has_weights = any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*"))
        return (path / "config.json").is_file() and (has_weights or not any(path.rglob("*.onnx")))
    is_id = isinstance(source, str) and _ID.fullmatch(source) and not _MODEL_FILE.search(source)
    return bool(is_id) and not os.path.lexists(path)


def require(*packages: str) -> None:
    for name in (x for x in packages if importlib.util.find_spec(x) is None):
        raise ImportError(f"{name} is missing; it comes with {_EXTRA}")


@contextmanager
def loading(what: str, source: object) -> Iterator[Any]:
    """Gives transformers, kept quiet, and makes one line of whatever goes wrong in it."""
    if importlib.util.find_spec("transformers") is None and not os.path.exists(str(source)):
        raise FileNotFoundError(f"{source}: no such file; a Hugging Face id needs {_EXTRA}")
    require("transformers")
    import transformers

    log = transformers.utils.logging
    level, has_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity(log.CRITICAL)
    log.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:
        why = one_line(str(error).strip().partition("\n")[0] or error)
        if "trust_remote_code" in str(error):
            why = "it needs code of its own, which is never run; build it with FILE.py:FUNCTION"
        elif isinstance(error, OSError) and not os.path.exists(str(source)):
            raise FileNotFoundError(
                f"{source}: no such file, and the Hugging Face hub says: {why}"
            ) from error
        raise ValueError(f"cannot load {what} from {str(source)!r}: {why}") from error
    finally:
        log.set_verbosity(level)
        if has_bars:
            log.enable_progress_bar()


class Homes:
    """Where to look for what goes with a model, in order."""

    def __init__(
        self, places: Sequence[str | os.PathLike[str]], *, is_first_chosen: bool = False
    ) -> None:
        self._places = [os.fspath(x) for x in places]
        self._sources = self._places[:1] if is_first_chosen else self._places  # of a processor

    @cached_property
    def tokenizer(self) -> Any:
        """tokenizer.json is taken as it is, since a model's own class may rebuild it otherwise."""
        place, file = self._find(
            "a tokenizer", "tokenizer.json", "tokenizer_config.json", "vocab.txt"
        )
        with loading("a tokenizer", place) as transformers:
            is_whole = file.name == "tokenizer.json"
            kind = transformers.PreTrainedTokenizerFast if is_whole else transformers.AutoTokenizer
            return kind.from_pretrained(place, trust_remote_code=False)

    def processor(self, kind: str) -> Any:
        """`kind` is AutoImageProcessor or AutoFeatureExtractor."""
        place, _ = self._find("a processor", "preprocessor_config.json", "processor_config.json")
        with loading("a processor", place) as transformers:
            return getattr(transformers, kind).from_pretrained(place, trust_remote_code=False)

    def setting(self, *names: str) -> Any:
        """The first of these in any file of settings, or None."""
        return next((x[n] for n in names for x in self._settings if x.get(n) is not None), None)

    @cached_property
    def context(self) -> int | None:
        names = "max_target_positions", "max_position_embeddings", "n_positions", "context_length"
        sizes = [self.setting(*names), self.setting("model_max_length")]
        if isinstance(sizes[0], int) and self.setting("model_type") in _SKIP_TWO_POSITIONS:
            sizes[0] -= 2
        return min(
            (int(x) for x in sizes if isinstance(x, int) and 0 < x < _NO_LIMIT), default=None
        )

    @cached_property
    def _settings(self) -> list[dict[str, Any]]:
        names = (
            "generation_config.json",
            "config.json",
            "genai_config.json",
            "tokenizer_config.json",
        )
        found = []
        for file in filter(None, (file_in(place, x) for place in self._places for x in names)):
            try:
                settings = dict(json.loads(file.read_bytes()))
            except (ValueError, TypeError) as error:
                raise ValueError(
                    f"{file} does not hold settings in JSON: {one_line(error)}"
                ) from None
            inner = (settings.get(x) for x in ("model", "text_config", "decoder"))
            found += [settings, *(x for x in inner if isinstance(x, dict))]
        return found

    def _find(self, what: str, *names: str) -> tuple[str, Path]:
        for place in self._sources:
            for file in filter(None, (file_in(place, x) for x in names)):
                return place, file
        where = " or ".join(map(repr, self._sources)) or "the model"
        raise ValueError(f"{where} does not have {what}; give its folder or id with --processor")


def file_in(place: str, name: str) -> Path | None:
    if os.path.isdir(place) or not names_hub_model(place):
        return path if (path := Path(place, name)).is_file() else None
    require("huggingface_hub")
    from huggingface_hub import hf_hub_download

    with suppress(OSError, ValueError):
        return Path(hf_hub_download(place, name))
    return None
