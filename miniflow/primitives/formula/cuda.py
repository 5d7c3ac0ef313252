"""Writes a CUDA kernel for any formulas, on top of csrc/cuda/loop.cuh."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Any

from miniflow.base.dtypes import compute_type
from miniflow.primitives.formula.cuda_tiling import Tiling, access
from miniflow.primitives.formula.cuda_tiling import tiling as tiling
from miniflow.primitives.formula.expr import SLOW, Expr, apply
from miniflow.primitives.formula.rows import REDUCTIONS, TURNS, is_summed
from miniflow.primitives.formula.space import Space
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, word_of
from miniflow.runtime.plan import Plan

_SOURCE = """\
#include "cuda/loop.cuh"
__global__ void __launch_bounds__({bounds}) {name}(MF_PARAMS(Operands<{count}>) p) {{
  Loop<{loop}> at(p, {has_sums});
  constexpr int kCount = at.kCount;
{body}
}}
"""
_UNNAMED = ("load", "cast", "constant", "summed", "row_width")


def step(plan: Plan, space: Space, tiling: Tiling, fields: dict[str, Any]) -> KernelStep:
    writer = _Writer(space, tiling, plan.gpu.shared_bytes)
    body, tiling = writer.kernel_body(), writer.tiling
    largest = max(max(x.meta.numel, x.meta.nbytes // x.dtype.itemsize) for x in space.buffers)
    index = "int" if largest < 2**31 - 2**20 else "i64"
    opcodes = dict.fromkeys(node.opcode for node in space.nodes if node.opcode not in _UNNAMED)
    name = "_".join(["elementwise" if space.is_flat else "rowwise", *opcodes][:6])
    source = _SOURCE.format(
        name=name,
        bounds=f"{tiling.threads}, {tiling.resident}" if tiling.resident else tiling.threads,
        count=len(space.buffers),
        loop=", ".join(map(str, (index, space.row_axes, len(space.shape), *tiling[:5]))),
        has_sums=str(bool(space.sums)).lower(),
        body=textwrap.indent("\n".join(body), "  "),
    )
    blocks = space.groups * tiling.pieces * tiling.segments
    params = Params("LoopParams", **fields).cut_after("operands", len(space.buffers))
    return KernelStep(Kernel(source, name), params, blocks, tiling.threads, writer.shared_bytes)


def _type(expr: Expr) -> str:
    return compute_type(expr.dtype)._c_type


def _stored(formula: Expr) -> Expr:
    """What to store for a formula. The store itself rounds, or adds up."""
    return formula.args[0] if formula.opcode in ("cast", "summed") else formula


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"]


class _Writer:
    """Each value becomes a variable: a number if its row shares it, and otherwise an array.

    Reductions come in stages, each of which needs the results of the one before. A row in registers
    computes each value once. A row that streams computes it again in each stage that needs it.
    """

    def __init__(self, space: Space, tiling: Tiling, most_shared_bytes: int) -> None:
        self.space, self.tiling, self.shared_bytes = space, tiling, 0
        self.names = {node: f"v{number}" for number, node in enumerate(space.nodes)}
        self.known: set[Expr] = set()
        # The sums of exponentials that share a pass with their peak.
        self.exponentials = {
            node.args[0].args[0].args[1]: node
            for node in space.nodes
            if tiling.streams and _is_sum_of_exponentials(node)
        }
        self.stages = self._find_stages()
        self.kept: dict[Expr, str] = {}  # in shared memory, with the template arguments for that
        if tiling.streams:
            self._choose_kept(most_shared_bytes)

    def _find_stages(self) -> list[list[Expr]]:
        depths: dict[Expr, int] = {}
        stages: dict[int, list[Expr]] = {}
        for node in self.space.nodes:
            depths[node] = max((depths[arg] for arg in node.args), default=0)
            if node.opcode in REDUCTIONS and node not in self.exponentials.values():
                stages.setdefault(depths[node], []).append(node)
                depths[node] += 1
        return [stages[depth] for depth in sorted(stages)]

    def _choose_kept(self, most_bytes: int) -> None:
        """Keep what later passes need of the first: its slow results, or else what it loaded."""
        first, *others = ([node.args[0] for node in stage] for stage in self.stages or [[]])
        later = [*(node for stage in others for node in stage), *self._whole_outputs()]
        early = set(self._arrays(first, ()))
        columns = (self.space.width + 31) // 16 * 16
        for opcodes in (SLOW | {"load"}, {"load"}):
            stops = {node for node in early if node.opcode in opcodes}
            kept = [node for node in self._arrays(later, stops) if node in stops]
            if columns * sum(node.dtype.itemsize for node in kept) <= most_bytes - 1024:
                for node in kept:
                    self.kept[node] = f"{node.dtype._c_type}, {self.shared_bytes // columns}"
                    self.shared_bytes += columns * node.dtype.itemsize
                break
        if 2 * self.shared_bytes > most_bytes - 2048:  # a lone block needs all the threads
            self.tiling = self.tiling._replace(lanes=1024, packs=2, resident=1)

    def _arrays(self, roots: Iterable[Expr], stops: Any) -> list[Expr]:
        """The arrays that one pass needs for `roots`, each after its arguments."""
        found: dict[Expr, None] = {}

        def visit(node: Expr) -> None:
            if node not in found and node not in self.space.per_row:
                for arg in () if node in stops else node.args:
                    visit(arg)
                found[node] = None

        for root in roots:
            visit(root)
        return list(found)

    def _whole_outputs(self) -> list[Expr]:
        return [_stored(y) for n, y in self.space.outputs if not self.space.is_row_output(n)]

    def kernel_body(self) -> list[str]:
        row = [f"at.enter_row({self.tiling.leader});"]
        if not self.tiling.streams:  # every load is under way before anything waits for one
            loads = [node for node in self.space.nodes if node.opcode == "load"]
            row += self._define(x for x in loads if not self._is_in_cache(x))
        for number, stage in enumerate(self.stages):
            row += self._reduce(stage, is_first=not number)
        row += self._write_outputs()
        if not self.space.sums:
            return row
        before, after = [], []
        for number, formula in self.space.sums:
            type, to = _type(formula), self.space.buffers[number].dtype._c_type
            per_row = self.space.is_row_output(number)
            before.append(f"{type} sum{number}[{1 if per_row else 'kCount'}] = {{}};")
            how = f"sum<{to}>" if per_row else f"sums<{self._access(number)}>"
            after.append(f"at.store_{how}({number}, sum{number});")
            held = 1 if per_row else self.tiling.size * self.tiling.packs
            shelves = self.tiling.threads // max(self.tiling.lanes, 32)
            needed = shelves * self.tiling.lanes * held * formula.dtype.itemsize * (shelves > 1)
            self.shared_bytes = max(self.shared_bytes, needed)
        return [*before, *_block("for (; at.has_rows(); at.next_row())", row), *after]

    def _is_in_cache(self, load: Expr) -> bool:
        """Such as a norm's weight. Loading it early would only cost registers."""
        is_shared = self.space.buffers[load.payload].meta.has_repeats
        return is_shared and self.space.is_coupled and load not in self.space.per_row

    def _pass(self, roots: list[Expr], uses: list[str], is_first: bool) -> list[str]:
        """The lines that define the roots, and then `uses`."""
        if not self.tiling.streams:
            return self._define(roots) + uses
        arrays = self._arrays(roots, () if is_first else self.kept)
        args = [arg for node in arrays for arg in node.args]
        before = self._define(node for node in roots + args if node in self.space.per_row)
        inside = []
        for node in sorted(arrays, key=lambda node: node.opcode != "load"):
            if node in self.kept and not is_first:
                inside.append(f"const auto {self.names[node]} = at.load_kept<{self.kept[node]}>();")
            else:
                inside.append(self._definition(node))
                if node in self.kept:
                    inside.append(f"at.keep<{self.kept[node]}>({self._each(node)});")
        return before + _block(
            "for (at.first_chunk(); at.has_chunks(); at.next_chunk())", inside + uses
        )

    def _reduce(self, stage: list[Expr], is_first: bool) -> list[str]:
        before = self._define(column for node in stage for column in node.args[1:])
        folds, after = [], []
        alike: dict[tuple[str, str], list[str]] = {}
        for node in stage:
            name, type, terms = self.names[node], _type(node), self._each(node.args[0])
            reducer = f"Reduce{node.opcode.removeprefix('row_').replace('pick', 'sum').title()}"
            before.append(f"{type} {name} = {reducer}::identity<{type}>();")
            if (total := self.exponentials.get(node)) is not None:
                before.append(f"{type} {self.names[total]} = 0;")
                folds.append(f"at.fold_exponentials({name}, {self.names[total]}, {terms});")
                after.append(f"at.combine_exponentials({name}, {self.names[total]});")
                self.known.add(total)
                continue
            if node.opcode == "row_pick":
                x, column = map(self._element, node.args)
                terms = f"[&](int i) {{ return at.is_column(i, {column}) ? {x} : 0; }}"
            folds.append(f"at.fold<{reducer}>({name}, {terms});")
            alike.setdefault((reducer, type), []).append(name)
        after += [f"at.combine<{how}>({', '.join(names)});" for (how, _), names in alike.items()]
        lines = before + self._pass([node.args[0] for node in stage], folds, is_first) + after
        self.known.update(stage)
        return lines

    def _write_outputs(self) -> list[str]:
        for_row, stores = [], []
        for number, formula in self.space.outputs:
            value, to = _stored(formula), self.space.buffers[number].dtype._c_type
            if not self.space.is_row_output(number):
                how = f"accumulate(sum{number}," if is_summed(formula) else None
                how = how or f"store<{self._access(number)}>({number},"
                stores.append(f"at.{how} {self._each(value)});")
            elif is_summed(formula):
                for_row += self._define([value])
                for_row.append(f"if (at.width) sum{number}[0] += {self.names[value]};")
            else:
                for_row += self._define([value])
                for_row.append(f"at.store_one<{to}>({number}, {self.names[value]});")
        return for_row + (self._pass(self._whole_outputs(), stores, False) if stores else [])

    def _define(self, roots: Iterable[Expr]) -> list[str]:
        """Definitions of whatever the roots need that has none yet."""
        lines: list[str] = []
        for root in roots:
            if root not in self.known:
                lines += [*self._define(root.args), self._definition(root)]
                self.known.add(root)
        return lines

    def _definition(self, node: Expr) -> str:
        name, type = self.names[node], _type(node)
        if node in self.space.per_row:
            return f"const {type} {name} = {self._value(node)};"
        if node.opcode == "load":
            return f"const auto {name} = at.load<{self._access(node.payload)}>({node.payload});"
        return f"{type} {name}[kCount]; MF_FOR_EACH(i, kCount) {name}[i] = {self._value(node)};"

    def _element(self, node: Expr) -> str:
        return self.names[node] + "[i]" * (node not in self.space.per_row)

    def _each(self, node: Expr) -> str:
        return f"[&](int i) {{ return {self._element(node)}; }}"

    def _access(self, operand: int) -> str:
        dtype = self.space.buffers[operand].dtype
        return f"{dtype._c_type}, {access(self.space, self.tiling, operand)}"

    def _value(self, node: Expr) -> str:
        args, operand = [self._element(arg) for arg in node.args], node.payload
        wide = "double" if node.dtype.is_floating_point else "i64"
        match node.opcode:
            case "load" if self.space.buffers[operand].by_value:
                return f"at.number<{wide}>({operand})"
            case "load":
                return f"at.load_one<{node.dtype._c_type}>({operand})"
            case "constant":  # by its bits, which also serves infinity and NaN
                return f"bit_cast<{wide}>({word_of(operand) % 2**64:#x}ull) /* {operand} */"
            case "cast":
                return f"rounded<{node.dtype._c_type}>({args[0]})"
            case "index" | "uniform":
                how = access(self.space, self.tiling, operand)
                return f"at.{node.opcode}<{how}>({', '.join([str(operand), *args, 'i'])})"
            case "require":
                exists = "at.width" if node in self.space.per_row else "at.has(i)"
                return f"at.require({exists}, {', '.join(args)})"
            case "row_width":
                return "p.space.width"
            case "add_at_column":
                return f"at.is_column(i, {args[1]}) ? {args[0]} + {args[2]} : {args[0]}"
            case opcode if opcode in TURNS:
                neighbours = str(opcode == "turn_neighbours").lower()
                return f"at.quarter_turn<{neighbours}>(i, {self._each(node.args[0])})"
        return f"op_{node.opcode}<{_type(node)}>({', '.join(args)})"


def _is_sum_of_exponentials(node: Expr) -> bool:
    """Whether it is row_sum(exp(x - row_peak(x)))."""
    if node.opcode != "row_sum" or node.args[0].opcode != "fast_exp":
        return False
    (gap,) = node.args[0].args
    return gap.opcode == "sub" and gap.args[1] is apply("row_peak", gap.args[0])
