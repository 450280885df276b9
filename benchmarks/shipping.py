"""An int8 ResNet-18 on 200 crops of photographs: `--deep`, and a repair for speed."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import quantization

import leantensor as lt
from benchmarks.audit import BIN
from benchmarks.harness import Row, alternate, run
from benchmarks.models import resnet18
from benchmarks.zoo.cache import cached
from benchmarks.zoo.samples import crops

_RUN_BOTH = """
import pathlib, sys, numpy, onnxruntime
for model in sys.argv[2:]:
    session = onnxruntime.InferenceSession(model)
    for file in sorted(pathlib.Path(sys.argv[1]).iterdir()):
        session.run(None, dict(numpy.load(file)))
"""


def _quantise(path: Path) -> None:
    class Crops(quantization.CalibrationDataReader):
        feeds = iter([{"image": x} for x in crops(18, seed=1)])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    quantization.quantize_static(resnet18(), path, Crops())


def rows() -> Iterator[Row]:
    original, copy, images = (
        resnet18(),
        cached("resnet18_qdq_defaults.onnx", _quantise)(),
        crops(200),
    )
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "crops")).mkdir()
        for at, image in enumerate(images):
            np.savez(folder / f"{at:03}.npz", image=image)
        given = "--original", original, "--inputs", folder, "--deep", 2
        times = alternate(
            lambda: run(BIN / "leantensor", "audit", copy, *given),
            lambda: run(sys.executable, "-c", _RUN_BOTH, folder, copy, original),
            rounds=3,
        )
        yield Row(
            "`audit --deep 2`, int8 ResNet-18, 200 images",
            "both models on all",
            *times,
            target=1 / 3,
        )
        sets, output = [{"image": x} for x in images[:132]], Path(name, "mended.onnx")
        options = {"original": original, "min_agreement": 0.85, "prefer": "speed"}
        lt.repair(copy, sets, output=output, **options).raise_if_failed()
        mended, given, right = (onnxruntime.InferenceSession(x) for x in (output, copy, original))
    work = "int8 ResNet-18, `repair --min-agreement 0.85 --prefer speed`"
    unseen = np.concatenate(images[132:])
    after, before, answers = (
        x.run(None, {"image": unseen})[0].argmax(1) for x in (mended, given, right)
    )
    missed = (100 * float(np.mean(x != answers)) for x in (after, before))
    yield Row(f"{work}, other classes on 68 further images", "as quantised", *missed, "%")
    times = alternate(
        lambda: mended.run(None, sets[0]), lambda: right.run(None, sets[0]), rounds=30
    )
    yield Row(f"{work}, one image", "float32", *times, target=1)
