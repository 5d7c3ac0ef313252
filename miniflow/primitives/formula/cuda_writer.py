"""Turns formulas into lines of CUDA, for a kernel of their own or for a matrix product's kernel.

The lines call a `Loop` named `at` (csrc/cuda/loop.cuh) to load, store and reduce. Start reading at
`Writer.row_body`, which writes the loads, then each stage of reductions, and then the stores.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from miniflow.base.dtypes import compute_type
from miniflow.primitives.formula.cuda_tiling import Tiling, access
from miniflow.primitives.formula.expr import SLOW, Expr, apply
from miniflow.primitives.formula.rows import REDUCTIONS, TURNS, is_scattered, is_summed
from miniflow.primitives.formula.space import Space
from miniflow.runtime.params import word_of

_UNNAMED = ("load", "cast", "constant", "summed", "row_width")


def kernel_name(kind: str, *spaces: Space) -> str:
    """Name a kernel after its first few opcodes, so that it can be recognised in a profile."""
    nodes = (node for space in spaces for node in space.nodes if node.opcode not in _UNNAMED)
    return "_".join([kind, *dict.fromkeys(node.opcode for node in nodes)][:6])


def loop_type(space: Space, tiling: Tiling) -> str:
    """The instance of the template `Loop`, in csrc/cuda/loop.cuh, for this space and tiling."""
    largest = max(max(x.meta.numel, x.meta.nbytes // x.dtype.itemsize) for x in space.buffers)
    index = "int" if largest < 2**31 - 2**20 else "i64"
    arguments = (index, space.row_axes, len(space.shape), *tiling[:5])
    return f"Loop<{', '.join(map(str, arguments))}>"


def _type(expr: Expr) -> str:
    return compute_type(expr.dtype)._c_type


def _wide_type(expr: Expr) -> str:
    return "double" if expr.dtype.is_floating_point else "i64"


def _stored(formula: Expr) -> Expr:
    """The value to store, without an outer cast, sum or scatter, which the store itself does."""
    return formula.args[0] if formula.opcode in ("cast", "summed", "scattered") else formula


def block(head: str, lines: Iterable[str], tail: str = "") -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), f"}}{tail}"]


class Writer:
    """Writes the CUDA statements that compute the formulas of a space for one row.

    Each subexpression becomes a variable: a scalar if it is constant along the row, and otherwise
    an array of the thread's elements.

    Reductions are grouped into stages, each of which needs the results of the previous stage. If
    the row fits in registers, each value is computed once. If the row streams, each stage is a pass
    over it, and computes the values that it needs again.

    A matrix product's kernel holds some operands in registers or shared memory. `on_chip` maps each
    such operand to the code that reads it or, for an output, to the code that stores it, with {} in
    place of the value.
    """

    def __init__(
        self,
        space: Space,
        tiling: Tiling,
        most_shared_bytes: int = 0,
        on_chip: Mapping[int, str] | None = None,
    ) -> None:
        self.space, self.tiling, self.shared_bytes = space, tiling, 0
        self.on_chip = dict(on_chip or {})
        self.names = {node: f"v{number}" for number, node in enumerate(space.nodes)}
        self.known: set[Expr] = set()
        # Maps a peak to its sum of exponentials, where a streamed row finds both in one pass.
        self.exponentials = {
            node.args[0].args[0].args[1]: node
            for node in space.nodes
            if tiling.streams and _is_sum_of_exponentials(node)
        }
        self.stages = self._find_stages()
        # Maps each value that is kept in shared memory to the template arguments of `at.keep`.
        self.kept: dict[Expr, str] = {}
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
        """Choose the values of the first pass to keep in shared memory for the later passes.

        The results of slow opcodes are kept too if they fit, and otherwise only what was loaded.
        """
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
        if 2 * self.shared_bytes > most_bytes - 2048:  # only one block fits, so enlarge it
            self.tiling = self.tiling._replace(lanes=1024, packs=2, resident=1)

    def _arrays(self, roots: Iterable[Expr], stops: Any) -> list[Expr]:
        """The arrays that a pass needs for `roots`, arguments first, stopping at `stops`."""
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
        row = [f"at.enter_row({self.tiling.leader});", *self.row_body()]
        if not self.space.sums:
            return row
        # A multiprocessor has too few of these teams to hide the latency of their loads.
        if self.space.is_coupled and self.space.group_rows > self.tiling.pieces * self.tiling.teams:
            loads = [x for x in self.space.loaded_arrays if not self._is_in_cache(x)]
            prefetches = (self.prefetch(x.payload) for x in loads)
            row = block(f"at.in_next_row({self.tiling.leader}, [&]", prefetches, ");") + row
        return self.with_sums(block("for (; at.has_rows(); at.next_row())", row))

    def row_body(self) -> list[str]:
        row = []
        if not self.tiling.streams:  # start all loads first, so that their latencies overlap
            loads = [node for node in self.space.nodes if node.opcode == "load"]
            row += self._define(x for x in loads if not self._is_in_cache(x))
        for number, stage in enumerate(self.stages):
            row += self._reduce(stage, is_first=not number)
        return row + self._write_outputs()

    def with_sums(self, all_rows: list[str]) -> list[str]:
        """Put the declarations of the sums before the loop over rows, and their stores after it."""
        before, after = [], []
        for number, formula in self.space.sums:
            type, to = _type(formula), self.space.buffers[number].dtype._c_type
            per_row = self.space.is_row_output(number)
            before.append(f"{type} sum{number}[{1 if per_row else 'kCount'}] = {{}};")
            how = f"sum<{to}>" if per_row else f"sums<{self.access(number)}>"
            after.append(f"at.store_{how}({number}, sum{number});")
            held = 1 if per_row else self.tiling.size * self.tiling.packs
            shelves = self.tiling.threads // max(self.tiling.lanes, 32)
            needed = shelves * self.tiling.lanes * held * formula.dtype.itemsize * (shelves > 1)
            self.shared_bytes = max(self.shared_bytes, needed)
        return [*before, *all_rows, *after]

    def _is_in_cache(self, load: Expr) -> bool:
        """Whether all rows share the operand, as with a norm's weight, so that it is in cache.

        Loading such an operand early would only cost registers.
        """
        is_shared = self.space.buffers[load.payload].meta.has_repeats
        return (
            is_shared
            and self.space.is_coupled
            and not self.on_chip
            and load not in self.space.per_row
        )

    def _pass(self, roots: list[Expr], uses: list[str], is_first: bool) -> list[str]:
        """The lines that define `roots` and then run `uses`, in a loop if the row streams."""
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
        return before + block(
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
            if number in self.on_chip:
                stores.append(self.on_chip[number].format(self._each(value)))
            elif is_scattered(formula):
                for_row += self._define(formula.args[1:])
                how = f"{self.access(number)}, {str(formula.payload.wraps).lower()}"
                place = self.names[formula.args[1]]
                stores.append(f"at.scatter<{how}>({number}, {place}, {self._each(value)});")
            elif not self.space.is_row_output(number):
                how = f"store<{self.access(number)}>({number},"
                how = f"accumulate(sum{number}," if is_summed(formula) else how
                stores.append(f"at.{how} {self._each(value)});")
            elif is_summed(formula):
                for_row += self._define([value])
                for_row.append(f"if (at.width) sum{number}[0] += {self.names[value]};")
            else:
                for_row += self._define([value])
                for_row.append(f"at.store_one<{to}>({number}, {self.names[value]});")
        return for_row + (self._pass(self._whole_outputs(), stores, False) if stores else [])

    def _define(self, roots: Iterable[Expr]) -> list[str]:
        """The lines that define the roots and their arguments, skipping those already defined."""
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
            return f"const auto {name} = {self.load(node)};"
        if node.opcode == "div" and type == "float" and node.args[1] in self.space.per_row:
            dividends, divisor = self._each(node.args[0]), self.names[node.args[1]]
            return f"float {name}[kCount]; divide_each({name}, {dividends}, {divisor});"
        return f"{type} {name}[kCount]; MF_FOR_EACH(i, kCount) {name}[i] = {self._value(node)};"

    def load(self, node: Expr, at: str = "at") -> str:
        """The C++ expression that loads an operand, where `at` names the `Loop`."""
        operand = node.payload
        if operand in self.on_chip:
            return self.on_chip[operand]
        if self.space.buffers[operand].by_value:
            return f"{at}.number<{_wide_type(node)}>({operand})"
        if node in self.space.per_row:
            return f"{at}.load_one<{node.dtype._c_type}>({operand})"
        return f"{at}.load<{self.access(operand)}>({operand})"

    def prefetch(self, operand: int, at: str = "at") -> str:
        return f"{at}.prefetch<{self.access(operand)}>({operand});"

    def _element(self, node: Expr) -> str:
        return self.names[node] + "[i]" * (node not in self.space.per_row)

    def _each(self, node: Expr) -> str:
        return f"[&](int i) {{ return {self._element(node)}; }}"

    def access(self, operand: int) -> str:
        dtype = self.space.buffers[operand].dtype
        return f"{dtype._c_type}, {access(self.space, self.tiling, operand)}"

    def _value(self, node: Expr) -> str:
        args, operand = [self._element(arg) for arg in node.args], node.payload
        match node.opcode:
            case "load":
                return self.load(node)
            case "constant":  # written as its bits, which also works for infinity and NaN
                bits = f"{word_of(operand) % 2**64:#x}ull"
                return f"bit_cast<{_wide_type(node)}>({bits}) /* {operand} */"
            case "cast":
                return f"rounded<{node.dtype._c_type}>({args[0]})"
            case "index" | "uniform":
                how = access(self.space, self.tiling, operand)
                return f"at.{node.opcode}<{how}>({', '.join([str(operand), *args, 'i'])})"
            case "require":
                exists = "at.width" if node in self.space.per_row else "at.has(i)"
                return f"at.require({exists}, {', '.join(args)})"
            case "row_width":
                return "at.p.width"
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
