"""Differentiates formulas, so that an elementwise op needs no gradient of its own.

A derivative is a formula too: it runs as one kernel, and can be differentiated again.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from miniflow.primitives.formula.expr import Expr, apply, walk, where


def _silu_curvature(x: Expr) -> Expr:
    gate = apply("sigmoid", x)
    return gate * (1 - gate) * (2 + x * (1 - 2 * gate))


def _fast_gelu_curvature(x: Expr) -> Expr:
    scale, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    gate = apply("sigmoid", scale * x * (1 + cubic * x * x))
    slope, curvature = scale * (1 + 3 * cubic * x * x), 6 * scale * cubic * x
    return gate * (1 - gate) * (2 * slope + x * curvature + x * slope * slope * (1 - 2 * gate))


def _share(t: Expr, loses: Expr, ties: Expr) -> Expr:
    return where(loses, 0, where(ties, 0.5 * t, t))


# For each argument of an opcode, a rule gives the change in the result y when that argument changes
# by t. None, or a missing opcode, means no change. A rule uses y, instead of computing it again, in
# exactly those ops for which PyTorch saves the result.
_RULES: dict[str, tuple[Callable[..., Expr] | None, ...]] = {
    "add": (lambda t, y, a, b: t, lambda t, y, a, b: t),
    "sub": (lambda t, y, a, b: t, lambda t, y, a, b: -t),
    "mul": (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    "div": (lambda t, y, a, b: t / b, lambda t, y, a, b: -t * (a / b / b)),
    "neg": (lambda t, y, a: -t,),
    "pow": (
        lambda t, y, a, b: where(b.eq(0), 0, t * b * apply("pow", a, b - 1)),
        lambda t, y, a, b: where(a.eq(0) * (b >= 0), 0, t * y * apply("log", a)),
    ),
    "maximum": (
        lambda t, y, a, b: _share(t, a < b, a.eq(b)),
        lambda t, y, a, b: _share(t, b < a, a.eq(b)),
    ),
    "minimum": (
        lambda t, y, a, b: _share(t, a > b, a.eq(b)),
        lambda t, y, a, b: _share(t, b > a, a.eq(b)),
    ),
    "relu": (lambda t, y, a: where(y <= 0, 0, t),),
    "abs": (lambda t, y, a: t * ((a > 0) - (a < 0)),),
    "where": (None, lambda t, y, c, a, b: where(c, t, 0), lambda t, y, c, a, b: where(c, 0, t)),
    "require": (lambda t, y, a, holds: t, None),
    "fmod": (lambda t, y, a, b: t, lambda t, y, a, b: -t * apply("trunc", a / b)),
    "sqrt": (lambda t, y, a: t / (2 * y),),
    "rsqrt": (lambda t, y, a: -0.5 * t * (y * y * y),),
    "exp": (lambda t, y, a: t * y,),
    "expm1": (lambda t, y, a: t * (y + 1),),
    "log": (lambda t, y, a: t / a,),
    "log1p": (lambda t, y, a: t / (1 + a),),
    "log2": (lambda t, y, a: t / (a * math.log(2)),),
    "log10": (lambda t, y, a: t / (a * math.log(10)),),
    "sin": (lambda t, y, a: t * apply("cos", a),),
    "cos": (lambda t, y, a: -t * apply("sin", a),),
    "tan": (lambda t, y, a: t * (1 + y * y),),
    "asin": (lambda t, y, a: t * apply("rsqrt", 1 - a * a),),
    "acos": (lambda t, y, a: -t * apply("rsqrt", 1 - a * a),),
    "atan2": (
        lambda t, y, a, b: t * b / (a * a + b * b),
        lambda t, y, a, b: -t * a / (a * a + b * b),
    ),
    "hypot": (lambda t, y, a, b: t * (a / y), lambda t, y, a, b: t * (b / y)),
    "sinh": (lambda t, y, a: t * apply("cosh", a),),
    "cosh": (lambda t, y, a: t * apply("sinh", a),),
    "asinh": (lambda t, y, a: t * apply("rsqrt", a * a + 1),),
    "acosh": (lambda t, y, a: t * apply("rsqrt", a * a - 1),),
    "tanh": (lambda t, y, a: t * (1 - y * y),),
    "erf": (lambda t, y, a: t * (2 / math.sqrt(math.pi)) * apply("exp", -(a * a)),),
    "erfc": (lambda t, y, a: t * (-2 / math.sqrt(math.pi)) * apply("exp", -(a * a)),),
    "erfinv": (lambda t, y, a: t * (math.sqrt(math.pi) / 2) * apply("exp", y * y),),
    "sigmoid": (lambda t, y, a: t * (y * (1 - y)),),
    "silu": (lambda t, y, a: t * apply("silu_slope", a),),
    "silu_slope": (lambda t, y, a: t * _silu_curvature(a),),
    "gelu": (lambda t, y, a: t * apply("gelu_slope", a),),
    "gelu_slope": (
        lambda t, y, a: t * (2 - a * a) * apply("exp", -0.5 * a * a) / math.sqrt(2 * math.pi),
    ),
    "fast_gelu": (lambda t, y, a: t * apply("fast_gelu_slope", a),),
    "fast_gelu_slope": (lambda t, y, a: t * _fast_gelu_curvature(a),),
}


def derivative(output: Expr, operand: Expr, seed: Expr) -> Expr | None:
    """Return `seed` times d`output` / d`operand`, or None if that is zero everywhere.

    This is forward-mode differentiation: the seed travels from the operand to the output. A branch
    that `where` did not take is thus dropped whole. Reverse mode would multiply that branch's
    infinities by zero, and give NaN.
    """
    changes = {operand: seed}
    for expr in walk([output]):
        if expr.opcode == "cast":
            if expr.args[0] in changes and expr.dtype.is_floating_point:
                changes[expr] = changes[expr.args[0]]
            continue
        parts = [
            rule(changes[arg], expr, *expr.args)
            for rule, arg in zip(_RULES.get(expr.opcode, ()), expr.args)
            if rule and arg in changes
        ]
        if parts:
            changes[expr] = sum(parts[1:], parts[0])
    return changes.get(output)
