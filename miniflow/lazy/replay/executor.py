"""Replays a compiled program: the same steps as in eager mode, at addresses that never change.

`schedule` plans each instruction, and gives each temporary an offset in the arena. An `Executor`
binds those plans to real addresses. A *stretch* is a run of instructions between boundaries, such
as a compiled function's forward or its backward. The backend turns each stretch into a native loop
on the CPU, or a CUDA graph on a GPU.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from miniflow.base import devices, dtypes
from miniflow.base.errors import TracingError
from miniflow.base.meta import Meta
from miniflow.core.call import make_plan, prepare
from miniflow.core.live import Live
from miniflow.core.modes import switched, thread
from miniflow.core.tensor import Tensor, wrap
from miniflow.lazy.capture.tracer import Cell
from miniflow.lazy.ir import Boundary, Instruction, Program, Ref, Value, meta_of
from miniflow.lazy.replay.memory import Blocks, find_blocks, place
from miniflow.lazy.replay.overlap import SideWork, choose_side_work
from miniflow.ops.convert import Transfer
from miniflow.ops.creation import empty
from miniflow.runtime.backend import backend_of
from miniflow.runtime.host import HostStep
from miniflow.runtime.plan import Arguments, BoundPlan, Gpu, Plan
from miniflow.runtime.storage import Storage


class Schedule(NamedTuple):
    """Everything about a replay that is decided before any memory is allocated."""

    device: devices.device  # the GPU, if there is one
    plans: list[Plan | None]  # for each instruction; None for a boundary
    side_work: dict[int, SideWork]
    blocks: Blocks
    arena_bytes: int
    host_bytes: int  # the size of a second arena, for what a GPU's program computes on the CPU


def schedule(program: Program, disabled: frozenset[str]) -> Schedule:
    device = _main_device(program)
    gpu, reuse = backend_of(device).gpu, "memory_reuse" not in disabled
    places = [
        devices.CPU if _devices_of(x) == {devices.CPU} else device for x in program.instructions
    ]
    plans = [plan_of(x, at, backend_of(at).gpu) for x, at in zip(program.instructions, places)]
    blocks = find_blocks(program, plans, in_place=reuse)
    side = choose_side_work(program, plans, blocks) if gpu and "overlap" not in disabled else {}
    arena_bytes = place([x for x in blocks.distinct() if x.device is device], reuse)
    host_bytes = place([x for x in blocks.distinct() if x.device is not device], reuse)
    return Schedule(device, plans, side, blocks, arena_bytes, host_bytes)


def plan_of(instruction: Instruction, device: devices.device, gpu: Gpu | None) -> Plan | None:
    if isinstance(instruction.expr, Boundary):
        return None
    operands = tuple(map(meta_of, instruction.operands))
    outputs = tuple(map(meta_of, instruction.outputs))
    live = tuple(i for i, x in enumerate(instruction.operands) if isinstance(x, Live))
    return make_plan(instruction.expr, operands, outputs, device, gpu, live)


def _bound(plan: Plan, arguments: Arguments, name: str, work: SideWork | None) -> BoundPlan:
    """Bind a plan to its arguments, along with its rival: an alternative that tuning may pick."""
    bound = BoundPlan(plan.steps, arguments, name)
    if work:
        bound = bound._replace(overlaps=work.leeway, first_overlapping=work.first_step)
    if rival := plan.rival:
        if work and work.first_step:  # the rival overlaps only if its tail has the same outputs
            is_alike = plan.tail and rival.tail and plan.tail.outputs == rival.tail.outputs
            work = (
                work._replace(first_step=rival.tail.first_step) if rival.tail and is_alike else None
            )
        bound = bound._replace(rival=_bound(rival, arguments, name, work))
    return bound


def _on_the_host(bound: BoundPlan) -> BoundPlan:
    """Wrap a CPU plan as one host step, for which a GPU's replay pauses between CUDA graphs."""
    launch = backend_of(devices.CPU).launcher(bound.steps)
    return bound._replace(steps=[HostStep(bound.name, lambda arguments: launch(*arguments))])


