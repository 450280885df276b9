"""Catch an additive attention mask, in which 0 keeps: read as ours, it means its opposite."""

import numpy as np

from leantensor.arrays.dtypes import Array, kind_of

HIDING = -1e4  # the mildest value that models add to hide a position
ADVICE = (
    "as an additive attention mask does, but here nonzero means keep; pass a bool mask, which for "
    "an additive one is `mask == 0`"
)


def refuse_additive(mask: Array) -> None:
    if kind_of(mask.dtype) != "float" or not mask.size:
        return
    stored = mask[(*(slice(None if step else 1) for step in mask.strides), ...)]
    # As integers, the bits of a float rise with its magnitude: signed for the positive ones, and
    # unsigned for the negative. That needs no temporary, and is fast for half precision too.
    for kind, limit in (("i", np.inf), ("u", HIDING)):
        bits = np.dtype(f"{kind}{mask.itemsize}").newbyteorder(mask.dtype.byteorder)
        if (largest := stored.view(bits).max()) >= np.array(limit, mask.dtype).view(bits):
            raise ValueError(f"mask holds {np.array(largest, bits).view(mask.dtype)}, {ADVICE}")
