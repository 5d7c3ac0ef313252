"""The rarer elementwise functions, the tests of values, and the activations."""

import math
import statistics

import numpy as np

from table import INTEGERS, case
from table.arithmetic import function, method, one, two, wide

# Formulas share their loads, stores and casts, which table/arithmetic.py runs in every dtype.
FEW = ("float64", "float32", "bfloat16")
BRIEFLY = {"dtypes": ("float64", "float32"), "draws": 2}

erfc = np.vectorize(math.erfc, otypes=[float])
normal_quantile = np.vectorize(statistics.NormalDist().inv_cdf, otypes=[float])

for name, reference, inputs in [
    ("expm1", np.expm1, one()),
    ("exp2", np.exp2, one()),
    ("log1p", np.log1p, one(-0.9, 9)),
    ("log2", np.log2, one(0.1, 9)),
    ("log10", np.log10, one(0.1, 9)),
    ("tan", np.tan, one(-1.4, 1.4)),
    ("asin", np.arcsin, one(-0.9, 0.9)),
    ("acos", np.arccos, one(-0.9, 0.9)),
    ("atan", np.arctan, one()),
    ("sinh", np.sinh, one()),
    ("cosh", np.cosh, one()),
    ("asinh", np.arcsinh, one()),
    ("acosh", np.arccosh, one(1.1, 9)),
    ("atanh", np.arctanh, one(-0.9, 0.9)),
    ("erfc", erfc, one()),
    ("erfinv", lambda x: normal_quantile((x + 1) / 2) / math.sqrt(2), one(-0.99, 0.99)),
    ("logit", lambda x: np.log(x / (1 - x)), one(0.05, 0.95)),
    ("deg2rad", np.deg2rad, one()),
    ("rad2deg", np.rad2deg, one()),
    ("frac", lambda x: x - np.trunc(x), one(-9, 9)),
    ("atan2", np.arctan2, two()),
    ("hypot", np.hypot, two()),
    ("logaddexp", np.logaddexp, two()),
    ("copysign", np.copysign, two()),
    ("xlogy", lambda a, b: a * np.log(b), two(0.1, 9)),
    ("fmax", np.fmax, two()),
    ("fmin", np.fmin, two()),
]:
    case(name, function(name), wide(reference), inputs, **BRIEFLY)

for name in ("floor", "ceil", "trunc", "round", "sign"):
    case(
        name,
        method(name),
        getattr(np, name),
        one(-9, 9),
        dtypes=("float64", "float32", "int32"),
        draws=2,
    )


def three(draw):
    x, y = two()(draw)
    return [x, y, draw.values(draw.broadcastable_to(x.shape), 0.2, 2)]


case(
    "clamp",
    lambda fw, x: (x.clamp(-1, 1), fw.clamp(x, min=0), x.clone().clamp_(max=0), x.clamp_min(1)),
    lambda x: (x.clip(-1, 1), x.clip(0), x.clip(max=0), x.clip(1)),
    one(),
    dtypes=(*FEW, "int32"),
    roundings=2,
)
case("clamp_tensors", method("clamp"), np.clip, three, **BRIEFLY)
case("lerp", method("lerp"), lambda a, b, weight: a + weight * (b - a), three, **BRIEFLY)
case(
    "addcmul",
    lambda fw, *x: fw.addcmul(*x, value=3),
    lambda x, a, b: x + 3 * a * b,
    three,
    **BRIEFLY,
)
case(
    "addcdiv",
    lambda fw, x, a, b: x.clone().addcdiv_(a, b, value=-2),
    lambda x, a, b: x - 2 * a / b,
    three,
    **BRIEFLY,
)


def special(draw, shape=None):
    x = draw.values(shape)
    if draw.dtype in (*INTEGERS, "bool"):
        return [x]
    specials = draw.rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], x.shape)
    return [np.where(draw.mask(x.shape), x, specials)]


def special_pair(draw):
    shape = draw.shape()
    return special(draw, shape) + special(draw, shape)


for name, inputs in [
    *((name, special) for name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf")),
    *((name, special) for name in ("signbit", "logical_not")),
    *((name, special_pair) for name in ("logical_and", "logical_or", "logical_xor")),
]:
    dtypes = ("float32", "int64")
    case(name, function(name), getattr(np, name), inputs, dtypes=dtypes, gradient=False, draws=2)

case(
    "isclose",
    lambda fw, a, b: (a.isclose(b, 0.2503, 0.1003), a.isclose(b, equal_nan=True)),
    lambda a, b: (np.isclose(a, b, 0.2503, 0.1003), np.isclose(a, b, equal_nan=True)),
    special_pair,
    dtypes=("float64", "float32", "int64"),
    gradient=False,
)
case(
    "nan_to_num",
    lambda fw, x: x.nan_to_num(1, 2, -3),
    lambda x: np.nan_to_num(x, True, 1, 2, -3),
    special,
    dtypes=(*FEW, "int32"),
)
case(
    "shifts",
    lambda fw, a, b: (a << b, a >> b),
    lambda a, b: (a << b, a >> b),
    two(0.1, 1.5),
    dtypes=INTEGERS,
)


def softplus(x):
    return np.logaddexp(x, 0)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


for name, reference, numbers in [
    ("leaky_relu", lambda x, slope: np.where(x > 0, x, slope * x), [0.2]),
    ("elu", elu, [0.5]),
    ("celu", lambda x, alpha: alpha * elu(x / alpha, 1), [0.5]),
    ("selu", lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772), []),
    (
        "softplus",
        lambda x, beta, top: np.where(x * beta > top, x, softplus(x * beta) / beta),
        [2, 8],
    ),
    ("mish", lambda x: x * np.tanh(softplus(x)), []),
    ("logsigmoid", lambda x: -softplus(-x), []),
    ("hardtanh", np.clip, [-2, 1]),
    ("relu6", lambda x: x.clip(0, 6), []),
    ("hardsigmoid", lambda x: (x + 3).clip(0, 6) / 6, []),
    ("hardswish", lambda x: x * (x + 3).clip(0, 6) / 6, []),
    ("softsign", lambda x: x / (1 + abs(x)), []),
    ("tanhshrink", lambda x: x - np.tanh(x), []),
    ("hardshrink", lambda x, gap: x * (abs(x) > gap), [1.5]),
    ("softshrink", lambda x, gap: x - x.clip(-gap, gap), [1.5]),
    ("threshold", lambda x, edge, value: np.where(x > edge, x, value), [1, 5]),
]:
    case(
        name,
        lambda fw, *operands, name=name: getattr(fw.nn.functional, name)(*operands),
        reference,
        lambda draw, numbers=numbers: [draw.values(low=-7, high=7), *numbers],
        in_torch=name != "hardsigmoid",  # whose float64 gradient has a float32 sixth in PyTorch
        **BRIEFLY,
    )

case(
    "prelu",
    lambda fw, x, weight: fw.nn.functional.prelu(x, weight),
    lambda x, weight: np.where(x > 0, x, x * weight[:, None]),
    lambda draw: [draw.values((2, 3, draw.size())), draw.values((draw.choice(1, 3),))],
    **BRIEFLY,
)
case(
    "glu",
    lambda fw, x: fw.nn.functional.glu(x, 0),
    lambda x: x[:3] / (1 + np.exp(-x[3:])),
    lambda draw: [draw.values((6, draw.size(1)))],
    **BRIEFLY,
)
