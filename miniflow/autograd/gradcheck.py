"""Checks gradients against finite differences."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from miniflow.autograd.start import as_list, grad
from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.modes import switched
from miniflow.core.tensor import Tensor
from miniflow.ops.concatenation import cat, stack
from miniflow.ops.creation import arange, zeros
from miniflow.ops.generator import Generator
from miniflow.ops.random import uniform_sample

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]


class GradcheckError(RuntimeError):
    """A gradient disagrees with finite differences."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    fast_mode: bool = False,
) -> bool:
    """Compare backward's Jacobian with central differences, for each input that requires grad.

    The inputs should be float64. Backward runs twice, and the two runs may differ by `nondet_tol`.
    The whole Jacobian is always checked, so `fast_mode` has no effect.
    """
    arguments = as_list(inputs)
    varying = {i: x for i, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad}
    require(varying, "gradcheck: expected an input that requires grad, got none")
    if any(x.dtype is not dtypes.float64 for x in varying.values()):
        warnings.warn("gradcheck will probably fail: its inputs are not float64", stacklevel=2)

    def flat_outputs() -> Tensor:
        outputs = [y.reshape(-1).double() for y in _floating(func(*arguments))]
        return (
            cat([y.cpu() for y in outputs])
            if outputs
            else zeros(0, dtype=dtypes.float64, device="cpu")
        )

    with switched(grad_enabled=True):
        outputs = _floating(func(*arguments))
        for position, x in varying.items():
            if not (x.numel() and any(y.numel() for y in outputs)):
                continue
            measured = stack(list(_differences(flat_outputs, x, eps)), dim=1)
            computed, again = (stack(list(_gradients(outputs, x))) for _ in range(2))
            problem = _mismatch(computed, measured, atol, rtol, "finite differences give")
            problem = problem or _mismatch(
                computed, again, nondet_tol, 0, "a second backward gives"
            )
            if problem and raise_exception:
                raise GradcheckError(f"Jacobian mismatch for input {position}: {problem}")
            if problem:
                return False
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    **options: Any,
) -> bool:
    """Check second derivatives, by running `gradcheck` with `options` on `func`'s gradients."""
    arguments = as_list(inputs)
    count, generator = len(arguments), Generator()

    def differentiable(values: Sequence[Any]) -> list[Tensor]:
        return [x for x in _floating(values) if x.requires_grad]

    def gradients(*given: Any) -> tuple[Tensor, ...]:
        outputs, varying = differentiable(func(*given[:count])), differentiable(given[:count])
        return grad(outputs, varying, given[count:], create_graph=True, materialize_grads=True)

    with switched(grad_enabled=True):
        if grad_outputs is None:
            grad_outputs = [
                uniform_sample(y._meta.new(), -1.0, 1.0, generator).requires_grad_()
                for y in differentiable(func(*arguments))
            ]
        return gradcheck(gradients, [*arguments, *as_list(grad_outputs)], **options)


def _floating(values: Any) -> list[Tensor]:
    return [x for x in as_list(values) if isinstance(x, Tensor) and x.is_floating_point()]


def _differences(function: Callable[[], Tensor], x: Tensor, eps: float) -> Iterator[Tensor]:
    """Yield the Jacobian's columns. `x` is perturbed in place, as `function` may capture it."""
    version = x._storage.version
    for index in itertools.product(*map(range, x.shape)):
        element = x.detach()[index]
        original = element.clone()
        try:
            element.copy_(original + eps)
            ahead = function().detach()
            element.copy_(original - eps)
            yield (ahead - function().detach()) / (2 * eps)
        finally:
            element.copy_(original)
    x._storage.version = version  # x has its old values, so nodes that saved it are still valid


def _gradients(outputs: list[Tensor], x: Tensor) -> Iterator[Tensor]:
    """Yield the Jacobian's rows, from one backward pass for each output element."""
    for y in outputs:
        positions = arange(y.numel(), device=y.device).view(y.shape)
        for position in range(y.numel()):
            if y.requires_grad:
                seed = (positions == position).to(y.dtype)
                (row,) = grad(y, x, seed, retain_graph=True, materialize_grads=True)
            else:
                row = zeros(x.shape, device="cpu")
            yield row.reshape(-1).double().cpu()


def _mismatch(computed: Tensor, other: Tensor, atol: float, rtol: float, source: str) -> str | None:
    is_wrong = ~((computed - other).abs() <= atol + rtol * other.abs())
    if not is_wrong.sum():
        return None
    row, column = divmod(is_wrong.long().argmax().item(), computed.shape[1])
    return (
        f"for output element {row} by input element {column}, backward gives "
        f"{computed[row, column].item()} and {source} {other[row, column].item()}"
    )
