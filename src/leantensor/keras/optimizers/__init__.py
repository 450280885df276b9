"""Keras's optimisers, with their arguments and state, that update only the rows of a table in use.

A table is a variable with a sparse gradient, or a 2-D one named "embeddings", whose rows in use are
those with a gradient other than 0. Every other variable is updated as Keras would.
"""

from leantensor.keras.optimizers._loss_scale import accept_sparse_gradients
from leantensor.keras.optimizers._optimizers import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop"]

accept_sparse_gradients()
