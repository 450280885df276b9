import pytest
import torch

from leantensor.torch import nn
from leantensor.torch.distributed import register_sparse_hook


@pytest.mark.parametrize("lengths", [None, [1, 4]])
def test_sync_changes_nothing_without_a_process_group(lengths):
    x = torch.randn(2, 3, 4)
    got, expected = (nn.MaskedBatchNorm1d(3, sync=s)(x, lengths=lengths) for s in (True, False))
    assert torch.equal(got, expected)


def test_conversion_turns_sync_on_and_never_off():
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), nn.MaskedBatchNorm1d(3))
    assert "sync" not in repr(nn.convert_batch_norm(model))
    nn.convert_batch_norm(model, sync=True)
    assert repr(nn.convert_batch_norm(model)).count("sync=True") == 2


def test_bad_arguments():
    with pytest.raises(TypeError, match="model is a Linear; it must be a DistributedDataParallel"):
        register_sparse_hook(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="sync is 'yes'"):
        nn.MaskedBatchNorm1d(3, sync="yes")
    with pytest.raises(ValueError, match="process_group was given, but sync is False"):
        nn.convert_batch_norm(torch.nn.BatchNorm1d(3), process_group=object())
