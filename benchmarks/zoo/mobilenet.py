"""MobileNetV3-Small, from the table in Howard et al., "Searching for MobileNetV3" (2019)."""

import numpy as np
import torch
from torch import nn

# Kernel, expanded channels, output channels, squeeze-and-excite, activation, stride.
_BLOCKS = [
    (3, 16, 16, True, nn.ReLU, 2),
    (3, 72, 24, False, nn.ReLU, 2),
    (3, 88, 24, False, nn.ReLU, 1),
    (5, 96, 40, True, nn.Hardswish, 2),
    *[(5, 240, 40, True, nn.Hardswish, 1)] * 2,
    (5, 120, 48, True, nn.Hardswish, 1),
    (5, 144, 48, True, nn.Hardswish, 1),
    (5, 288, 96, True, nn.Hardswish, 2),
    *[(5, 576, 96, True, nn.Hardswish, 1)] * 2,
]


def _convolution(before: int, after: int, kernel: int = 1, **options: int) -> nn.Module:
    layer = nn.Conv2d(before, after, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(layer, nn.BatchNorm2d(after, momentum=1))


class _Excite(nn.Sequential):
    def __init__(self, channels: int) -> None:
        squeezed = -(-channels // 32) * 8
        squeeze, excite = nn.Conv2d(channels, squeezed, 1), nn.Conv2d(squeezed, channels, 1)
        super().__init__(nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(), excite, nn.Hardsigmoid())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def untrained_mobilenet(photographs: list[np.ndarray]) -> nn.Module:
    """With seeded weights, and the batch statistics of these photographs."""
    torch.manual_seed(0)
    layers, channels = [_convolution(3, 16, 3, stride=2), nn.Hardswish()], 16
    for kernel, wide, after, excites, activation, stride in _BLOCKS:
        block = [_convolution(channels, wide), activation()] if wide != channels else []
        block += [_convolution(wide, wide, kernel, stride=stride, groups=wide), activation()]
        block += [_Excite(wide)] * excites + [_convolution(wide, after)]
        layers.append((_Residual if stride == 1 and after == channels else nn.Sequential)(*block))
        channels = after
    layers += [_convolution(channels, 576), nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(576, 1024), nn.Hardswish(), nn.Linear(1024, 1000))
    with torch.no_grad():
        network(torch.from_numpy(np.concatenate(photographs)))
    return network
