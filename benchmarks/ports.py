"""Ports of real networks, written as someone would who wants them faster.

None shares its original's names or structure. The tests plant faults in them.
"""

import copy
import itertools
import math
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.harness import Row, alternate
from leantensor.torch import audit_modules


def _fused(*layers: nn.Linear) -> nn.Linear:
    weight = torch.cat([x.weight for x in layers]).detach()
    fused = nn.Linear(*weight.shape[::-1], bias=layers[0].bias is not None)
    fused.weight = nn.Parameter(weight)
    if layers[0].bias is not None:
        fused.bias = nn.Parameter(torch.cat([x.bias for x in layers]).detach())
    return fused


class Attention(nn.Module):
    """One projection for all three, and tokens before heads."""

    def __init__(self, parts: list[nn.Linear], out: nn.Linear, width: int) -> None:
        super().__init__()
        self.qkv, self.out = _fused(*parts), copy.deepcopy(out)
        self.sizes, self.width = [x.out_features for x in parts], width
        self.scale = 1 / math.sqrt(width)

    def forward(
        self, x: torch.Tensor, mask: torch.Tensor, turn: torch.Tensor | None = None
    ) -> torch.Tensor:
        q, k, v = (y.unflatten(-1, (-1, self.width)) for y in self.qkv(x).split(self.sizes, -1))
        if turn is not None:
            q, k = _rotated(q, turn), _rotated(k, turn)
            k, v = (y.repeat_interleave(q.shape[2] // y.shape[2], 2) for y in (k, v))
        scores = torch.einsum("bthd,bshd->bhts", q, k) * self.scale
        weights = scores.masked_fill(~mask, -math.inf).softmax(-1)
        return self.out(torch.einsum("bhts,bshd->bthd", weights, v).flatten(2))


def _rotated(x: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    (a, b), (cos, sin) = x.chunk(2, -1), turn.to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class EncoderBlock(nn.Module):
    def __init__(self, layer: nn.Module, width: int) -> None:
        super().__init__()
        own, after = layer.attention.self, layer.attention.output
        self.mix = Attention([own.query, own.key, own.value], after.dense, width)
        self.first, self.second = map(copy.deepcopy, (after.LayerNorm, layer.output.LayerNorm))
        self.up, self.down = map(copy.deepcopy, (layer.intermediate.dense, layer.output.dense))
        self.act, self.drop = nn.GELU(), nn.Dropout(0.1)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = self.first(x + self.mix(x, mask))
        return self.second(x + self.drop(self.down(self.act(self.up(x)))))


class Encoder(nn.Module):
    """Of a BERT, such as MiniLM. It gives the last hidden state."""

    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        tables, config = bert.embeddings, bert.config
        self.words, self.norm = map(copy.deepcopy, (tables.word_embeddings, tables.LayerNorm))
        places = tables.position_embeddings.weight + tables.token_type_embeddings.weight[0]
        self.places = nn.Parameter(places.detach())
        width = config.hidden_size // config.num_attention_heads
        self.blocks = nn.ModuleList(EncoderBlock(x, width) for x in bert.encoder.layer)
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.words(ids) + self.places[: ids.shape[1]])
        for block in self.blocks:
            x = block(x, mask.bool()[:, None, None])
        return x


class DecoderBlock(nn.Module):
    def __init__(self, layer: nn.Module, width: int) -> None:
        super().__init__()
        own, mlp = layer.self_attn, layer.mlp
        self.mix = Attention([own.q_proj, own.k_proj, own.v_proj], own.o_proj, width)
        self.first, self.second = map(
            _norm, (layer.input_layernorm, layer.post_attention_layernorm)
        )
        self.up, self.down = _fused(mlp.gate_proj, mlp.up_proj), copy.deepcopy(mlp.down_proj)
        self.act = nn.SiLU()

    def forward(self, x: torch.Tensor, mask: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
        x = x + self.mix(self.first(x), mask, turn)
        gate, value = self.up(self.second(x)).chunk(2, -1)
        return x + self.down(self.act(gate) * value)


def _norm(theirs: nn.Module) -> nn.RMSNorm:
    norm = nn.RMSNorm(len(theirs.weight), theirs.variance_epsilon)
    norm.weight = copy.deepcopy(theirs.weight)
    return norm


class Angles(nn.Module):
    def __init__(self, base: float, width: int) -> None:
        super().__init__()
        self.base, self.width = base, width

    def forward(self, count: int) -> torch.Tensor:
        rates = 1 / self.base ** (torch.arange(0, self.width, 2) / self.width)
        angles = torch.outer(torch.arange(count).float(), rates)[:, None]
        return torch.stack([angles.cos(), angles.sin()])


class Decoder(nn.Module):
    """Of a Llama, such as SmolLM2. It gives the logits."""

    def __init__(self, llama: nn.Module) -> None:
        super().__init__()
        config, body = llama.config, llama.model
        self.words, self.norm = copy.deepcopy(body.embed_tokens), _norm(body.norm)
        self.angles = Angles(config.rope_parameters["rope_theta"], config.head_dim)
        self.blocks = nn.ModuleList(DecoderBlock(x, config.head_dim) for x in body.layers)
        self.eval()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x, count = self.words(ids), ids.shape[1]
        mask, turn = torch.ones(count, count, dtype=torch.bool).tril(), self.angles(count)
        for block in self.blocks:
            x = block(x, mask, turn)
        return F.linear(self.norm(x), self.words.weight)


def folded(resnet: nn.Module) -> nn.Module:
    """With each batch norm folded into the convolution before it, and channels last."""
    port = copy.deepcopy(resnet)
    for parent in list(port.modules()):
        children = list(parent.named_children())
        for (first, conv), (second, norm) in itertools.pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    return port.to(memory_format=torch.channels_last)


class Giving(nn.Module):
    """One field of what a Hugging Face model returns."""

    def __init__(self, model: nn.Module, field: str) -> None:
        super().__init__()
        self.model, self.field = model, field
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return getattr(self.model(ids, attention_mask=mask, use_cache=False), self.field)


def minilm() -> tuple[nn.Module, nn.Module, tuple[torch.Tensor, ...]]:
    """The port, its original and their arguments, as the two below give too."""
    bert = _pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    mask = (torch.arange(19) < torch.tensor([[19], [12]])).long()
    return Encoder(bert), Giving(bert, "last_hidden_state"), (_tokens(2, 19), mask)


def smollm2(tokens: int = 64) -> tuple[nn.Module, nn.Module, tuple[torch.Tensor, ...]]:
    llama = _pretrained("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    return Decoder(llama), Giving(llama, "logits"), (_tokens(1, tokens),)


def resnet18() -> tuple[nn.Module, nn.Module, tuple[torch.Tensor, ...]]:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    from benchmarks.models import _build_resnet18

    model = _build_resnet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    image = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    return folded(model), model, (image,)


def _pretrained(kind: str, name: str) -> nn.Module:
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def _tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1000, 20000, shape, generator=torch.Generator().manual_seed(0))


def rows() -> Iterator[Row]:
    port, original, args = smollm2()

    def audit() -> None:
        assert audit_modules(port, original, args).verdict == "clean"

    with torch.no_grad():
        times = alternate(audit, lambda: (port(*args), original(*args)), rounds=5)
    work = "`audit_modules`, a port of SmolLM2-135M, 64 tokens"
    yield Row(work, "one forward pass of each", *times, target=0.1)
