"""Pool MiniLM's token vectors into sentence embeddings, with little padding and with much.

It downloads Xenova/all-MiniLM-L6-v2, and needs `pip install huggingface_hub tokenizers`.
"""

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import leantensor as lt
from leantensor.torch.nn import MaskedBatchNorm1d

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sleeps.",
    "A kitten is taking a long nap on the sofa.",
    "Interest rates rose for the third time this year.",
]


def token_vectors(model: lt.GraphModel, length: int) -> tuple[np.ndarray, np.ndarray]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding(length=length)
    encoded = tokenizer.encode_batch(SENTENCES)
    ids, mask = np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return model.execute(inputs)["last_hidden_state"], mask


def results(vectors: np.ndarray, mask: np.ndarray | None) -> dict[str, object]:
    norm = MaskedBatchNorm1d(vectors.shape[2], momentum=1.0)
    norm(torch.from_numpy(vectors).transpose(1, 2), mask)
    return {
        "embeddings": lt.masked.mean(vectors, None if mask is None else mask[..., None], axis=1),
        "batch-norm mean": norm.running_mean,
        "batch-norm variance": norm.running_var,
    }


if __name__ == "__main__":
    minilm = lt.GraphModel(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    short, long = token_vectors(minilm, 16), token_vectors(minilm, 128)
    masked = results(*short), results(*long)
    plain = results(short[0], None), results(long[0], None)
    print(f"{'change from 16 to 128 tokens':<30}{'masked':>10}{'unmasked':>10}")
    for name in masked[0]:
        changes = (lt.compare(b[name], a[name]).relative_l2 for a, b in (masked, plain))
        print(f"{name:<30}" + "".join(f"{change:>10.1e}" for change in changes))
    lt.assert_close(*masked)
    first, *others = masked[0]["embeddings"]
    for sentence, other in zip(SENTENCES[1:], others, strict=True):
        print(f"similarity {lt.compare(first, other).cosine:5.2f}: {SENTENCES[0]!r}, {sentence!r}")
