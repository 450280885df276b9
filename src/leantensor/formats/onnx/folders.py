"""The files of a model, from one of them or from the folder that an exporter wrote."""

import glob
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from leantensor.backends.registry import PHONE_FILES
from leantensor.files.onnx_models import files_of_model
from leantensor.graph.loader import ModelSource
from leantensor.program.errors import list_names

_DECODERS = ("decoder_model_merged", "decoder_model", "decoder_with_past_model")
_PART = re.compile(rf"({'|'.join(_DECODERS)}|encoder_model)(.*\.onnx)")  # as Optimum names them
_KEPT = re.compile(
    r"\.onnx|\.safetensors|config\.json$|^(tokenizer|vocab|merges|spiece|chat_template)"
)


class ModelFiles(NamedTuple):
    main: ModelSource  # the decoder's first call, or the whole model
    later: Path | None = None  # the decoder's calls with a cache, if they have a file of their own
    encoder: Path | None = None
    folder: Path | None = None  # where its tokenizer and its settings may be

    @property
    def paths(self) -> list[Path]:
        return [Path(x) for x in self[:3] if isinstance(x, str | os.PathLike)]


def files_of(model: ModelSource, *, with_siblings: bool) -> ModelFiles:
    """With `with_siblings`, a decoder's file brings along the others that it needs."""
    if not isinstance(model, str | os.PathLike):
        return ModelFiles(model)
    path = Path(model)
    folder = path if path.is_dir() else path.parent
    home = (
        folder.parent if folder.name == "onnx" and not (folder / "config.json").exists() else folder
    )
    if not path.is_dir():
        part = _PART.fullmatch(path.name)
        is_decoder = with_siblings and part and part[1] in _DECODERS and path.exists()
        return (
            _parts(folder, part[2], part[1], home)
            if part and is_decoder
            else ModelFiles(model, folder=home)
        )
    if (path / "genai_config.json").is_file():
        return _by_genai(path)
    folder = path if any(path.glob("*.onnx")) or not (path / "onnx").is_dir() else path / "onnx"
    names = sorted(x.name for x in folder.glob("*.onnx"))
    parts = [x for x in map(_PART.fullmatch, names) if x and x[1] in _DECODERS]
    endings = {x[2] for x in parts}
    if "model.onnx" in names or (len(names) == 1 and not parts):
        return ModelFiles(folder / ("model.onnx" if len(names) > 1 else names[0]), folder=home)
    if ending := ".onnx" if ".onnx" in endings else endings.pop() if len(endings) == 1 else None:
        first = min((x[1] for x in parts if x[2] == ending), key=_DECODERS.index)
        return _parts(folder, ending, first, home)
    found = f"it holds {list_names(names)}; name one of them" if names else "it holds no .onnx file"
    raise ValueError(f"{str(model)!r} is a folder, and {found}")


def _parts(folder: Path, ending: str, decoder: str, home: Path) -> ModelFiles:
    def find(stem: str) -> Path | None:
        options = (folder / f"{stem}{x}" for x in (ending, ".onnx"))
        return next((x for x in options if x.is_file()), None)

    if decoder == _DECODERS[0]:
        return ModelFiles(folder / f"{decoder}{ending}", None, find("encoder_model"), home)
    first, later = find(_DECODERS[1]), find(_DECODERS[2])
    return ModelFiles(
        first or folder / f"{decoder}{ending}",
        later if first else None,
        find("encoder_model"),
        home,
    )


def _by_genai(folder: Path) -> ModelFiles:
    config = folder / "genai_config.json"
    try:
        parts = json.loads(config.read_bytes())["model"]
        encoder = parts.get("encoder", {}).get("filename")
        return ModelFiles(
            folder / parts["decoder"]["filename"], None, encoder and folder / encoder, folder
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{config} does not name the decoder's file") from None


def all_files_of(model: ModelSource | None) -> set[Path]:
    """What a report must not be written over: also weights, the other parts and the settings."""
    if not isinstance(model, str | os.PathLike) or not os.path.exists(model):
        return set()
    if Path(model).suffix.lower() == ".gguf":
        return set(
            Path(model).parent.glob(
                re.sub(r"-\d{5}-of-", "-?????-of-", glob.escape(Path(model).name))
            )
        )
    if Path(model).suffix.lower() in PHONE_FILES:
        return {Path(model)}
    if not os.path.isdir(model):
        return {
            x for path in files_of(model, with_siblings=True).paths for x in files_of_model(path)
        }
    return {
        x for x in (*Path(model).glob("*"), *Path(model).glob("onnx/*")) if _KEPT.search(x.name)
    }
