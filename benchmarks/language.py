"""The audit and the repair of SmolLM2, against a plain script that decodes with both models."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import exporters
from benchmarks.audit import BIN, tree_peak_mib
from benchmarks.harness import MIB, Row, run

PROMPT = "Why is the sky blue?"
SEEN = (
    "The lighthouse stood on a spit of grey rock at the mouth of the river. For ninety years a "
    "keeper had climbed its stairs each evening to trim the wick and wind the clockwork that "
    "turned the lens. When the lamp was finally wired for electricity, the last keeper stayed on "
    "for another winter, because nobody had told him where else to go. He kept the log as he "
    "always had, noting the wind, the state of the sea and the ships that passed. In the spring a"
    " clerk from the harbour office came out by boat, read the log from cover to cover, and asked"
    " whether he would like to teach at the school for pilots. He said that he would think about "
    "it, and then he went upstairs to polish the brass. Bread needs only flour, water, salt and "
    "time. The yeast eats the sugars in the flour and gives off gas, which the stretchy network "
    "of gluten traps in thousands of small bubbles. A slow rise in a cool room gives more flavour"
    " than a quick one in a warm kitchen, because acids have longer to build up. In the oven the "
    "bubbles swell, the starch sets, and the crust turns brown."
)
UNSEEN = (
    "A bicycle stays upright mostly because it is steered. When it begins to fall to the left, "
    "the front wheel turns left too, and the wheels run back under the rider. Skilled riders do "
    "this without noticing, which is why the trick is so hard to explain to a child. The best "
    "advice is to look ahead, keep moving and let the arms relax. After an afternoon of wobbling,"
    " most people never forget it. Engineers argued for a century about whether the spinning "
    "wheels help, and they finally built a machine whose wheels could not, to settle the "
    "question. It balanced anyway."
)
_AUDIT = "from leantensor.cli.main import main; main()"
_DECODE = """
import sys, numpy as np, onnxruntime, torch, transformers
session = onnxruntime.InferenceSession(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2], dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
turns = [{"role": "user", "content": sys.argv[3]}]
given = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
model.generate(**given, max_new_tokens=32, min_new_tokens=32, do_sample=False)
names = [x.name for x in session.get_inputs()]
cache = {x: np.zeros((1, 3, 0, 64), np.float32) for x in names if "past" in x}
ids, total = given["input_ids"].numpy(), 0
for _ in range(32):
    total += ids.size
    feeds = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **cache}
    feeds["position_ids"] = np.arange(total - ids.size, total)[None]
    logits, *present = session.run(None, {x: feeds[x] for x in names})
    cache, ids = dict(zip(cache, present)), logits[:, -1:].argmax(-1)
"""


def plain_kl(path: Path, text: str) -> float:
    """By ONNX Runtime and PyTorch alone, one token after another."""
    import onnxruntime
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(exporters.SMOLLM2)(text)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        exporters.SMOLLM2, dtype=torch.float32
    )
    with torch.no_grad():
        right = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    session, rows = onnxruntime.InferenceSession(path), []
    names = [x.name for x in session.get_inputs()]
    cache = {x: np.zeros((1, 3, 0, 64), np.float32) for x in names if "past" in x}
    for at, token in enumerate(ids):
        feeds = {"input_ids": [[token]], "attention_mask": [[1] * (at + 1)], "position_ids": [[at]]}
        feeds = {name: np.array(x) for name, x in feeds.items() if name in names}
        logits, *present = session.run(None, feeds | cache)
        cache = dict(zip(cache, present, strict=True))
        rows.append(torch.tensor(logits[0, 0]).double().log_softmax(-1))
    return float((right.exp() * (right - torch.stack(rows))).sum(-1).mean())


def rows() -> Iterator[Row]:
    models = {
        "Optimum, float32": exporters.smollm2_optimum(),
        "Optimum, 4 bits": exporters.smollm2_optimum_4bit(),
        "onnxruntime-genai, float32": exporters.smollm2_genai(),
        "onnxruntime-genai, 4 bits": exporters.smollm2_genai_4bit(),
    }
    original = "--original", exporters.SMOLLM2
    run(
        BIN / "leantensor",
        "audit",
        models["onnxruntime-genai, 4 bits"],
        "--prompt",
        "Hi",
        "--steps",
        1,
    )
    for name, folder in models.items():
        model, start = folder / "model.onnx", time.perf_counter()
        run(sys.executable, "-c", _DECODE, model, exporters.SMOLLM2, PROMPT)
        middle = time.perf_counter()
        peak = tree_peak_mib(_AUDIT, "audit", model, *original, "--prompt", PROMPT)
        seconds = time.perf_counter() - middle
        work, peer = (
            f"`audit --prompt`, SmolLM2-135M from {name}",
            "a script that decodes with both",
        )
        yield Row(work, peer, seconds, middle - start, "s", 1 / 8, peak, 4096)
        if "4 bits" in name:
            yield from _repair(name, model, seconds)


def _repair(name: str, model: Path, audit_seconds: float) -> Iterator[Row]:
    work = f"`repair --max-kl`, SmolLM2-135M from {name}"
    with tempfile.TemporaryDirectory() as folder:
        text, output = Path(folder, "seen.txt"), Path(folder, "out", "model.onnx")
        text.write_text(SEEN)
        output.parent.mkdir()
        given = (
            "--original",
            exporters.SMOLLM2,
            "--text",
            text,
            "--max-kl",
            plain_kl(model, SEEN) / 2,
        )
        start = time.perf_counter()
        run(BIN / "leantensor", "repair", model, *given, "-o", output)
        yield Row(
            f"{work}, time", "its audit", time.perf_counter() - start, audit_seconds, "s", 1 / 5
        )
        kls = (1000 * plain_kl(x, UNSEEN) for x in (output, model))
        yield Row(f"{work}, KL on other text", "as quantised", *kls, "millinats", 2)
        sizes = (
            sum(y.stat().st_size for y in x.parent.glob("model.onnx*")) for x in (output, model)
        )
        yield Row(f"{work}, size", "as quantised", *(x / MIB for x in sizes), "MiB", 1 / 1.25)
