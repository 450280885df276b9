"""Faults planted in ports of real networks. Each must be named, and named alone."""

import copy
import functools

import pytest
import torch
from torch import nn

from benchmarks import ports
from leantensor.torch import audit_modules

BUILD = {"minilm": ports.minilm, "smollm2": lambda: ports.smollm2(16), "resnet18": ports.resnet18}


@functools.lru_cache(1)
def _built(name):
    return BUILD[name]()


def fresh(name):
    port, original, args = _built(name)
    torch.manual_seed(0)
    return copy.deepcopy(port), original, args


def setting(name, value):
    return lambda module: setattr(module, name, value)


def reweighting(change):
    return lambda module: module.weight.data.copy_(change(module.weight.data).clone())


def interleave_keys(qkv):
    """As a converter to the other rotary convention does."""
    keys = qkv.weight.data[576:768]
    keys.copy_(keys.view(3, 2, 32, -1).transpose(1, 2).flatten(0, 2).clone())


FAULTS = [
    ("minilm", "blocks.1.act", setting("approximate", "tanh"), "code"),
    ("minilm", "blocks.4.first", setting("eps", 1e-3), "code"),
    ("minilm", "blocks.2.mix", setting("scale", 1 / 8), "code"),
    ("minilm", "blocks.3.mix.out", reweighting(torch.t), "weight_transposed"),
    ("minilm", "blocks.5.down", nn.Linear.reset_parameters, "weight_initial"),
    ("minilm", "blocks.0.drop", nn.Module.train, "training_mode"),
    ("smollm2", "blocks.7.mix.qkv", interleave_keys, "weight_permuted"),
    ("smollm2", "blocks.20.second", nn.RMSNorm.reset_parameters, "weight_initial"),
    ("smollm2", "blocks.0.first", setting("eps", 1e-6), "code"),
    ("smollm2", "blocks.12.up", reweighting(lambda x: x.roll(len(x) // 2, 0)), "weight_misplaced"),
    ("smollm2", "angles", setting("base", 10_000), "code"),
    ("resnet18", "layer2.0.conv2", reweighting(lambda x: x.transpose(2, 3)), "weight_transposed"),
    ("resnet18", "layer3.1.conv1", setting("padding_mode", "replicate"), "code"),
    ("resnet18", "layer4.0.downsample.0", lambda x: x.bias.data.zero_(), "code"),
]


@pytest.mark.parametrize(("name", "path", "plant", "cause"), FAULTS, ids=[x[1] for x in FAULTS])
def test_a_planted_fault_is_named_alone(name, path, plant, cause):
    port, original, args = fresh(name)
    plant(port.get_submodule(path))
    found = audit_modules(port, original, args).culprits
    assert [(x.module, x.cause) for x in found] == [(path, cause)]
    assert found[0].original_source


def test_another_layers_weight_and_a_second_fault_in_one_run():
    port, original, args = fresh("minilm")
    port.blocks[2].up.weight = copy.deepcopy(port.blocks[3].up.weight)
    port.blocks[5].act = nn.ReLU()
    found = {x.module: x for x in audit_modules(port, original, args).culprits}
    assert found.keys() == {"blocks.2.up", "blocks.5.act"}
    assert "layer.3.intermediate.dense.weight" in found["blocks.2.up"].message
    assert found["blocks.2.up"].original_module == "model.encoder.layer.2.intermediate.dense"


@pytest.mark.parametrize("name", BUILD)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_port_is_clean(name, dtype):
    port, original, args = fresh(name)
    report = audit_modules(port.to(dtype), original, args)
    assert (report.verdict, bool(report.conversion.losses)) == ("clean", dtype == torch.bfloat16)


def test_a_sound_ports_gradients_are_clean():
    assert audit_modules(*fresh("minilm"), backward=True).verdict == "clean"
