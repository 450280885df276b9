"""Segment reductions as a plain float64 loop."""

import numpy as np


def reduce_by_loop(data, indices, segment_ids, segments, mode, weights=None):
    data = data.astype(np.float64)
    weights = np.ones(len(indices)) if weights is None else weights.astype(np.float64)
    out = np.zeros((segments, *data.shape[1:]))
    for segment in range(segments):
        chosen = segment_ids == segment
        rows, w = data[indices[chosen]], weights[chosen]
        if not len(rows):
            continue
        if mode in ("max", "min"):
            out[segment] = getattr(rows, mode)(axis=0)
            continue
        divisor = {"sum": 1, "mean": w.sum(), "sqrt_n": np.sqrt((w * w).sum())}[mode]
        out[segment] = np.tensordot(w, rows, 1) / divisor if divisor else 0
    return out
