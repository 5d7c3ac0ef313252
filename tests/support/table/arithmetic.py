import math
import operator

import numpy as np

from table import ALL, FLOATS, INTEGERS, NUMBERS, case

erf = np.vectorize(math.erf, otypes=[float])


def one(low=-2.0, high=2.0):
    return lambda draw: [draw.values(low=low, high=high)]


def two(low=-2.0, high=2.0):
    """A tensor, and a second that broadcasts to it and lies between `low` and `high`."""

    def inputs(draw):
        shape = draw.shape()
        return [draw.values(shape), draw.values(draw.broadcastable_to(shape), low, high)]

    return inputs


def method(name):
    return lambda fw, x, *args, **options: getattr(x, name)(*args, **options)


def function(name):
    return lambda fw, *args, **options: getattr(fw, name)(*args, **options)


def wide(reference):
    return lambda *arrays: reference(*(np.asarray(x, np.float64) for x in arrays))


for name, reference, inputs in [
    ("exp", np.exp, one()),
    ("log", np.log, one(0.1, 9)),
    ("sqrt", np.sqrt, one(0.1, 9)),
    ("rsqrt", lambda x: x**-0.5, one(0.1, 9)),
    ("reciprocal", lambda x: 1 / x, one(0.1, 9)),
    ("sin", np.sin, one(-9, 9)),
    ("cos", np.cos, one(-9, 9)),
    ("erf", erf, one(-4, 4)),
    ("tanh", np.tanh, one()),
    ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), one(-3, 3)),
]:
    case(name, function(name), wide(reference), inputs, dtypes=(*FLOATS, "int32"))

for name, reference in [
    ("neg", np.negative),
    ("abs", np.abs),
    ("square", np.square),
    ("relu", lambda x: np.maximum(x, 0)),
]:
    case(name, method(name), reference, one(), dtypes=NUMBERS)

for name, dtypes, inputs in [
    ("add", ALL, two()),
    ("sub", NUMBERS, two()),
    ("mul", ALL, two()),
    ("truediv", NUMBERS, two(0.5, 3)),
    *((name, (*INTEGERS, "bool"), two()) for name in ("and_", "or_", "xor")),
]:
    op = getattr(operator, name)
    case(name.strip("_"), lambda fw, a, b, op=op: op(a, b), op, inputs, dtypes=dtypes)

for name in ("eq", "ne", "lt", "le", "gt", "ge"):
    op = getattr(operator, name)
    case(name, lambda fw, a, b, op=op: op(a, b), op, two(), dtypes=ALL, gradient=False)

case("maximum", function("maximum"), np.maximum, two(), dtypes=ALL)
case("minimum", function("minimum"), np.minimum, two(), dtypes=ALL)
case("remainder", lambda fw, a, b: a % b, np.mod, two(0.5, 3), dtypes=NUMBERS)
case("fmod", function("fmod"), np.fmod, two(0.5, 3), dtypes=NUMBERS)
case(
    "floor_divide", lambda fw, a, b: a // b, np.floor_divide, two(0.5, 3), dtypes=NUMBERS,
    gradient=False,
)  # fmt: skip
case("invert", lambda fw, x: ~x, np.invert, one(), dtypes=(*INTEGERS, "bool"))
case(
    "add_alpha",
    lambda fw, a, b: fw.add(a, b, alpha=3),
    lambda a, b: a + 3 * b,
    two(),
    dtypes=NUMBERS,
)
case("numbers", lambda fw, x: (2 - x, x * 0.5), lambda x: (2 - x, x * 0.5), one(), dtypes=NUMBERS)
case("pow", lambda fw, a, b: b**a, lambda a, b: b**a, two(0.5, 3))
case(
    "pow_number",
    lambda fw, x, exponent: x**exponent,
    np.power,
    lambda draw: [draw.values(low=0.5), draw.choice(2, 3, 0.5, -0.5, -1, 1.7, 0)],
    draws=8,
)


def masked(draw):
    x, y = two()(draw)
    return [draw.mask(draw.broadcastable_to(x.shape)), x, y]


case("where", function("where"), np.where, masked, dtypes=ALL)
case(
    "masked_fill",
    lambda fw, mask, x: x.masked_fill(mask, 1),
    lambda mask, x: np.where(mask, 1, x),
    lambda draw: masked(draw)[:2],
    dtypes=ALL,
)
case(
    "in_place",
    lambda fw, a, b: a.clone().mul_(b).add_(1),
    lambda a, b: a * b + 1,
    two(),
    roundings=2,
)


def fast_gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


case(
    "gelu",
    lambda fw, x: fw.nn.functional.gelu(x),
    lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))),
    one(-5, 5),
)
case("gelu_tanh", lambda fw, x: fw.nn.functional.gelu(x, approximate="tanh"), fast_gelu, one(-5, 5))
case("silu", lambda fw, x: fw.nn.functional.silu(x), lambda x: x / (1 + np.exp(-x)), one(-5, 5))
case(
    "fused_fast_gelu_mul",
    lambda fw, x, multiplier: fw._C.fused_fast_gelu_mul(x, multiplier),
    lambda x, multiplier: fast_gelu(x) * multiplier,
    lambda draw: [x := draw.values(low=-5, high=5), draw.values(x.shape)],
    in_torch=False,
    draws=8,
)
for target in ALL:
    case(
        f"to_{target}",
        lambda fw, x, target=target: x.to(getattr(fw, target)),
        lambda x, target=target: x.astype(np.float64 if target in FLOATS else target),
        one(0, 9),
        dtypes=("float32", "bfloat16", "int64", "bool"),
        gradient=False,
        draws=2,
    )
