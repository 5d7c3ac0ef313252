"""The backend of the meta device, whose tensors have no memory and whose plans have no steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from miniflow.runtime.plan import BoundPlan
from miniflow.runtime.storage import BorrowedStorage, Storage


def _nothing(*arguments: object) -> None:
    pass


class MetaBackend:
    gpu = None

    def allocate(self, nbytes: int) -> Storage:
        return BorrowedStorage(0, nbytes, None)

    def launcher(self, steps: Sequence[Any]) -> Callable[..., None]:
        return _nothing

    def replayer(self, plans: Sequence[BoundPlan], tune: bool = False) -> Callable[[], None]:
        return _nothing

    def quickest(self, plans: Sequence[BoundPlan]) -> list[BoundPlan]:
        return list(plans)

    def timed(self, plans: Sequence[BoundPlan]) -> list[float]:
        return []

    def synchronize(self) -> None:
        """Nothing ever runs."""