class Executor:
    """A program bound to the addresses of one arena, with a replay for each of its stretches."""

    def __init__(
        self,
        program: Program,
        schedule: Schedule,
        arenas: dict[devices.device, Storage],
        tune: bool,
    ) -> None:
        self.device, plans, side, self.blocks, *_ = schedule
        self._backend, self._arenas = backend_of(self.device), arenas
        self._input_memory: dict[Cell, Storage] = {}

        operands = (x for instruction in program.instructions for x in instruction.operands)
        self._numbers = _LiveNumbers([x for x in operands if isinstance(x, Live)], self.device)
        self.stretches: list[list[BoundPlan]] = [[]]
        for position, (instruction, plan) in enumerate(zip(program.instructions, plans)):
            if plan is None:
                self.stretches.append([])
                continue
            given = instruction.operands + instruction.outputs
            arguments = [self._argument(x, plan.device) for x in given]
            workspace, arena = self.blocks.of_workspaces.get(position), self._arenas[plan.device]
            arguments.append(arena.address + (workspace.offset if workspace else 0))
            bound = _bound(plan, arguments, instruction.expr.name, side.get(position))
            self.stretches[-1].append(bound if plan.device is self.device else _on_the_host(bound))
        if tune:
            self.stretches = list(map(self._backend.quickest, self.stretches))
        self._replays = [self._backend.replayer(plans, tune) for plans in self.stretches]

        self._written = [self._home(value) for value in program.final_state]
        self._shadows = [
            (self.tensor(master), self.tensor(copy)) for master, copy in program.shadows
        ]
        self._masters = [master._storage for master, _ in self._shadows]
        self._shadowed_versions = [-1] * len(self._masters)

    def _home(self, value: Value) -> Storage:
        if not isinstance(value.home, Cell):
            return value.home or self._arenas[value.device]
        if value.home not in self._input_memory:
            self._input_memory[value.home] = backend_of(value.device).allocate(value.nbytes)
        return self._input_memory[value.home]

    def tensor(self, ref: Ref) -> Tensor:
        """A real tensor over the memory that a replay uses for `ref`."""
        start = 0 if ref.value.home else self.blocks.of_values[ref.value].offset
        return wrap(self._home(ref.value), ref.meta, start + ref.offset)

    def _argument(self, x: Any, device: devices.device) -> Any:
        if isinstance(x, Ref):
            return self.tensor(x).data_ptr()
        return self._numbers.address(x, device) if isinstance(x, Live) else x

    def replay(self, stretch: int = 0) -> None:
        if stretch == 0:
            self._bring_up_to_date()
        if profiler := thread.modes.profiler:
            profiler.launch(self.device, self.stretches[stretch])
        else:
            self._replays[stretch]()

    def _bring_up_to_date(self) -> None:
        """Send the live numbers, and recast any weight that is newer than its 16-bit shadow."""
        self._numbers.refresh()
        if [master.version for master in self._masters] != self._shadowed_versions:
            with switched(grad_enabled=False):
                for (master, copy), version in zip(self._shadows, self._shadowed_versions):
                    if master._storage.version != version:
                        copy.copy_(master)
            # Programs share the shadows, and autograd checks their versions. A shadow's version is
            # set to the sum of its masters' versions, so it moves only if a weight has changed.
            for _, copy in self._shadows:
                copy._storage.version = 0
            for master, copy in self._shadows:
                copy._storage.version += master._storage.version
        for storage in self._written:
            storage.version += 1
        self._shadowed_versions = [master.version for master in self._masters]


class _LiveNumbers:
    """Device memory that holds the live numbers. One copy fills it before each replay."""

    def __init__(self, numbers: Sequence[Live], device: devices.device) -> None:
        unique = {id(number): number for number in numbers}
        self._positions = {key: position for position, key in enumerate(unique)}
        self._sources = [number.source for number in unique.values()]
        codes = ("d" if isinstance(number.value, float) else "q" for number in unique.values())
        self._pack_into = struct.Struct("".join(codes)).pack_into
        with switched(tracer=None):
            self._host = empty(len(unique), dtype=dtypes.int64, device="cpu")
            self._bytes = self._host.numpy().data
        self._block, self._upload = self._host, None
        if device is not devices.CPU and unique:
            self._block = empty(len(unique), dtype=dtypes.int64, device=device)
            call, _ = prepare(Transfer(device), (), Meta([len(unique)], dtypes.int64, devices.CPU))
            self._upload = call.launcher[2]

    def address(self, number: Live, device: devices.device) -> int:
        block = self._host if device is devices.CPU else self._block
        return block.data_ptr() + 8 * self._positions[id(number)]

    def refresh(self) -> None:
        if self._sources:
            self._pack_into(self._bytes, 0, *[source() for source in self._sources])
        if self._upload:
            self._upload(self._host.data_ptr(), self._block.data_ptr())


def _devices_of(instruction: Instruction) -> set[devices.device]:
    return {value.device for value in (*instruction.reads(), *instruction.defines())}


def _main_device(program: Program) -> devices.device:
    places = {at for x in program.instructions for at in _devices_of(x)} - {devices.CPU}
    if len(places) > 1:
        listed = " and ".join(sorted(map(str, places)))
        raise TracingError(
            f"a graph runs on one GPU, but this one uses {listed}. Move its inputs and state "
            "before the call, and its results after."
        )
    return places.pop() if places else devices.CPU
