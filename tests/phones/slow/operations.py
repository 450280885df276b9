"""A hundred common operations, at awkward sizes."""

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
# They all take one image of 1 x 6 x 7 x 9.
OPERATIONS = {
    "relu": F.relu,
    "relu6": lambda x: F.relu6(5 * x),
    "gelu": F.gelu,
    "silu": F.silu,
    "mish": F.mish,
    "gelu, tanh": lambda x: F.gelu(x, approximate="tanh"),
    "elu": lambda x: F.elu(x, 0.7),
    "selu": F.selu,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.3),
    "prelu": nn.PReLU(6),
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "hardtanh": lambda x: F.hardtanh(x, -0.3, 2),
    "softplus": lambda x: F.softplus(x, 2),
    "logsigmoid": F.logsigmoid,
    "glu": lambda x: F.glu(x, 1),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": lambda x: x.abs().log(),
    "log1p": lambda x: x.abs().log1p(),
    "sqrt": lambda x: x.abs().sqrt(),
    "rsqrt": lambda x: x.abs().rsqrt(),
    "erf": torch.erf,
    "sin": torch.sin,
    "cos": torch.cos,
    "pow": lambda x: x**3,
    "reciprocal": torch.reciprocal,
    "sign": torch.sign,
    "floor": torch.floor,
    "round": lambda x: (x.mul(2).floor() / 2).round(),
    "clamp": lambda x: x.clamp(-0.5, 0.25),
    "add, alpha": lambda x: torch.add(x, x[:, :1], alpha=3),
    "rsub": lambda x: 1 - x,
    "div, floor": lambda x: torch.div(x, 0.3, rounding_mode="floor"),
    "remainder": lambda x: x % -0.7,
    "fmod": lambda x: x.fmod(0.7),
    "maximum": lambda x: torch.maximum(x, x[..., :1]),
    "where": lambda x: torch.where(x > 0, x, x[:, :1]),
    "masked_fill": lambda x: x.masked_fill(x < 0, 3),
    "cast": lambda x: (3 * x).int().float(),
    "integer division": lambda x: ((9 * x).int() // 2).float(),
    "sum": lambda x: x.sum((1, 3)),
    "mean": lambda x: x.mean((2, 3), True),
    "amax": lambda x: x.amax(1),
    "var": lambda x: x.var(2),
    "std": lambda x: x.std((1, 2), correction=0),
    "norm": lambda x: x.norm(dim=1),
    "logsumexp": lambda x: x.logsumexp(2),
    "cumsum": lambda x: x.cumsum(2),
    "argmax": lambda x: x.argmax(1),
    "topk": lambda x: x.topk(3).values,
    "any": lambda x: (x > 1).any(2),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(2),
    "normalize": F.normalize,
    "layer_norm": nn.LayerNorm([7, 9]),
    "group_norm": nn.GroupNorm(2, 6),
    "instance_norm": nn.InstanceNorm2d(6),
    "batch_norm": nn.BatchNorm2d(6),
    "rms_norm": nn.RMSNorm(9, 1e-3),
    "linear": nn.Linear(9, 17),
    "matmul": lambda x: x @ x.mT,
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "conv2d": nn.Conv2d(6, 5, (3, 2), (2, 3), 1),
    "conv2d, depthwise": nn.Conv2d(6, 12, 3, 1, 2, 2, 6),
    "conv2d, same": nn.Conv2d(6, 4, 2, padding="same", groups=2),
    "conv1d": nn.Sequential(nn.Flatten(2), nn.Conv1d(6, 3, 5, 3, 2)),
    "conv_transpose2d": nn.ConvTranspose2d(6, 3, 3, 2, 1, 1),
    "max_pool2d": nn.MaxPool2d(3, 2, 1),
    "max_pool2d, ceil": nn.MaxPool2d(2, ceil_mode=True),
    "avg_pool2d": nn.AvgPool2d(3, 2, 1),
    "avg_pool2d, ceil": nn.AvgPool2d(2, ceil_mode=True),
    "avg_pool2d, divisor": nn.AvgPool2d(2, divisor_override=3),
    "avg_pool2d, no padding counted": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "adaptive_avg_pool2d": nn.AdaptiveAvgPool2d((3, 4)),
    "nearest": lambda x: F.interpolate(x, (10, 13)),
    "nearest, by a factor": nn.Upsample(scale_factor=1.5),
    "bilinear": lambda x: F.interpolate(x, (10, 4), mode="bilinear"),
    "bilinear, corners": lambda x: F.interpolate(x, (10, 13), mode="bilinear", align_corners=True),
    "bilinear, by a factor": nn.Upsample(scale_factor=1.5, mode="bilinear"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x[:, :4], 2),
    "pad": lambda x: F.pad(x, (1, 2, 0, 3), value=0.5),
    "pad, negative": lambda x: F.pad(x, (-1, 2)),
    "pad, reflect": nn.ReflectionPad2d((2, 1, 0, 3)),
    "pad, replicate": nn.ReplicationPad2d(2),
    "slice": lambda x: x[:, 1::2, -5:, :-1:3],
    "permute": lambda x: x.permute(0, 3, 1, 2).flatten(1, 2),
    "cat": lambda x: torch.cat([x, x[:, :, :2]], 2),
    "stack": lambda x: torch.stack(x.unbind(1)[::-1], -1),
    "split": lambda x: x.split(4, 3)[2] * 2,
    "flip": lambda x: x.flip(1, 3),
    "roll": lambda x: x.roll((2, -1), (1, 3)),
    "repeat": lambda x: x.repeat(1, 2, 1, 3),
    "tril": lambda x: x.tril(-1),
    "gather": lambda x: x.gather(2, x.argmax(2, True)),
    "index": lambda x: x[:, torch.tensor([5, 0, 0])],
    "embedding": lambda x: F.embedding((x > 0).long()[0, 0], x[0, 0]),
}


class Sweep(nn.Module):
    """Side by side, since a conversion takes seconds however small it is."""

    def __init__(self, names):
        super().__init__()
        self.parts = nn.ModuleDict({name: Doing(OPERATIONS[name]) for name in names})
        self.eval()

    def forward(self, x):
        return tuple(part(x) for part in self.parts.values())


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def image():
    return (torch.randn(1, 6, 7, 9, generator=torch.Generator().manual_seed(0)),)
