"""PyTorch's `_foreach_*` functions, which optimizers and moving averages use. Each is a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from miniflow.base.errors import require
from miniflow.core.tensor import Tensor


def foreach(name: str) -> Callable[..., Any]:
    """Make `_foreach_{name}`, which calls the method `name` on each tensor in a list.

    A further argument is either a list with an item for each tensor, or one value for all of them.
    """

    def function(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        count = len(tensors)
        columns = [x if isinstance(x, list | tuple) else [x] * count for x in args]
        lengths = [count, *map(len, columns)]
        require(len(set(lengths)) == 1, f"_foreach_{name}: the lists have the lengths {lengths}")
        results = []
        for x, *row in zip(tensors, *columns):
            factor = {"value": row.pop()} if name.startswith("addc") and len(row) == 3 else {}
            results.append(getattr(x, name)(*row, **factor, **kwargs))
        return tensors if name.endswith("_") else tuple(results)

    function.__doc__ = f"Call `Tensor.{name}` on each tensor in a list."
    return function
