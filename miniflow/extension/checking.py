"""One call that tests a fused op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from miniflow.autograd import GradcheckError, grad, gradcheck
from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.frames import warn_user
from miniflow.core.call import Call
from miniflow.core.modes import switched, thread
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.extension.formulas import UserFormula
from miniflow.extension.fused_op import FusedOp, kernel_of
from miniflow.nn.graph import Graph
from miniflow.ops.creation import zeros
from miniflow.ops.generator import Generator
from miniflow.ops.random import uniform_sample
from miniflow.testing import assert_close

_TOLERANCES = {dtypes.bfloat16: 2**-6, dtypes.float16: 2**-9, dtypes.float32: 2e-5}
_DIRECTIONS = 3  # along which each operand's gradient is checked


def check(op: Callable[..., Any], *operands: Any) -> None:
    """Raise AssertionError unless a `FusedOp` or a `formula` is right on these operands.

    In both modes, its values and gradients must equal those of its plain definition in float64, to
    within the precision of their own dtype. Its float64 gradients must equal finite differences.
    The operands that require a gradient are the ones differentiated.

    A CUDA kernel runs only if the operands are on a GPU. Otherwise the check warns that it has not
    run the kernel, and compiles it if the `cuda` extra is installed.
    """
    if isinstance(op, OpExpr) and op.is_fused:
        name, definition, source = op.name, op.decompose, "`decompose`"
    elif isinstance(made := getattr(op, "_op", None), UserFormula):
        name, definition, source = made.name, made.function, "the plain function"
    else:
        raise TypeError(f"check: expected an instance of a FusedOp, or a formula, got {op!r}")
    floats = [x for x in operands if isinstance(x, Tensor) and x.is_floating_point()]
    require(floats, "check: expected a floating tensor among the operands, got none")
    tolerance = max(_TOLERANCES.get(x.dtype, 1e-10) for x in floats)
    skipped: dict[OpExpr, Call] = {}

    def note_skipped_kernel(call: Call, *_: Any) -> None:
        if isinstance(call.expr, FusedOp) and call.expr.planned_on and not call.has_plan:
            skipped.setdefault(call.expr, call)

    with switched(grad_enabled=True, autocast=()):
        wide = [_in_float64(x) for x in operands]
        expected = _evaluate(definition, wide)
        with switched(observers=(*thread.modes.observers, note_skipped_kernel)):
            eager = _evaluate(op, operands)
        lazy = Graph.trace(lambda *given: _evaluate(op, given))(*operands)
        for mode, found in (("eager", eager), ("lazy", lazy)):
            for what, exact in expected.items():
                claim = f"{name}, {mode}: {what} is not what {source} gives"
                _compare(found[what], exact, tolerance, claim)
        for position in _varying(wide):
            _check_slopes(op, name, wide, position)
    for call in skipped.values():
        warn_user(
            f"check did not run the CUDA kernel of {call.expr.name}, since the operands are on "
            f"{call.device}. {_try_to_compile(call)}"
        )


def _try_to_compile(call: Any) -> str:
    """NVRTC needs no GPU, so it can still find the kernel's syntax errors."""
    try:
        from miniflow.runtime.cuda import nvrtc

        target = nvrtc.target_for(90)
    except (ImportError, RuntimeError):
        return "It did not compile the kernel either: that needs the `cuda` extra, but no GPU."
    try:
        nvrtc.compile_kernel(kernel_of(call.expr.cuda(*call.operands)), target)
    except RuntimeError as error:
        raise AssertionError(f"{call.expr.name}: {error}") from None
    return "The kernel compiles."


def _in_float64(x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    return x.detach().double().requires_grad_(x.requires_grad)


def _varying(operands: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(operands) if isinstance(x, Tensor) and x.requires_grad]


def _outputs(results: Any) -> list[Tensor]:
    return [y for y in (results if isinstance(results, tuple) else [results]) if y is not None]


def _noise(like: Tensor, seed: int) -> Tensor:
    """Random numbers that are the same at every call, and exact in every floating dtype."""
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
            raise AssertionError("no gradient leads from the op's results to its operands")
        gradients = grad(_weighted(outputs), [operands[i] for i in varying], materialize_grads=True)
        found |= {f"the gradient of operand {i}": dx for i, dx in zip(varying, gradients)}
    return {what: x.detach() for what, x in found.items()}


def _compare(found: Tensor, exact: Tensor, tolerance: float, claim: str) -> None:
    typical = float(exact.double().nan_to_num(0, 0, 0).abs().mean()) if exact.numel() else 0
    assert_close(
        found,
        exact,
        rtol=tolerance,
        atol=tolerance * typical,
        equal_nan=True,
        check_dtype=False,
        msg=lambda problem: f"{claim}: {problem}",
    )


def _check_slopes(op: Callable[..., Any], name: str, operands: list[Any], position: int) -> None:
    """Only a few directions are checked, since the Jacobian would cost two runs per element."""
    x = operands[position].detach()
    directions = [_noise(x, 100 + i) for i in range(_DIRECTIONS)]

    def moved(steps: Tensor) -> Tensor:
        changed = sum((step * direction for step, direction in zip(steps, directions)), x)
        return _weighted(_outputs(op(*operands[:position], changed, *operands[position + 1 :])))

    try:
        gradcheck(moved, zeros(_DIRECTIONS, dtype=x.dtype, device=x.device, requires_grad=True))
    except GradcheckError as error:
        what = f"{name}: the gradient of operand {position}"
        raise AssertionError(f"{what} is not what finite differences give: {error}") from None
