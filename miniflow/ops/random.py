"""Random tensors and dropout.

A random op takes a key from a generator as an operand. The bits of element i depend only on that
key and on i.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Unpack

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.core.live import as_float
from miniflow.core.methods import method
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.creation import LikeOptions, Options, meta_like, new_meta
from miniflow.ops.generator import Generator, draw_key
from miniflow.ops.inplace import copy_, write
from miniflow.ops.limits import integer_range, significand_bits
from miniflow.ops.pointwise import Generate, Pointwise
from miniflow.primitives.formula.expr import Expr, apply, load, uniform, where

__all__ = [
    "normal",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
]


def _another(key: Expr, salt: int = 0x5851F42D4C957F2D) -> Expr:
    """A second, unrelated key, derived from `key` without another draw from the generator."""
    return apply("bitwise_xor", key, salt)


def _unit_interval(key: Expr, dtype: dtypes.dtype) -> Expr:
    """A uniform number in [0, 1) that `dtype` holds exactly, so that it cannot round up to 1."""
    if dtype is dtypes.float64:
        return uniform(key).cast(dtype) + uniform(_another(key)).cast(dtype) * 2.0**-24
    steps = 2 ** significand_bits(dtype)
    return apply("floor", uniform(key) * steps) / steps


def _standard_normal(key: Expr, dtype: dtypes.dtype) -> Expr:
    """The Box-Muller transform."""
    u, v = (uniform(each).cast(dtypes.compute_type(dtype)) for each in (key, _another(key)))
    return apply("sqrt", -2 * apply("log", 1 - u)) * apply("cos", 2 * math.pi * v)


def _standard_exponential(key: Expr, dtype: dtypes.dtype) -> Expr:
    """An exponential number that is never zero, even in `dtype`, since samplers divide by it."""
    x = -apply("log1p", -_unit_interval(key, dtypes.compute_type(dtype)))
    return apply("maximum", x, 2.0**-24)


def _integer(key: Expr, low: Expr, count: Expr) -> Expr:
    """One of the `count` integers from `low`, out of 63 random bits."""
    bits = (uniform(key) * 2**15).cast(dtypes.int64)
    for other in (_another(key), _another(key, 0x14057B7EF767814F)):
        bits = bits * 2**24 + (uniform(other) * 2**24).cast(dtypes.int64)
    return low + (bits - apply("quotient", bits, count) * count)


class Sample(Generate):
    """Makes a random tensor laid out as `meta`: each element is offset + scale * function(key).

    Operands: the numbers (key, offset, scale). `function` is the standard form of a distribution:
    uniform, normal or exponential.
    """

    def formulas(self, *metas: Meta) -> tuple[Expr, ...]:
        dtype = self.meta.dtype
        require(dtype._is_differentiable, f"expected a floating dtype, got {dtype}")
        offset, scale = (load(i, dtypes.float64).cast(dtypes.compute_type(dtype)) for i in (1, 2))
        return ((offset + scale * self.function(load(0, dtypes.int64), dtype)).cast(dtype),)


def uniform_sample(meta: Meta, low: float, high: float, generator: Generator | None) -> Tensor:
    operands = draw_key(generator), as_float(low), as_float(high - low)
    return Sample("uniform", _unit_interval, meta)(*operands)


def normal_sample(meta: Meta, mean: float, std: float, generator: Generator | None) -> Tensor:
    operands = draw_key(generator), as_float(mean), as_float(std)
    return Sample("normal", _standard_normal, meta)(*operands)


def exponential_sample(meta: Meta, rate: float, generator: Generator | None) -> Tensor:
    operands = draw_key(generator), 0.0, 1 / as_float(rate)
    return Sample("exponential", _standard_exponential, meta)(*operands)


def rand(
    *sizes: Any,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of random numbers, uniform in [0, 1)."""
    meta = new_meta("rand", sizes if size is None else (*sizes, size), dtype, device)
    return uniform_sample(meta, 0, 1, generator).requires_grad_(requires_grad)


