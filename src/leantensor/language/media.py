"""Texts, pictures and sounds as the arrays that an encoder or a classifier reads."""

import os
from collections.abc import Iterator
from math import gcd
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.language.hub import Homes, require
from leantensor.language.request import File, Request
from leantensor.program.errors import LimitError, one_line

Arrays = dict[str, Array]
LONGEST_WINDOW = 2048  # tokens
_MOST_SECONDS = 600


def encoded(request: Request, homes: Homes) -> Iterator[tuple[str, Arrays]]:
    """Each set's label and arrays. Pictures and sounds each go with all prompts, as CLIP needs."""
    prompts = list(request.prompts or ())
    words = _tokens(homes, prompts) if prompts and (request.images or request.audio) else {}
    if request.images:
        require("PIL")
        processor = homes.processor("AutoImageProcessor")
        for file in request.images:  # type: ignore[union-attr]
            yield (
                os.fspath(file),
                words | _arrays(processor(images=_picture(file), return_tensors="np")),
            )
    if request.audio:
        require("soundfile", "scipy")
        processor = homes.processor("AutoFeatureExtractor")
        for file in request.audio:  # type: ignore[union-attr]
            rate = processor.sampling_rate
            options = {"sampling_rate": rate, "return_tensors": "np", "return_attention_mask": True}
            for label, sound in _sounds(file, rate, getattr(processor, "n_samples", None)):
                yield label, words | _arrays(processor(sound, **options))
    for at, prompt in enumerate(() if words else prompts, start=1):
        yield f"prompt {at}", _tokens(homes, [prompt])
    if request.text is not None:
        longest = min(homes.context or LONGEST_WINDOW, LONGEST_WINDOW)
        found = windows(homes.tokenizer, request.read_text(), longest)
        for label, tokens in zip(labels(request.text_label, len(found)), found, strict=True):
            ids = np.array([tokens])
            yield (
                label,
                {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0},
            )


def windows(tokenizer: Any, text: str, longest: int) -> list[list[int]]:
    """Each has the special tokens that a whole text gets."""
    plain, whole = (
        tokenizer(text, add_special_tokens=x, verbose=False)["input_ids"] for x in (False, True)
    )
    start = next(
        at for at in range(len(whole) - len(plain) + 1) if whole[at : at + len(plain)] == plain
    )
    before, after = whole[:start], whole[start + len(plain) :]
    step = max(longest - len(before) - len(after), 1)
    return [before + plain[at : at + step] + after for at in range(0, max(len(plain), 1), step)]


def labels(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}, window {at + 1}" for at in range(count)]


def check_length(count: int, homes: Homes) -> None:
    if count > (longest := min(homes.context or LONGEST_WINDOW, LONGEST_WINDOW)):
        raise LimitError(
            f"a prompt has {count:,} tokens, and the limit is {longest:,}; give it as text"
        )


def _tokens(homes: Homes, prompts: list[str]) -> Arrays:
    options = {"return_token_type_ids": True, "return_tensors": "np", "verbose": False}
    found = _arrays(homes.tokenizer(prompts, padding=len(prompts) > 1, **options))
    check_length(found["input_ids"].shape[1], homes)
    return found


def _arrays(batch: Any) -> Arrays:
    return {name: np.asarray(x) for name, x in batch.items()}


def _picture(file: File) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as picture:
            return ImageOps.exif_transpose(picture).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{file} cannot be read as a picture: {one_line(error)}") from None


def _sounds(file: File, rate: int, longest: int | None) -> Iterator[tuple[str, Array]]:
    """In one channel, at the model's rate, and in windows if the model takes only so much."""
    import soundfile
    from scipy.signal import resample_poly

    try:
        if not 0 < (seconds := soundfile.info(file).duration) <= _MOST_SECONDS:
            raise LimitError(
                f"{file} lasts {seconds:,.0f} s; allowed are up to {_MOST_SECONDS} s, and over 0"
            )
        samples, own = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise ValueError(f"{file} cannot be read as sound: {one_line(error)}") from None
    sound = resample_poly(samples.mean(1), rate // gcd(rate, own), own // gcd(rate, own))
    parts = np.split(sound, range(longest, len(sound), longest)) if longest else [sound]
    return zip(labels(os.fspath(file), len(parts)), parts, strict=True)
