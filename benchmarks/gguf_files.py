"""The audit and the repair of SmolLM2 as GGUF, against a script that runs both models once."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import leantensor as lt
from benchmarks import llama_cpp
from benchmarks.audit import BIN, tree_peak_mib
from benchmarks.exporters import SMOLLM2
from benchmarks.harness import MIB, Row, run
from benchmarks.language import SEEN, UNSEEN

_TOKENS, _ORIGINAL_MIB = 256, 513
_AUDIT = "from leantensor.cli.main import main; main()"
_ONCE = """
import subprocess, sys, torch, transformers
tool, file, original, text = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(original)
with torch.no_grad():
    model(**tokenizer(open(text).read(), return_tensors="pt"))
once = "-n", "1", "-c", "512", "-no-cnv", "--no-warmup"
subprocess.run([tool, "-m", file, "-f", text, *once], check=True, stdin=subprocess.DEVNULL)
"""


def rows() -> Iterator[Row]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    backend, tool = f"llama.cpp:lib={llama_cpp.build()}", llama_cpp.build() / "bin/llama-completion"
    with tempfile.TemporaryDirectory() as folder:
        text, output = Path(folder, "seen.txt"), Path(folder, "mended.gguf")
        text.write_text(tokenizer.decode(tokenizer(f"{SEEN} {SEEN}")["input_ids"][:_TOKENS]))
        given = "--original", SMOLLM2, "--text", text, "--backend", backend
        run(BIN / "leantensor", "audit", llama_cpp.smollm2("Q4_K_M"), *given)  # It compiles.
        for kind in ("F16", "Q4_K_M"):
            path, start = llama_cpp.smollm2(kind), time.perf_counter()
            run(sys.executable, "-c", _ONCE, tool, path, SMOLLM2, text)
            middle = time.perf_counter()
            peak = tree_peak_mib(_AUDIT, "audit", path, *given)
            yield Row(
                f"`audit --text`, SmolLM2-135M in {kind}, {_TOKENS} tokens",
                "a script that runs both once",
                *(time.perf_counter() - middle, middle - start, "s", 1 / 5),
                *(peak, _ORIGINAL_MIB + path.stat().st_size / MIB + 1024),
            )

        def kl(path: Path, words: str) -> float:
            return lt.audit(path, original=SMOLLM2, text=words, backend=backend).language.kl

        usual = llama_cpp.smollm2("Q4_K_M")
        budget = 0.7 * kl(usual, text.read_text())
        run(BIN / "leantensor", "repair", usual, *given, "--max-kl", budget, "-o", output)
        work, pair = "`repair --max-kl`, SmolLM2-135M as GGUF", (output, usual)
        kls = (1000 * kl(x, UNSEEN) for x in pair)
        yield Row(f"{work}, KL on other text", "Q4_K_M", *kls, "millinats", 1 / 0.85)
        yield Row(f"{work}, size", "Q4_K_M", *(x.stat().st_size / MIB for x in pair), "MiB", 1)
