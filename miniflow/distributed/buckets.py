"""Packs many tensors into a few flat buckets, so that the ranks exchange few messages.

DistributedDataParallel sends each bucket of gradients while backward computes the next.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from miniflow.base.meta import ALIGNMENT
from miniflow.base.strides import memory_order
from miniflow.core.modes import no_grad, thread
from miniflow.core.tensor import Tensor, wrap
from miniflow.distributed.collectives import all_reduce, broadcast
from miniflow.distributed.group import get_rank
from miniflow.distributed.ops import agree, exchange
from miniflow.distributed.transport import ReduceOp
from miniflow.ops.concatenation import cat
from miniflow.ops.creation import zeros, zeros_like
from miniflow.ops.host import tensor
from miniflow.runtime.plan import round_up

# The buckets of backward passes that failed. They are kept alive because an exchange cannot be
# cancelled, and may still write to them.
_abandoned: list[Tensor] = []


class Bucket:
    """A layout that places the tensors `members` end to end in one flat tensor.

    Each part starts at an aligned address, and keeps its member's order of axes in memory.
    """

    def __init__(self, members: list[Tensor]) -> None:
        self.members = members

    def pack(self, tensors: Iterable[Tensor]) -> Tensor:
        """Concatenate `tensors`, one for each member and of that member's shape, in this layout."""
        parts = []
        for member, x in zip(self.members, tensors):
            parts.append(x.permute(memory_order(member.shape, member.stride())).reshape(-1))
            if gap := (_padded_bytes(x) - x.nbytes) // x.itemsize:
                parts.append(zeros(gap, dtype=x.dtype, device=x.device))
        return cat(parts)

    def views(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each member, together with a view of that member's part of `flat`."""
        offset = 0
        for member in self.members:
            yield member, wrap(flat._storage, member._meta.dense(), offset)
            offset += _padded_bytes(member)


def _padded_bytes(x: Tensor) -> int:
    return round_up(x.nbytes, ALIGNMENT)


def buckets_of(tensors: Iterable[Tensor], capacity: float) -> list[Bucket]:
    """Group tensors into buckets, each of one dtype and one device.

    A bucket is full once it holds `capacity` bytes. The buckets are listed in the order in which
    they fill up.
    """
    full = []
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for x in tensors:
        members, size = filling.pop((x.dtype, x.device), ([], 0))
        members.append(x)
        if size + x.nbytes >= capacity:
            full.append(Bucket(members))
        else:
            filling[x.dtype, x.device] = members, size + x.nbytes
    return full + [Bucket(members) for members, _ in filling.values()]


@no_grad()
def hand_out(tensors: Iterable[Tensor], capacity: float) -> None:
    """Overwrite the tensors on every rank with the values that rank 0 has."""
    for bucket in buckets_of(tensors, capacity):
        broadcast(flat := bucket.pack(bucket.members), 0)
        for x, values in bucket.views(flat) if get_rank() else ():
            x.copy_(values)


class Averaging:
    """Averages the gradients of one backward pass over the ranks.

    The buckets are sent in a fixed order, each as soon as all of its gradients are ready.
    """

    def __init__(self, parameters: Sequence[Tensor], capacity: float, finds_unused: bool) -> None:
        self._parameters, self._finds_unused = parameters, finds_unused
        self._buckets = buckets_of(reversed(parameters), capacity)
        self._places = {x: i for i, bucket in enumerate(self._buckets) for x in bucket.members}
        self._missing = [set(bucket.members) for bucket in self._buckets]
        self._sent: list[Tensor] = []
        self._tracer = thread.modes.tracer
        # In eager mode a profiler times each op separately, so an exchange must not run on in the
        # background after its op has returned.
        self._overlaps = bool(self._tracer) or not thread.modes.profiler
        if self._tracer:
            for x in parameters:
                self._tracer.before_autograd_changes(x)

    def add(self, parameter: Tensor) -> None:
        """Note that the parameter's gradient is ready, and send the buckets that are complete."""
        if (place := self._places.get(parameter)) is None:
            return
        if place < len(self._sent):
            raise RuntimeError(
                "DistributedDataParallel: a parameter received more gradient after its gradient "
                "was sent to the other ranks. A backward inside this backward must not use the "
                "same parameters."
            )
        self._missing[place].discard(parameter)
        while len(self._sent) < len(self._buckets) and not self._missing[len(self._sent)]:
            self._send()

    @no_grad()
    def _send(self) -> None:
        if not self._sent:
            agree(f"averages gradients, in buckets of {self._description()}")
        bucket = self._buckets[len(self._sent)]
        flat = bucket.pack(zeros_like(x) if x.grad is None else x.grad for x in bucket.members)
        self._sent.append(flat)
        exchange("begin_all_reduce" if self._overlaps else "all_reduce", [flat], ReduceOp.AVG)

    def _description(self) -> str:
        return ", ".join(
            f"{sum(map(Tensor.numel, members))} {members[0].dtype} on {members[0].device.type}"
            for members in (bucket.members for bucket in self._buckets)
        )

    @no_grad()
    def finish(self) -> None:
        """Send the remaining buckets, wait for all of them, and store the averages in `.grad`."""
        while len(self._sent) < len(self._buckets):
            self._send()
        for flat in self._sent if self._overlaps else ():
            exchange("end_all_reduce", [flat], ReduceOp.AVG)
        sent, self._sent = self._sent, []
        unused = self._unused_everywhere()
        for bucket, flat in zip(self._buckets, sent):
            for x, average in bucket.views(flat):
                if x in unused:
                    continue
                if self._tracer:  # in a graph, the optimizer reads the bucket without a copy
                    x.grad = average
                else:
                    x.grad = average.clone() if x.grad is None else x.grad.copy_(average)

    def abandon(self) -> None:
        """After a failed backward pass, keep alive the buckets that are still being exchanged."""
        _abandoned.extend(() if self._tracer else self._sent)

    def _unused_everywhere(self) -> set[Tensor]:
        is_unused = [x.grad is None for x in self._parameters]
        if not self._tracer:
            all_reduce(flags := tensor(is_unused, device="cpu"), ReduceOp.MIN)
            is_unused = flags.tolist()
        elif self._finds_unused:  # a graph cannot choose at each replay whether there is a `.grad`
            return set()
        else:
            numbers = [number for number, unused in enumerate(is_unused) if unused]
            agree(f"leaves out the parameters {numbers} (see find_unused_parameters)")
        return {x for x, unused in zip(self._parameters, is_unused) if unused}
