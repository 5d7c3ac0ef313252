"""One call that tests a fused op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from miniflow.autograd import GradcheckError, grad, gradcheck
from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.modes import switched
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.nn.graph import Graph
from miniflow.ops.creation import zeros
from miniflow.ops.generator import Generator
from miniflow.ops.random import uniform_sample
from miniflow.testing import assert_close

_TOLERANCES = {dtypes.bfloat16: 2**-6, dtypes.float16: 2**-9, dtypes.float32: 2e-5}
_DIRECTIONS = 3  # for each operand


def check(op: OpExpr, *operands: Any) -> None:
    """Raise AssertionError unless the op is right on these operands, in both modes.

    Its values and gradients must equal those of its `decompose` in float64, to within their own
    dtype's precision, and its gradients in float64 must equal finite differences. The operands
    that require a gradient are the ones differentiated.
    """
    if not (isinstance(op, OpExpr) and op.is_fused):
        raise TypeError(f"check: expected an instance of an op that has a decompose, got {op!r}")
    floats = [x for x in operands if isinstance(x, Tensor) and x.is_floating_point()]
    require(floats, "check: expected a floating tensor among the operands, got none")
    tolerance = max(_TOLERANCES.get(x.dtype, 1e-10) for x in floats)
    with switched(grad_enabled=True, autocast=()):
        wide = [_in_float64(x) for x in operands]
        expected = _evaluate(op.decompose, wide)
        traced = Graph.trace(lambda *given: _evaluate(op, given))
        for mode, found in (("eager", _evaluate(op, operands)), ("lazy", traced(*operands))):
            for what, exact in expected.items():
                _compare(found[what], exact, tolerance, f"{op.name}, {mode}: {what}")
        for position in _varying(wide):
            _check_slopes(op, wide, position)


def _in_float64(x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    return x.detach().double().requires_grad_(x.requires_grad)


def _varying(operands: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(operands) if isinstance(x, Tensor) and x.requires_grad]


def _outputs(results: Any) -> list[Tensor]:
    return [y for y in (results if isinstance(results, tuple) else [results]) if y is not None]


def _noise(like: Tensor, seed: int) -> Tensor:
    """The same at every call, and exact in every floating dtype."""
    with switched(tracer=None):
        layout = like._meta.new(dtype=dtypes.float32)
        drawn = uniform_sample(layout, -64.0, 64.0, Generator().manual_seed(seed))
        return (drawn.round() / 64).to(like.dtype)


def _weighted(outputs: list[Tensor]) -> Any:
    return sum((y * _noise(y, i)).sum() for i, y in enumerate(outputs) if y.requires_grad)


def _evaluate(function: Callable[..., Any], operands: Sequence[Any]) -> dict[str, Tensor]:
    outputs, varying = _outputs(function(*operands)), _varying(operands)
    found = {f"output {i}": y for i, y in enumerate(outputs)}
    if varying:
        if not any(y.requires_grad for y in outputs):
            raise AssertionError("no gradient leads from `decompose`'s results to its operands")
        gradients = grad(_weighted(outputs), [operands[i] for i in varying], materialize_grads=True)
        found |= {f"the gradient of operand {i}": dx for i, dx in zip(varying, gradients)}
    return {what: x.detach() for what, x in found.items()}


def _compare(found: Tensor, exact: Tensor, tolerance: float, what: str) -> None:
    typical = float(exact.double().nan_to_num(0, 0, 0).abs().mean()) if exact.numel() else 0
    assert_close(
        found,
        exact,
        rtol=tolerance,
        atol=tolerance * typical,
        equal_nan=True,
        check_dtype=False,
        msg=lambda problem: f"{what} is not what `decompose` gives: {problem}",
    )


def _check_slopes(op: OpExpr, operands: list[Any], position: int) -> None:
    """Along a few directions, since the whole Jacobian would cost two runs for each element."""
    x = operands[position].detach()
    directions = [_noise(x, 100 + i) for i in range(_DIRECTIONS)]

    def moved(steps: Tensor) -> Tensor:
        changed = sum((step * direction for step, direction in zip(steps, directions)), x)
        return _weighted(_outputs(op(*operands[:position], changed, *operands[position + 1 :])))

    try:
        gradcheck(moved, zeros(_DIRECTIONS, dtype=x.dtype, device=x.device, requires_grad=True))
    except GradcheckError as error:
        what = f"{op.name}: the gradient of operand {position}"
        raise AssertionError(f"{what} is not what finite differences give: {error}") from None
