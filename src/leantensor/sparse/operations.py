"""The functions of `leantensor.ops`, one row each."""

import numpy as np

from leantensor.sparse.table import (
    DENSIFYING,
    DIVISION,
    INTERSECTION,
    PRODUCT,
    REDUCTION,
    ROUNDING,
    UNION,
    ZERO_PRESERVING,
    row,
)

abs = row("abs", np.abs, ZERO_PRESERVING)
absolute = row("absolute", np.absolute, ZERO_PRESERVING)
arcsin = row("arcsin", np.arcsin, ZERO_PRESERVING)
arcsinh = row("arcsinh", np.arcsinh, ZERO_PRESERVING)
arctan = row("arctan", np.arctan, ZERO_PRESERVING)
arctanh = row("arctanh", np.arctanh, ZERO_PRESERVING)
ceil = row("ceil", np.ceil, ZERO_PRESERVING)
conj = row("conj", np.conj, ZERO_PRESERVING)
conjugate = row("conjugate", np.conjugate, ZERO_PRESERVING)
copy = row("copy", np.copy, ZERO_PRESERVING)
expm1 = row("expm1", np.expm1, ZERO_PRESERVING)
floor = row("floor", np.floor, ZERO_PRESERVING)
imag = row("imag", np.imag, ZERO_PRESERVING)
log1p = row("log1p", np.log1p, ZERO_PRESERVING)
negative = row("negative", np.negative, ZERO_PRESERVING)
real = row("real", np.real, ZERO_PRESERVING)
round = row("round", np.round, ROUNDING)
sign = row("sign", np.sign, ZERO_PRESERVING)
sin = row("sin", np.sin, ZERO_PRESERVING)
sinh = row("sinh", np.sinh, ZERO_PRESERVING)
sqrt = row("sqrt", np.sqrt, ZERO_PRESERVING)
square = row("square", np.square, ZERO_PRESERVING)
tan = row("tan", np.tan, ZERO_PRESERVING)
tanh = row("tanh", np.tanh, ZERO_PRESERVING)

arccos = row("arccos", np.arccos, DENSIFYING)
arccosh = row("arccosh", np.arccosh, DENSIFYING)
cos = row("cos", np.cos, DENSIFYING)
cosh = row("cosh", np.cosh, DENSIFYING)
exp = row("exp", np.exp, DENSIFYING)
log = row("log", np.log, DENSIFYING)
log10 = row("log10", np.log10, DENSIFYING)
log2 = row("log2", np.log2, DENSIFYING)
reciprocal = row("reciprocal", np.reciprocal, DENSIFYING)

add = row("add", np.add, UNION)
subtract = row("subtract", np.subtract, UNION)
maximum = row("maximum", np.maximum, UNION)
minimum = row("minimum", np.minimum, UNION)

multiply = row("multiply", np.multiply, INTERSECTION)

divide = row("divide", np.divide, DIVISION)
true_divide = row("true_divide", np.true_divide, DIVISION)
mod = row("mod", np.mod, DIVISION)
floor_divide = row("floor_divide", np.floor_divide, DIVISION)

mean = row("mean", np.mean, REDUCTION)
sum = row("sum", np.sum, REDUCTION)

matmul = row("matmul", np.matmul, PRODUCT)
