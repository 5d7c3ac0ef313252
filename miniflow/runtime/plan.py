"""Plans: the steps that carry out one op on one layout of its operands.

A plan is launched with one argument for each operand, then each output, then the workspace: an
address, a Python number's value, or None for an operand that is absent. Steps never allocate and
never wait, so a graph can replay them.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from miniflow.base import devices, dtypes
from miniflow.base.meta import Meta
from miniflow.runtime.buffer import Buffer

Arguments: TypeAlias = Sequence[Any]

BLOCK_ALIGNMENT = 256  # of workspaces and of a graph's buffers; cuBLASLt wants this much


class Step:
    """One piece of work: a kernel, a library call or some Python. Each backend has its own."""

    name: str
    can_be_captured = True  # whether the native loop or a CUDA graph can contain it
    is_empty = False


class Gpu(NamedTuple):
    """What planners know of a GPU, so that they can plan where there is none."""

    capability: int  # 80 for an A100, 90 for an H100
    multiprocessors: int
    shared_bytes: int  # the most that one block may have

    def library_dtype(self, dtype: dtypes.dtype) -> dtypes.dtype:
        """The dtype to give NVIDIA's libraries for `dtype`. They lack bfloat16 on Turing."""
        return dtypes.float32 if dtype is dtypes.bfloat16 and self.capability < 80 else dtype


class Tail(NamedTuple):
    """A plan's last steps, which read only its workspace and finish only some of its outputs.

    A graph can run a tail on a second stream, since the other outputs do not wait for it.
    """

    first_step: int
    outputs: frozenset[int]


class Plan:
    """The steps and workspace of one op. The op's `plan` method builds it, and it is cached."""

    def __init__(
        self, device: devices.device, gpu: Gpu | None, operand_count: int, output_count: int
    ) -> None:
        self.device, self.operand_count = device, operand_count
        self.is_cuda = gpu is not None
        self.gpu = gpu or Gpu(0, 0, 0)
        self.steps: list[Step] = []
        self.workspace_bytes = 0
        self.tail: Tail | None = None
        self.rival: Plan | None = None  # another way to compute the results; tuning picks one
        self.workspace_slot = operand_count + output_count

    def scratch(
        self, shape: Iterable[int], dtype: dtypes.dtype, strides: Sequence[int] | None = None
    ) -> Buffer:
        """Uninitialised memory that lasts until the plan's last step."""
        meta = Meta(shape, dtype, self.device, strides)
        buffer = Buffer(self.workspace_slot, self.workspace_bytes, meta)
        self.workspace_bytes += round_up(meta.nbytes, BLOCK_ALIGNMENT)
        return buffer

    def sibling(self) -> Plan:
        """A new plan with no steps, which shares this plan's arguments and its scratch so far."""
        other = copy.copy(self)
        other.steps, other.tail, other.rival = [], None, None
        return other

    def add_rival(self, other: Plan, is_preferred: bool) -> None:
        """Offer `other` as an alternative. If it `is_preferred`, it runs unless tuning objects."""
        if is_preferred:
            self.steps, other.steps = other.steps, self.steps
            self.tail, other.tail = other.tail, self.tail
        self.rival, self.workspace_bytes = other, max(self.workspace_bytes, other.workspace_bytes)

    def add(self, step: Step) -> None:
        if not step.is_empty:
            self.steps.append(step)
            self.tail = None

    def mark_tail(self, first_step: int, results: Iterable[Buffer]) -> None:
        """Note that the steps from `first_step` on compute `results` from the workspace alone.

        Adding another step cancels the note.
        """
        self.tail = Tail(first_step, frozenset(x.slot - self.operand_count for x in results))


class BoundPlan(NamedTuple):
    """A plan's steps, with the arguments to run them on."""

    steps: Sequence[Any]
    arguments: Arguments
    name: str = ""  # the op's name
    # If not 0, the plan may run beside later plans, and must finish before the plan that comes so
    # many positions later.
    overlaps: int = 0
    first_overlapping: int = 0  # the steps before this one never overlap
    rival: BoundPlan | None = None


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
