"""Run real models on the `numpy` backend and on ONNX Runtime, and print how far they are apart."""

import numpy as np

import leantensor as lt
from benchmarks import models


def main() -> None:
    tokens = models.token_inputs(2, 19)
    for name, path, inputs in (
        ("MiniLM", models.minilm(), tokens),
        ("int8 MiniLM", models.quantised_minilm(), tokens),
        ("ResNet-18", models.resnet18(), {"image": np.ones((1, 3, 224, 224), np.float32)}),
        ("distilgpt2", models.distilgpt2(), {"input_ids": tokens["input_ids"]}),
        ("piper", models.piper(), models.piper_inputs()),
    ):
        results = [lt.GraphModel(path, x).execute(inputs) for x in ("numpy", "onnxruntime")]
        error = max(lt.compare(*(x[key] for x in results)).relative_l2 for key in results[0])
        print(f"{name:<12} relative L2 error {error:.1e}")


if __name__ == "__main__":
    main()
