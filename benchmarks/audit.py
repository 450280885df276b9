"""Auditing real models, against dumping every tensor and against merely running them."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, alternate, run
from benchmarks.models import minilm, token_inputs
from benchmarks.zoo.seeded import unet
from benchmarks.zoo.sources import cat_image, cat_pixels, dinov2, whisper_encoder, whisper_features

BIN = Path(sys.executable).parent
AUDIT = "import sys, leantensor as lt; assert lt.audit(sys.argv[1], sys.argv[2]).verdict == 'clean'"
RUN_ONCE = """
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
"""
EXPOSE_EVERY_TENSOR = """
import sys, numpy, onnx, onnxruntime
model = onnx.load(sys.argv[1])
names = {name for node in model.graph.node for name in node.output}
names -= {value.name for value in model.graph.output}
model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
session = onnxruntime.InferenceSession(model.SerializeToString())
del model
session.run(None, dict(numpy.load(sys.argv[2])))
"""


def tree_peak_mib(script: str, *arguments: object) -> float:
    """The peak of the summed resident memory of a new Python process and its descendants.

    It is sampled every 5 ms, and is never less than one process's own exact peak. Pages
    that processes share count once for each. Linux only.
    """
    peak = 0
    with subprocess.Popen([sys.executable, "-c", script, *map(str, arguments)]) as process:
        while process.poll() is None:
            statuses = "".join(_statuses(process.pid))
            now, highest = (re.findall(rf"{x}:\s+(\d+)", statuses) for x in ("VmRSS", "VmHWM"))
            peak = max([peak, sum(map(int, now)), *map(int, highest)])
            time.sleep(0.005)
    if process.returncode:
        raise RuntimeError(f"the script ended with status {process.returncode}")
    return peak / 1024


def _statuses(pid: int) -> Iterator[str]:
    with suppress(OSError):  # it has just ended
        yield Path(f"/proc/{pid}/status").read_text()
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield from _statuses(int(child))


def against_one_run(name: str, model: Path, inputs: Path, folder: Path) -> Iterator[Row]:
    audit, further = (BIN / "leantensor", "audit", model, "--inputs", inputs), []
    for shift in (1, 2):
        further += ["--inputs", folder / f"shifted-{shift}.npz"]
        np.savez(further[-1], **{n: np.roll(x, shift, -1) for n, x in np.load(inputs).items()})
    one, three, peer = alternate(
        lambda: run(*audit),
        lambda: run(*audit, *further),
        lambda: run(sys.executable, "-c", RUN_ONCE, model, inputs),
        rounds=3,
    )
    work, label = f"`leantensor audit`, {name}", "ONNX Runtime, one run"
    yield Row(work, label, one, peer, target=1 / 6)
    yield Row(f"{work}, each further set", label, (three - one) / 2, peer, target=1 / 3)


def rows() -> Iterator[Row]:
    from polygraphy.json import save_json

    model = minilm()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "small.npz", **token_inputs(2, 19))
        np.savez(folder / "large.npz", **token_inputs(8, 256))
        save_json([token_inputs(2, 19)], str(folder / "inputs.json"))
        polygraphy = [BIN / "polygraphy", "run", model, "--onnxrt", "--onnx-outputs", "mark", "all"]
        polygraphy += ["--load-inputs", folder / "inputs.json"]

        def dump_and_compare() -> None:
            run(*polygraphy, "--save-outputs", folder / "outputs.json")
            run(*polygraphy, "--load-outputs", folder / "outputs.json")

        times = alternate(
            lambda: run(BIN / "leantensor", "audit", model, "--inputs", folder / "small.npz"),
            dump_and_compare,
            rounds=3,
        )
        yield Row("`leantensor audit`, MiniLM 2 × 19", "Polygraphy, two runs", *times, target=1)
        for case in (
            ("MiniLM 8 × 256", model, folder / "large.npz"),
            ("Whisper-tiny encoder", whisper_encoder(), whisper_features()),
            ("DINOv2-small", dinov2(), cat_pixels()),
            ("a U-Net", unet(), cat_image()),
        ):
            yield from against_one_run(*case, folder)
        peaks = [
            tree_peak_mib(x, model, folder / "large.npz") for x in (AUDIT, EXPOSE_EVERY_TENSOR)
        ]
        peer = "ONNX Runtime, every tensor exposed"
        yield Row(
            "`audit`, MiniLM 8 × 256, peak memory with its worker", peer, *peaks, "MiB", target=2
        )
