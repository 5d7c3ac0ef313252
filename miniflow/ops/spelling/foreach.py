"""PyTorch's `_foreach_*` functions, which optimizers and moving averages use. Each is a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from miniflow.base.errors import require
from miniflow.core.tensor import Tensor


def foreach(name: str) -> Callable[..., Any]:
    """The method `name`, over a list of tensors. An argument is a list, or is shared by all."""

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

    return function
