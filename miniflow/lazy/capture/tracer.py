"""The tracer, which records ops as instructions of a program instead of running them.

A traced tensor is an ordinary Tensor whose storage is a *cell*. A cell has no memory: it only names
the value of the program that the storage holds at this point. So views, version counters and the
autograd tape work just as in eager mode, and only the last stage of dispatch differs.

A real tensor that the traced code uses, such as a weight, is *captured*: it gets a cell too, and
its storage becomes the *home* of its value. A home is memory outside the arena, where a replay
reads and writes the value. A value without a home is a *temporary*.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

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
    """Stands in for a storage, and names its current value. An in-place write changes `value`."""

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
        self.draws: list[list[Any]] = []  # [source, its latest result] for each call of `live`
        self.captured: dict[int, tuple[Storage, Cell]] = {}  # real storages and their cells, by id
        self.captured_tensors: dict[int, Tensor] = {}
        self.region: object = None
        self._own_cells: set[Cell] = set()

    def new_tensor(self, ref: Ref, edge: Edge | None = None) -> Tensor:
        """A traced tensor that shows `ref`, and whose gradient goes along `edge`."""
        cell = Cell(ref.value)
        self._own_cells.add(cell)
        tensor = wrap(cell, ref.meta, ref.offset)
        tensor._edge, tensor._requires_grad = edge, edge is not None
        return tensor

    def new_input(self, meta: Meta) -> Tensor:
        """A traced argument. Its home is its own cell, for which each executor allocates memory."""
        tensor = self.new_tensor(ref := Ref.fresh(meta))
        ref.value.home = tensor._storage
        return tensor

    def turn_into_inputs(self, tensors: Sequence[Tensor]) -> list[Ref]:
        """Make the finished program take these captured tensors as further arguments."""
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
        """The tensor's cell. A real tensor is captured when it is first seen."""
        storage = tensor._storage
        if isinstance(storage, Cell):
            if storage not in self._own_cells:
                raise TracingError(f"{self.name} uses a tensor left over from an earlier trace")
            return storage
        if id(storage) not in self.captured:
            value = Value(storage.nbytes, tensor.dtype, tensor.device, home=storage)
            self.captured[id(storage)] = storage, Cell(value)
        elif thread.modes.node_in_backward is not None:
            # This is only the tensor that the tape rebuilt from a saved storage, so do not keep it.
            return self.captured[id(storage)][1]
        root = tensor if tensor._base is None else tensor._base
        self.captured_tensors[id(root)] = root
        return self.captured[id(storage)][1]

    def ref_of(self, tensor: Tensor) -> Ref:
        return Ref(self.cell_of(tensor).value.latest(), tensor._meta, tensor._offset)

    def trace(self, call: Call, operands: Sequence[Any], node: Node | None) -> list[Any]:
        """Record one op, and return its outputs. An in-place write gives its target a new value."""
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
                if cell.value.producer is not instruction:  # an op may write two views of a cell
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
        """Turn an in-place op on a whole temporary into a plain op, which the passes handle better.

        Returns the temporary's new value, or None if the op has to stay a write.
        """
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
            self.refuse(
                f"{reader} needs a tensor's values, but the graph {self.name} is only being traced"
                f", at\n  {user_line()}\nReturn the tensor from `build` and read it outside. To "
                "choose by value or by mask inside, use where() or masked_fill(), whose shapes "
                "do not depend on the data."
            )
        return wrap(storage, ref.meta, ref.offset)

    def refuse(self, message: str) -> NoReturn:
        raise TracingError(message)

    def finish(self, results: Sequence[Tensor]) -> Program:
        self.program.results = [self.ref_of(tensor) for tensor in results]
        self.program.final_state = self.written_state()
        return self.program

    def written_state(self) -> list[Value]:
        """The last value that the program writes to each home."""
        last = {
            id(v.home): v
            for instruction in self.program.instructions
            for v in instruction.written.values()
        }
        return [value for value in last.values() if value.home]
