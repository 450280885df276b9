"""Tiny seeded models of several families, made by llama.cpp's own converter."""

import io
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
import torch
import transformers

from benchmarks import llama_cpp
from benchmarks.language import SEEN, UNSEEN
from tests.cli.conftest import command  # noqa: F401

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 5e4}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 1e4,
}
FAMILIES = {
    "llama": ("Llama", {**SIZES, "rope_parameters": LLAMA3, "rms_norm_eps": 1e-5}),
    "qwen2": ("Qwen2", {**SIZES, "rope_parameters": YARN}),
    "gpt2": ("GPT2", {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 256, "n_ctx": 256}),
    "gemma2": ("Gemma2", {**SIZES, "sliding_window": 16, "query_pre_attn_scalar": 64}),
    "qwen3_moe": (
        "Qwen3Moe",
        {
            **SIZES,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 256,
            "norm_topk_prob": True,
        },
    ),
}


def merged_bytes():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {
        "special_tokens": ["<|start|>", "<|stop|>", "<|endoftext|>"],
        "initial_alphabet": letters,
    }
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=512, show_progress=False, **options)
    core.train_from_iterator([SEEN, UNSEEN, "12345678 1987 " * 20], trainer)
    ends = {"bos_token": "<|start|>", "eos_token": "<|stop|>"}
    found = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **ends)
    found.chat_template = "{% for x in messages %}<|start|>{{ x.content }}<|stop|>{% endfor %}"
    return found


def pieces(folder):
    """Gemma's converter reads only SentencePiece's own file."""
    options = {"model_type": "bpe", "byte_fallback": True, "add_dummy_prefix": False}
    options |= {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "minloglevel": 2}
    options |= {"unk_piece": "<unk>", "bos_piece": "<bos>", "eos_piece": "<eos>"}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    train = sentencepiece.SentencePieceTrainer.train
    train(
        sentence_iterator=iter([SEEN, UNSEEN]),
        model_writer=(kept := io.BytesIO()),
        vocab_size=512,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(kept.getvalue())
    return transformers.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)


def save(name, folder):
    kind, sizes = FAMILIES[name]
    folder.mkdir()
    tokenizer = pieces(folder) if name == "gemma2" else merged_bytes()
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = getattr(transformers, f"{kind}Config")(vocab_size=512, **sizes, **ends)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # Ones and zeros would hide a vector that is out of place.
        weight.data += torch.randn_like(weight) * (0.05 if weight.ndim > 1 else 0.2)
    model.to(torch.float32 if name == "llama" else torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Each family has a folder, `NAME-F16.gguf` and `NAME-Q4_K_M.gguf`."""
    home = tmp_path_factory.mktemp("made")
    for name in FAMILIES:
        save(name, home / name)
    llama_cpp.convert({home / f"{x}-F16.gguf": (home / x, "f16") for x in FAMILIES}, "gpt-2")
    for name in FAMILIES:
        llama_cpp.tool(
            "llama-quantize", home / f"{name}-F16.gguf", home / f"{name}-Q4_K_M.gguf", "Q4_K_M"
        )
    return SimpleNamespace(home=home, backend=f"llama.cpp:lib={llama_cpp.build()},threads=1")
