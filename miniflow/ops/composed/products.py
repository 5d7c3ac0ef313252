"""The named products, and einsum. Each comes down to `matmul`."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from miniflow.base.errors import ArgumentError, require
from miniflow.base.strides import broadcast_shapes, wrap_axis
from miniflow.core.methods import method
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import given_tensors
from miniflow.ops.inplace import with_in_place
from miniflow.ops.matmul import linear, matmul

__all__ = [
    "addmm", "baddbmm", "bmm", "dot", "einsum", "inner", "kron", "mm", "mv", "outer", "tensordot",
]  # fmt: skip


def _product(name: str, a: Tensor, b: Tensor, ndims: tuple[int, int]) -> Tensor:
    if (a.ndim, b.ndim) != ndims or a.shape[:-2] != b.shape[:-2]:
        batch = " with one batch size" * (ndims[0] == 3)
        wanted = f"operands of {ndims[0]} and {ndims[1]} dims{batch}"
        got = f"shapes {tuple(a.shape)} and {tuple(b.shape)}"
        raise ArgumentError(f"{name}: expected {wanted}, got {got}: matmul (@) takes any dims")
    return matmul(a, b)


@method
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    return _product("dot", input, tensor, (1, 1))


@method
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """A matrix times a vector."""
    return _product("mv", input, vec, (2, 1))


@method
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    return _product("mm", input, mat2, (2, 2))


@method
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two batches of matrices."""
    return _product("bmm", input, mat2, (3, 3))


@method
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block matrix of `other` times each element of `input`."""
    ndim = max(input.ndim, other.ndim)
    outer, inner = ((1,) * (ndim - x.ndim) + x.shape for x in (input, other))
    blocks = input.reshape([n for size in outer for n in (size, 1)])
    blocks = blocks * other.reshape([n for size in inner for n in (1, size)])
    return blocks.reshape([a * b for a, b in zip(outer, inner)])


def _scaled_sum(name: str, input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    fits = broadcast_shapes(input.shape, product.shape) == product.shape
    require(fits, f"{name}: the input must broadcast to {tuple(product.shape)}, got {input._meta}")
    product = product if alpha == 1 else product * alpha
    if beta == 0:  # the input is then often uninitialised, and its NaNs must not count
        return product
    return product.add(input.to(product.dtype), alpha=beta)


@with_in_place
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """beta * input + alpha * (mat1 @ mat2)."""
    if beta == 1 == alpha and mat1.ndim == 2 == mat2.ndim and input.shape == mat2.shape[1:]:
        return linear(mat1, mat2.t(), input)  # one kernel, with the input as its bias
    return _scaled_sum("addmm", input, _product("addmm", mat1, mat2, (2, 2)), beta, alpha)


@with_in_place
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    """beta * input + alpha * (batch1 @ batch2)."""
    return _scaled_sum("baddbmm", input, _product("baddbmm", batch1, batch2, (3, 3)), beta, alpha)


@method
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The outer product of two vectors: out[i, j] = input[i] * vec2[j]."""
    shapes = f"{tuple(input.shape)} and {tuple(vec2.shape)}"
    require(input.ndim == 1 == vec2.ndim, f"outer: expected two vectors, got {shapes}")
    return input.unsqueeze(1) * vec2


