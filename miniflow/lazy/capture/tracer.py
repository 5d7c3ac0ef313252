"""Records ops instead of running them.

A traced tensor is an ordinary Tensor whose storage is a Cell. So views, version counters and the
autograd tape work just as in eager mode, and only dispatch's last stage differs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from miniflow.base.errors import TracingError
from miniflow.base.frames import user_line
from miniflow.base.meta import Meta
from miniflow.core.call import Call, prepare
from miniflow.core.live import Guard, Live
from miniflow.core.modes import thread
from miniflow.core.node import Edge, Node
from miniflow.core.tensor import Tensor, wrap
from miniflow.lazy.capture.constants import Evaluator
from miniflow.lazy.ir import Instruction, Program, Ref, Value, meta_of
from miniflow.ops.inplace import Assign, Update
from miniflow.runtime.storage import Storage


class Cell:
    """A storage that holds a value of the program. A write gives it a new one."""

    def __init__(self, value: Value) -> None:
        self.value, self.nbytes, self.version = value, value.nbytes, 0

    @property
    def address(self) -> int:
        raise TracingError(
            "this tensor was made while a graph was traced, so it has no memory. Return it from "
            "`build` to see its values."
        )


def is_traced(x: Tensor) -> bool:
    return isinstance(x._storage, Cell)


class Tracer:
    def __init__(self, name: str) -> None:
        self.name = name
        self.program = Program()
        self.guards: list[Guard] = []
        self.draws: list[list[Any]] = []  # [source, latest result] for each call of `live`
        self.captured: dict[int, tuple[Storage, Cell]] = {}  # memory from outside, by its id
        self.captured_tensors: dict[int, Tensor] = {}
        self.region: object = None
        self._own_cells: set[Cell] = set()

    def new_tensor(self, ref: Ref, edge: Edge | None = None) -> Tensor:
        cell = Cell(ref.value)
        self._own_cells.add(cell)
        tensor = wrap(cell, ref.meta, ref.offset)
        tensor._edge, tensor._requires_grad = edge, edge is not None
        return tensor

    def new_input(self, meta: Meta) -> Tensor:
        """An argument. Its home is its own cell, for which each executor has memory."""
        tensor = self.new_tensor(ref := Ref.fresh(meta))
        ref.value.home = tensor._storage
        return tensor

    def turn_into_inputs(self, tensors: Sequence[Tensor]) -> list[Ref]:
        """Have the finished program take these outside tensors as further arguments."""
        refs = [Ref.fresh(x._meta.dense()) for x in tensors]
        positions = {id(x._storage): i for i, x in enumerate(tensors)}
        instructions = self.program.instructions
        values = {
            value
            for instruction in instructions
            for value in (*instruction.reads(), *instruction.defines())
        }
        for value in values | self.program.roots() if tensors else ():
            if (i := positions.get(id(value.home))) is not None:
                value.home = self.captured[id(value.home)][1]
                if value.producer is None:
                    refs[i] = Ref(value, tensors[i]._meta)
        return refs

    def cell_of(self, tensor: Tensor) -> Cell:
        storage = tensor._storage
        if isinstance(storage, Cell):
            if storage not in self._own_cells:
                raise TracingError(f"{self.name} uses a tensor left over from an earlier trace")
            return storage
        if id(storage) not in self.captured:
            value = Value(storage.nbytes, tensor.dtype, tensor.device, home=storage)
            self.captured[id(storage)] = storage, Cell(value)
        elif thread.modes.node_in_backward is not None:  # only the tape's own copy of the tensor
            return self.captured[id(storage)][1]
        root = tensor if tensor._base is None else tensor._base
        self.captured_tensors[id(root)] = root
        return self.captured[id(storage)][1]

    def ref_of(self, tensor: Tensor) -> Ref:
        return Ref(self.cell_of(tensor).value.latest(), tensor._meta, tensor._offset)

    def trace(self, call: Call, operands: Sequence[Any], node: Node | None) -> list[Any]:
        refs = [self.ref_of(x) if isinstance(x, Tensor) else x for x in operands]
        if isinstance(call.expr, Update) and (value := self._as_new_value(call.expr, *refs)):
            self.cell_of(operands[0]).value = value
            return []
        instruction = self.emit(call, refs, node)
        for i in call.expr.writes:
            if refs[i] is not None:
                cell, old = self.cell_of(operands[i]), refs[i].value
                is_outside = cell is not operands[i]._storage or old.home is cell
                home = operands[i]._storage if is_outside else None
                if cell.value.producer is not instruction:  # it may write several views of one cell
                    cell.value = Value(old.nbytes, old.dtype, old.device, instruction, home)
                instruction.written[i] = cell.value
        return [ref and self.new_tensor(ref) for ref in instruction.outputs]

    def emit(self, call: Call, operands: list[Any], node: Node | None = None) -> Instruction:
        in_backward = thread.modes.node_in_backward is not None
        instruction = Instruction(call.expr, operands, [], {}, node, self.region, in_backward)
        instruction.outputs = [meta and Ref.fresh(meta, instruction) for meta in call.outputs]
        self.program.instructions.append(instruction)
        return instruction

    def _as_new_value(self, update: Update, target: Ref, *operands: Any) -> Value | None:
        """Overwriting all of a temporary is just computing another, which passes can see into."""
        if target.value.home or not target.is_whole:
            return None

        def fits(meta: Any) -> bool:
            return meta.dtype is target.meta.dtype and meta.same_layout(target.meta)

        source = operands[0]
        is_copy = isinstance(update.source, Assign) and isinstance(source, Ref)
        if is_copy and source.is_whole and fits(source.meta) and not source.value.home:
            return source.value
        if not any(isinstance(x, Ref) for x in operands):
            return None
        call, conversions = prepare(update.source, (), *map(meta_of, operands))
        if conversions or not fits(call.outputs[0]):
            return None
        return self.emit(call, list(operands)).outputs[0].value

    def live(self, source: Callable[[], Any], kind: type) -> Live:
        draw = [source, kind()]
        self.draws.append(draw)
        return Live(lambda: draw[1], kind(), self.guards)

    def literal(self, tensor: Tensor) -> Tensor:
        value = Value(tensor._storage.nbytes, tensor.dtype, tensor.device, home=tensor._storage)
        value.is_literal = True
        return self.new_tensor(Ref(value, tensor._meta, tensor._offset))

    def constant(self, tensor: Tensor, reader: str) -> Tensor:
        ref = self.ref_of(tensor)
        if (storage := Evaluator().storage_of(ref.value)) is None:
            raise TracingError(
                f"{reader} needs a tensor's values, but the graph {self.name} is only being traced"
                f", at\n  {user_line()}\nReturn the tensor from `build` and read it outside. To "
                "choose by value or by mask inside, use where() or masked_fill(), whose shapes "
                "do not depend on the data."
            )
        return wrap(storage, ref.meta, ref.offset)

    def finish(self, results: Sequence[Tensor]) -> Program:
        self.program.results = [self.ref_of(tensor) for tensor in results]
        self.program.final_state = self.written_state()
        return self.program

    def written_state(self) -> list[Value]:
        last = {
            id(v.home): v
            for instruction in self.program.instructions
            for v in instruction.written.values()
        }
        return [value for value in last.values() if value.home]
