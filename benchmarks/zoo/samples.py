"""Sentences, photographs and speech."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks.models import piper
from benchmarks.zoo.cache import arrays

SENTENCES = [
    "The committee met in Lisbon on Tuesday, and agreed to postpone the vote until spring.",
    "I did not enjoy this film at all.",
]
# "The quick brown fox jumps over the lazy dog."
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."
SAMPLE_RATE = 16_000


def tokens(repository: str, texts: list[str], *names: str) -> dict[str, np.ndarray]:
    """The ids and the mask of a padded batch, and any other inputs that are named."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="np")
    return {name: batch[name].astype(np.int64) for name in ("input_ids", "attention_mask", *names)}


def photograph(name: str, size: int = 224) -> np.ndarray:
    """One of scikit-image's, normalised as for ImageNet: (1, 3, size, size)."""
    import skimage

    return _normalised(getattr(skimage.data, name)(), size)


def _normalised(picture: np.ndarray, size: int) -> np.ndarray:
    import skimage

    pixels = skimage.transform.resize(picture, (size, size))
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def calibration_photographs() -> list[np.ndarray]:
    names = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field")
    return [x for name in names for x in (photograph(name), photograph(name)[..., ::-1].copy())]


def _piper_settings() -> dict:
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json"
    return json.loads(Path(hf_hub_download("rhasspy/piper-voices", name)).read_text())


@arrays
def piper_phonemes() -> dict[str, np.ndarray]:
    table = _piper_settings()["phoneme_id_map"]
    ids = [table[x][0] for x in f"^_{'_'.join(PHONEMES)}_$"]
    # Scales of zero silence the voice's random operators.
    return {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1, 0])}


def speech() -> np.ndarray:
    """The sentence, as Piper speaks it."""
    from scipy.signal import resample_poly

    sound = onnxruntime.InferenceSession(piper()).run(None, dict(np.load(piper_phonemes())))[0]
    rate = _piper_settings()["audio"]["sample_rate"]
    return resample_poly(sound.ravel(), SAMPLE_RATE, rate).astype(np.float32)


def crops(count: int, seed: int = 0) -> list[np.ndarray]:
    """Seeded squares of scikit-image's colour photographs, each as `photograph` gives it."""
    import skimage

    names = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "retina")
    pictures, random, found = (
        [getattr(skimage.data, x)() for x in names],
        np.random.default_rng(seed),
        [],
    )
    for at in range(count):
        picture = pictures[at % len(pictures)]
        side = int(min(picture.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(size - side + 1) for size in picture.shape[:2])
        found.append(_normalised(picture[top : top + side, left : left + side], 224))
    return found
