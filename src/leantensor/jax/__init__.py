"""The segment and masked functions with JAX arrays out, under `jit`, `grad` and `vmap`.

Under a transformation a bad index cannot raise: its segment becomes NaN, and `checkify` reports it.
`grad` gives a table a row-sparse gradient, and `lazy` makes an optax optimiser follow those rows.
"""

from leantensor.jax import masked
from leantensor.jax._gradients import grad, value_and_grad
from leantensor.jax._lazy import lazy
from leantensor.jax._wrappers import for_jax
from leantensor.segment import bags, gradients, reductions, softmax

__all__ = [
    "embedding_bag",
    "grad",
    "lazy",
    "masked",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_softmax",
    "segment_sqrt_n",
    "segment_sum",
    "sparse_segment_grad",
    "sparse_segment_max",
    "sparse_segment_mean",
    "sparse_segment_min",
    "sparse_segment_sqrt_n",
    "sparse_segment_sum",
    "sparse_segment_weights_grad",
    "value_and_grad",
]

embedding_bag = for_jax(bags.embedding_bag, "weight", __name__)
segment_max = for_jax(reductions.segment_max, "data", __name__)
segment_mean = for_jax(reductions.segment_mean, "data", __name__)
segment_min = for_jax(reductions.segment_min, "data", __name__)
segment_softmax = for_jax(softmax.segment_softmax, "data", __name__)
segment_sqrt_n = for_jax(reductions.segment_sqrt_n, "data", __name__)
segment_sum = for_jax(reductions.segment_sum, "data", __name__)
sparse_segment_grad = for_jax(gradients.sparse_segment_grad, "data", __name__)
sparse_segment_max = for_jax(reductions.sparse_segment_max, "data", __name__)
sparse_segment_mean = for_jax(reductions.sparse_segment_mean, "data", __name__)
sparse_segment_min = for_jax(reductions.sparse_segment_min, "data", __name__)
sparse_segment_sqrt_n = for_jax(reductions.sparse_segment_sqrt_n, "data", __name__)
sparse_segment_sum = for_jax(reductions.sparse_segment_sum, "data", __name__)
sparse_segment_weights_grad = for_jax(gradients.sparse_segment_weights_grad, "data", __name__)
