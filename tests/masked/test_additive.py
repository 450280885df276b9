import numpy as np
import pytest
import torch

import leantensor as lt

CALLS = {
    "softmax": lambda x, mask: lt.masked.softmax(x, mask, -1),
    "apply": lt.masked.apply,
    "out": lambda x, mask: lt.masked.apply(x, mask, out=x),
    "mean": lt.masked.mean,
    "moments": lt.masked.moments,
    "loss": lt.masked.reduce_loss,
    "confusion": lambda x, mask: lt.masked.confusion_counts(x, x, [0.5], mask=mask),
    "batch_norm": lambda x, mask: lt.masked.batch_norm(x, mask, None, None, axis=1, training=True),
}
CAUSAL = torch.nn.Transformer.generate_square_subsequent_mask(4)


@pytest.mark.parametrize("name", CALLS)
def test_torchs_causal_mask_is_refused(name):
    for x, mask in ((torch.ones(4, 4), CAUSAL), (np.ones((4, 4)), CAUSAL.numpy().astype(">f4"))):
        with pytest.raises(ValueError, match=r"mask holds -inf.*`mask == 0`"):
            CALLS[name](x, mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_which_values_give_an_additive_mask_away(dtype):
    def kept(value):
        mask = torch.tensor([[0, 1, value]], dtype=dtype).expand(2, 3)
        return lt.masked.sum(torch.ones(2, 3), mask)

    for value in (-1e4, torch.finfo(dtype).min, -np.inf, np.inf, np.nan, -np.nan):
        with pytest.raises(ValueError, match="additive"):
            kept(value)
    assert [kept(x) for x in (-9900, -1, torch.finfo(dtype).max, -0.0)] == [4, 4, 4, 2]


def test_compiled_code_refuses_it_too():
    compiled = torch.compile(CALLS["softmax"], fullgraph=True, backend="aot_eager")
    lt.assert_close(compiled(torch.ones(4, 4), (CAUSAL == 0).float()), CAUSAL.softmax(-1))
    with pytest.raises(ValueError, match="additive"):
        compiled(torch.ones(4, 4), CAUSAL)
