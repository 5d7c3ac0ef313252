"""Formulas as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from miniflow.primitives.formula.expr import Expr, loads, walk

# The opcodes that Python writes as operators, each with its sign and its precedence.
_INFIX = {
    "mul": ("*", 3), "div": ("/", 3), "add": ("+", 2), "sub": ("-", 2),
    "lt": ("<", 1), "le": ("<=", 1), "eq": ("==", 1), "ne": ("!=", 1),
}  # fmt: skip
_ATOM = 4
_LONGEST_TERM = 48  # a subexpression with more characters gets a line of its own


def spelled(formulas: Sequence[Expr], results: Sequence[str] = ()) -> str:
    """The formulas as lines of Python, which assign to the names in `results` if those are given.

    Operands are x0, x1, ... and results are otherwise y2, y3, ..., as in the generated kernel.
    """
    inputs, nodes = loads(formulas), walk(formulas)
    uses = Counter([*formulas, *(arg for node in nodes for arg in node.args)])
    terms = {x: (f"x{number}", _ATOM) for number, x in enumerate(inputs)}
    lines: list[str] = []
    for node in nodes:
        if node not in terms:
            terms[node] = text, _ = _term(node, [terms[arg] for arg in node.args])
            is_long = len(text) > _LONGEST_TERM and node not in formulas
            if node.args and (uses[node] > 1 or is_long):
                terms[node] = f"t{len(lines)}", _ATOM
                lines.append(f"{terms[node][0]} = {text}")
    results = results or [f"y{len(inputs) + number}" for number in range(len(formulas))]
    return "\n".join(lines + [f"{name} = {terms[y][0]}" for name, y in zip(results, formulas)])


def _term(node: Expr, args: list[tuple[str, int]]) -> tuple[str, int]:
    if node.opcode == "constant":
        return repr(node.payload), _ATOM
    if node.opcode in _INFIX:
        (sign, rank), ((a, a_rank), (b, b_rank)) = _INFIX[node.opcode], args
        # Rounding depends on the grouping, and comparisons do not chain.
        a = f"({a})" if a_rank < rank or a_rank == 1 else a
        return f"{a} {sign} {f'({b})' if b_rank <= rank else b}", rank
    name = node.dtype._name if node.opcode == "cast" else node.opcode
    return f"{name}({', '.join(text for text, _ in args)})", _ATOM
