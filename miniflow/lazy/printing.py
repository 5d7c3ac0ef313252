"""A program as text, for `print(graph)`. docs/compiler-tour.md explains how to read it."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from miniflow.base.meta import Meta
from miniflow.core.live import Live
from miniflow.core.op import OpExpr
from miniflow.lazy.ir import Instruction, Program, Ref, meta_of
from miniflow.lazy.passes.fused_product import FusedProduct, Link
from miniflow.ops.inplace import Update
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.primitives.formula.expr import load, loads, substitute, walk
from miniflow.primitives.formula.printing import spelled

_WIDTH = 100


def printed(program: Program) -> str:
    """A line for each instruction, with the formulas of its kernel indented below it."""
    names = _Names(program)
    lines = [line for instruction in program.instructions for line in _lines(instruction, names)]
    results = ", ".join(map(names.with_layout, program.results))
    return "\n".join(lines + [_wrapped(f"return {results}")] * bool(results))


def loop_of(expr: OpExpr, metas: Sequence[Any]) -> Loop | None:
    """The op's formulas, if it has any. `load(i)` reads the operand with the meta `metas[i]`."""
    if isinstance(expr, Update):
        target, *operands = metas
        (formula,) = expr.source.formulas(*operands)
        shifted = {x: load(x.payload + 1, x.dtype) for x in loads([formula])}
        return Loop(target.shape, substitute([formula.cast(target.dtype)], shifted))
    return next(iter(expr.loops(*metas)), None) if isinstance(expr, LoopOp) else None


def attrs_of(expr: OpExpr) -> list[str]:
    """The attrs that are set, as `name=value`. An op with its own repr has none worth showing."""
    names = type(expr).attr_names if type(expr).__repr__ is OpExpr.__repr__ else ()
    pairs = ((name, getattr(expr, name)) for name in names)
    return [
        f"{name}={value!r}".replace("miniflow.", "") for name, value in pairs if value is not None
    ]


class _Names:
    """Arguments and state keep the user's names. The values that ops compute are %0, %1, ..."""

    def __init__(self, program: Program) -> None:
        self._known = dict(program.names)
        for master, copy in program.shadows:
            if name := self._known.get(id(master.value.home)):
                self._known.setdefault(id(copy.value.home), f"{name}.{copy.meta.dtype._name}")
        self._given: dict[int, str] = {}
        self._counts = collections.Counter[str]()
        self._layouts: dict[str, Meta] = {}

    def of(self, x: Any) -> str:
        if not isinstance(x, Ref):
            return f"live({x.value})" if isinstance(x, Live) else repr(x)
        key = id(x.value.home or x.value)
        if key not in self._given:
            unnamed = "constant" if x.value.is_literal else "tensor" if x.value.home else "%"
            stem = self._known.get(key, unnamed)
            number, self._counts[stem] = self._counts[stem], self._counts[stem] + 1
            suffix = str(number) if stem == unnamed else f"#{number}" if number else ""
            self._given[key] = stem + suffix
        start = x.offset // x.meta.dtype.itemsize
        return f"{self._given[key]}[{start}:]" if start else self._given[key]

    def with_layout(self, x: Any) -> str:
        """The layout is shown at a value's first mention, and wherever a view changes it."""
        name = self.of(x)
        if not isinstance(x, Ref):
            return name
        first = self._layouts.get(name)
        self._layouts.setdefault(name, x.meta)
        is_same = first and first.dtype is x.meta.dtype and _axes(first) == _axes(x.meta)
        return name if is_same else f"{name}:{x.meta}".replace(", ", ",")


def _axes(meta: Meta) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(meta.shape, meta.strides) if size != 1]


def _lines(instruction: Instruction, names: _Names) -> Iterator[str]:
    expr, operands = instruction.expr, instruction.operands
    written = [operands[i]._replace(value=new) for i, new in instruction.written.items()]
    arguments = _without_trailing_nones([names.with_layout(x) for x in operands])
    results = [names.with_layout(y) for y in instruction.outputs + written if y]
    yield _wrapped(f"{', '.join(results)} = {_call(expr, arguments)}")
    operand_names = [names.of(x) for x in operands]
    result_names = [names.of(y) for y in instruction.outputs + written]
    if isinstance(expr, FusedProduct):
        body = _members(expr, operand_names + result_names[: len(expr.outputs)])
    else:
        body = _formulas(expr, list(map(meta_of, operands)), operand_names, result_names)
    yield from (textwrap.indent(text, "    ") for text in body)


def _members(product: FusedProduct, names: list[str]) -> Iterator[str]:
    """The ops that share a product's kernel. Values that stay inside it are inner0, inner1, ..."""
    names = names + [f"inner{number}" for number in range(len(product.inner))]

    def name_of(link: Link | None) -> str:
        start = link and link.offset // link.meta.dtype.itemsize
        return "None" if link is None else names[link.position] + (f"[{start}:]" if start else "")

    for expr, operands, outputs in product.members if len(product.members) > 1 else ():
        given, made = list(map(name_of, operands)), list(map(name_of, outputs))
        formulas = list(_formulas(expr, [x and x.meta for x in operands], given, made))
        call = _call(expr, _without_trailing_nones(given))
        yield from formulas or [f"{', '.join(made)} = {call}" if made else call]


def _formulas(
    expr: OpExpr, metas: list[Any], operands: list[str], results: list[str]
) -> Iterator[str]:
    loop = loop_of(expr, metas)
    if not loop or sum(bool(node.args) and node.opcode != "cast" for node in walk(loop.given)) < 2:
        return  # the op's name says it all
    rows = f", in rows along axes {list(loop.row)}" if loop.row else ""
    yield f"# for each element of {list(loop.shape)}{rows}"
    if read := [operands[x.payload] for x in loads(loop.given)]:
        yield _wrapped(f"{', '.join(f'x{i}' for i in range(len(read)))} = {', '.join(read)}")
    yield spelled(loop.given, [name for name, y in zip(results, loop.formulas) if y is not None])


def _call(expr: OpExpr, arguments: list[str]) -> str:
    return f"{expr.name}({', '.join(arguments + attrs_of(expr))})"


def _without_trailing_nones(arguments: list[str]) -> list[str]:
    while arguments and arguments[-1] == "None":
        arguments = arguments[:-1]
    return arguments


def _wrapped(line: str) -> str:
    return textwrap.fill(
        line, _WIDTH, subsequent_indent=" " * 8, break_long_words=False, break_on_hyphens=False
    )
