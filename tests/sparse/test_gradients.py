import numpy as np
import pytest
import torch

import leantensor as lt

MATRIX = lt.SparseTensor([[0, 1]], np.float32([2]), (2, 2))
USES = {
    "@": lambda p: MATRIX @ p,
    "reflected @": lambda p: p @ MATRIX,
    "+": lambda p: MATRIX + p,
    "reflected *": lambda p: p * MATRIX,
    "ops": lambda p: lt.ops.sin(p),
    "values": lambda p: lt.SparseTensor([[0], [1]], p[0], (2,)),
    "rows": lambda p: lt.IndexedSlices(p, [0, 1], (2, 2)),
    "from_torch": lambda p: lt.SparseTensor.from_torch(p.to_sparse()),
    "rows from_torch": lambda p: lt.IndexedSlices.from_torch(p.to_sparse(1)),
    "list of weights": lambda p: lt.segment_sum(torch.ones(2), [0, 0], weights=list(p[0])),
}


@pytest.mark.parametrize("use", USES)
def test_a_gradient_is_refused_not_dropped(use):
    parameter = torch.nn.Parameter(torch.ones(2, 2))
    with pytest.raises(TypeError, match=r"requires? a gradient"):
        USES[use](parameter)
    with torch.no_grad():
        lt.assert_close(USES[use](parameter), USES[use](parameter.detach()))


def test_a_tangent_is_refused_and_the_advice_works():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(TypeError, match="to_torch"):
        MATRIX @ torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2))
    parameter = torch.nn.Parameter(torch.ones(2, 2))
    (MATRIX.to_torch() @ parameter).sum().backward()
    assert parameter.grad.tolist() == [[0, 0], [2, 2]]