@method
def inner(input: Tensor, other: Tensor) -> Tensor:
    """The inner products along the last dim of both tensors."""
    return tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Contract the last `dims` dims of a with the first of b, or pair up two lists of dims."""
    of_a, of_b = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    require(len(of_a) == len(of_b), f"tensordot: the dims must pair up, got {dims}")
    left, right = [f"a{i}" for i in range(a.ndim)], [f"b{i}" for i in range(b.ndim)]
    for i, j in zip(of_a, of_b):
        right[wrap_axis("tensordot", j, b.ndim)] = left[wrap_axis("tensordot", i, a.ndim)]
    free = [label for label in left + right if (label in left) != (label in right)]
    return _einsum([_Term(a, left), _Term(b, right)], free)


class _Term(NamedTuple):
    """A tensor with a label for each of its dims."""

    tensor: Tensor
    labels: list[str]

    def sizes(self, labels: list[str]) -> list[int]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def ordered(self, labels: list[str]) -> Tensor:
        return self.tensor.permute([self.labels.index(label) for label in labels])

    def summed(self, kept: Collection[str]) -> _Term:
        """This term, summed over the dims whose labels are not in `kept`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        x = self.tensor.sum(axes) if axes else self.tensor
        return _Term(x, [label for label in self.labels if label in kept])

    def without_repeats(self) -> _Term:
        """This term, with each pair of dims that share a label replaced by their diagonal."""
        for second, label in enumerate(self.labels):
            if (first := self.labels.index(label)) < second:
                is_square = self.tensor.shape[first] == self.tensor.shape[second]
                require(
                    is_square, f"einsum: the dims {label!r} of {self.tensor._meta} must be equal"
                )
                others = [each for i, each in enumerate(self.labels) if i not in (first, second)]
                return _Term(
                    self.tensor.diagonal(0, first, second), [*others, label]
                ).without_repeats()
        return self


def _contract(a: _Term, b: _Term, needed: set[str]) -> _Term:
    """The product of two terms as one batched matmul, summed over the labels not needed later."""
    a, b = a.summed(needed | set(b.labels)), b.summed(needed | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))
    try:
        broadcast_shapes(a.sizes(shared), b.sizes(shared))
    except ArgumentError as error:
        raise ArgumentError(f"einsum: for the labels {shared}, {error}") from None
    depths = broadcast_shapes(a.sizes(inner), b.sizes(inner))

    def matrices(x: _Term, own: list[str]) -> Tensor:
        whole = x.ordered(batch + own + inner).expand(*x.sizes(batch + own), *depths)
        return whole.reshape(*x.sizes(batch), math.prod(x.sizes(own)), math.prod(depths))

    left, right = matrices(a, rows), matrices(b, columns).mT
    product = matmul(left, right) if inner else left * right
    shape = (*product.shape[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(product.reshape(shape), batch + rows + columns)


def _einsum(terms: list[_Term], output: list[str]) -> Tensor:
    result, *rest = (term.without_repeats() for term in terms)
    while rest:
        term, *rest = rest
        result = _contract(result, term, set(output).union(*(later.labels for later in rest)))
    return result.summed(output).ordered(output)


def _labels(subscripts: str, unnamed: int) -> list[str]:
    """A label for each dim. Those under `...` are numbered from the last, as broadcasting pairs."""
    before, dots, after = subscripts.partition("...")
    return [*before, *(str(i) for i in reversed(range(unnamed if dots else 0))), *after]


def einsum(equation: str, *operands: Any) -> Tensor:
    """Sums of products in Einstein's notation, such as "bhid,bhjd->bhij".

    The operands are contracted in pairs, from left to right.
    """
    tensors = given_tensors(operands)
    inputs, arrow, wanted = equation.replace(" ", "").partition("->")
    parts = inputs.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", part) for part in [*parts, wanted])
    require(is_valid, f"einsum: expected letters and at most one `...` each, got {equation!r}")
    require(
        len(parts) == len(tensors), f"einsum: {equation!r} does not fit {len(tensors)} operands"
    )
    terms = [_Term(x, _labels(part, x.ndim - len(part) + 3)) for x, part in zip(tensors, parts)]
    for (x, labels), part in zip(terms, parts):
        require(len(labels) == x.ndim, f"einsum: {part!r} does not fit the shape {tuple(x.shape)}")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    known = {label for term in terms for label in term.labels}
    output = _labels(wanted, sum(label.isdigit() for label in known))
    is_valid = known >= set(output) and len(set(output)) == len(output)
    require(is_valid, f"einsum: the output must name dims of the operands, each once: {equation!r}")
    return _einsum(terms, output)