def randn(
    *sizes: Any,
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of random numbers from the normal distribution with mean 0 and variance 1.

    >>> x = flow.randn(100, 100, generator=flow.Generator().manual_seed(0))
    >>> abs(x.mean().item()) < 0.1, round(x.std().item(), 1)
    (True, 1.0)
    """
    meta = new_meta("randn", sizes if size is None else (*sizes, size), dtype, device)
    return normal_sample(meta, 0, 1, generator).requires_grad_(requires_grad)


@method
def uniform_(
    self: Tensor,
    low: float = 0,
    to: float = 1,
    *,
    generator: Generator | None = None,
    **bounds: float,
) -> Tensor:
    """Fill with numbers that are uniform in [low, to). `low` may be named `from`, as in PyTorch."""
    low, high = bounds.pop("from", low), to
    if bounds:
        raise TypeError(f"uniform_: unexpected arguments {list(bounds)}")
    require(low <= high, f"uniform_: expected low <= high, got {low} and {high}")
    return copy_(self, uniform_sample(self._meta.new(), low, high, generator))


@method
def normal_(
    self: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill with numbers from a normal distribution."""
    require(std >= 0, f"normal_: std must not be negative, got {std}")
    return copy_(self, normal_sample(self._meta.new(), mean, std, generator))


@method
def exponential_(self: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers from the exponential distribution with the rate `lambd`."""
    require(lambd > 0, f"exponential_: the rate must be positive, got {lambd}")
    return copy_(self, exponential_sample(self._meta.new(), lambd, generator))


def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[LikeOptions]
) -> Tensor:
    """`rand`, in the shape, dtype and device of `input`."""
    meta, requires_grad = meta_like("rand_like", input, **options)
    return uniform_sample(meta, 0, 1, generator).requires_grad_(requires_grad)


def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[LikeOptions]
) -> Tensor:
    """`randn`, in the shape, dtype and device of `input`."""
    meta, requires_grad = meta_like("randn_like", input, **options)
    return normal_sample(meta, 0, 1, generator).requires_grad_(requires_grad)


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Numbers from a normal distribution, in the shape `size` or that of `mean` and `std`."""
    require(isinstance(std, Tensor) or std >= 0, f"normal: std must not be negative, got {std}")
    tensors = [x.detach() for x in (mean, std) if isinstance(x, Tensor)]
    if (size is None) != bool(tensors) or (tensors and options):
        raise TypeError("normal: expected either two numbers with a size, or a tensor")
    if size is not None:
        requires_grad = options.pop("requires_grad", False)
        noise = randn(size, generator=generator, **options)
        return (noise * std + mean).requires_grad_(requires_grad)
    noise = randn_like(tensors[0] + tensors[-1], generator=generator)
    return (noise * std + mean).detach()


def _integers(name: str, meta: Meta, low: Any, high: Any, generator: Generator | None) -> Tensor:
    low, high = operator.index(low), operator.index(high)
    require(0 < high - low < 2**63, f"{name}: expected low < high, got {low} and {high}")
    least, most = integer_range(meta.dtype)
    fits = least <= low and high - 1 <= most
    require(fits, f"{name}: {meta.dtype} cannot hold every integer from {low} up to {high}")
    return Generate(name, _integer, meta)(draw_key(generator), low, high - low)


def randint(
    low: Any = None,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Random integers in [low, high). Called as `randint(high, size)`, it starts from 0.

    >>> dice = flow.randint(1, 7, (1000,), generator=flow.Generator().manual_seed(0))
    >>> dice.unique()
    tensor([1, 2, 3, 4, 5, 6])
    """
    given: list[Any] = [x for x in (low, high, size) if x is not None]
    if len(given) < 2 or not isinstance(given[-1], tuple | list):
        raise TypeError("randint: expected (high, size) or (low, high, size), with a tuple as size")
    low, high = [0, *given][-3:-1]
    meta = new_meta("randint", given[-1:], dtype, device, dtypes.int64)
    return _integers("randint", meta, low, high, generator).requires_grad_(requires_grad)


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[LikeOptions],
) -> Tensor:
    """`randint`, in the shape, dtype and device of `input`."""
    meta, requires_grad = meta_like("randint_like", input, **options)
    low, high = (0, low) if high is None else (low, high)
    return _integers("randint_like", meta, low, high, generator).requires_grad_(requires_grad)


@method
def random_(
    self: Tensor,
    low: int | None = None,
    to: int | None = None,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Fill with random integers in [low, to).

    A single bound is the upper one. With no bounds, the range is from 0 to the dtype's limit.
    """
    given = [x for x in (low, to) if x is not None]
    low, to = [0, *(given or [min(integer_range(self.dtype)[1] + 1, 2**63 - 1)])][-2:]
    return copy_(self, _integers("random_", self._meta.new(), low, to, generator))


def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """The integers below `n`, shuffled."""
    meta = new_meta("randperm", [n], dtype, device, dtypes.int64)
    require(n - 1 <= integer_range(meta.dtype)[1], f"randperm: {meta.dtype} cannot hold {n - 1}")
    keys = _integers("randperm", meta.new(dtype=dtypes.int64), 0, 2**62, generator)
    return keys.argsort().to(meta.dtype).requires_grad_(requires_grad)


class Dropout(Pointwise):
    """Zeroes each element of x with probability p, and multiplies the others by `scale`.

    Operands: (x, key, p, scale). No mask is stored: the gradient draws the mask again from the key.
    """

    def formulas(self, x: Meta, *numbers: Meta) -> tuple[Expr, ...]:
        require(x.dtype.is_floating_point, f"expected a floating dtype, got {x.dtype}")
        key, p = load(1, dtypes.int64), load(2, dtypes.float64).cast(dtypes.float32)
        scale = load(3, dtypes.float64).cast(dtypes.compute_type(x.dtype))
        return ((load(0, x.dtype) * where(uniform(key) >= p, scale, 0)).cast(x.dtype),)


def dropout_operands(name: str, p: float, generator: Generator | None = None) -> tuple[Any, ...]:
    """The key, the probability of dropping, and the scale for what is kept."""
    if not 0 <= p <= 1:
        raise ArgumentError(f"{name}: the probability must be in [0, 1], got {p}")
    return draw_key(generator), as_float(p), 0.0 if p == 1 else 1 / (1 - as_float(p))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by 1 / (1 - p).

    >>> F.dropout(flow.ones(1000), p=0.5).unique()
    tensor([0., 2.])
    >>> F.dropout(flow.ones(3), p=0.5, training=False)
    tensor([1., 1., 1.])
    """
    if p == 0 or (not training and 0 <= p <= 1):
        return input
    operands = dropout_operands("dropout", p)
    return write(input, Dropout(), input, *operands) if inplace else Dropout()(input, *operands)
