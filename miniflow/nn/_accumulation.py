"""Gradient accumulation in a graph: cutting a batch into micro-batches, and weighting them."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from miniflow.base.errors import require
from miniflow.core.modes import switched
from miniflow.core.pytree import tree_leaves, tree_map
from miniflow.core.tensor import Tensor
from miniflow.ops.concatenation import cat


class Piece(NamedTuple):
    """One micro-batch: its arguments for `build`, and its share of the batch's gradient."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    weight: Any  # None if all pieces count equally
    total: Any  # the sum of all the pieces' weights, or else the number of pieces

    def weighted(self, gradient: Tensor) -> Tensor:
        if self.weight is not None:
            return (gradient * (self.weight / self.total)).to(gradient.dtype)
        return gradient if self.total == 1 else gradient / self.total


class Accumulation(NamedTuple):
    steps: int = 1
    whole: tuple[int | str, ...] | None = None
    weight: Callable[..., Any] | None = None

    def cut(self, build: Callable[..., Any], args: Any, kwargs: Any) -> list[Piece]:
        if self.steps == 1:
            return [Piece(args, kwargs, None, 1)]
        given: dict[int | str, Any] = dict(enumerate(args)) | kwargs
        whole = self._whole_keys(build, given)
        batched = {key: x for key, x in given.items() if key not in whole}
        sizes = {len(x) for x in tree_leaves(batched) if isinstance(x, Tensor) and x.ndim}
        if len(sizes) > 1 and self.whole is None:
            warnings.warn(
                f"gradient accumulation cuts every tensor argument along dim 0, where these have "
                f"the sizes {sorted(sizes)}. Name those that must stay whole in whole=, or pass "
                "whole=() if none must.",
                stacklevel=2,
            )
        calls = []
        for index in range(self.steps):
            own = given | tree_map(functools.partial(self._part, index), batched)
            calls.append((tuple(own[i] for i in range(len(args))), {k: own[k] for k in kwargs}))
        if self.weight is None:
            return [Piece(*call, None, self.steps) for call in calls]
        with switched(grad_enabled=False):
            weights = [self.weight(*args, **kwargs) for args, kwargs in calls]
        weights = [x.detach().reshape(()) if isinstance(x, Tensor) else x for x in weights]
        total = sum(weights)
        total = total + (total == 0)  # avoids 0 / 0 for a batch that is all padding
        return [Piece(*call, weight, total) for call, weight in zip(calls, weights)]

    def _whole_keys(self, build: Callable[..., Any], given: dict[int | str, Any]) -> set[int | str]:
        """The arguments not to cut. `whole` may give a position or a name, so return both."""
        if not self.whole:
            return set()
        parameters = inspect.signature(build).parameters.values()
        by_position = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        pairs = [(i, x.name) for i, x in enumerate(parameters) if x.kind in by_position]
        known = {*given, *(x.name for x in parameters), *range(len(pairs))}
        unknown = [key for key in self.whole if key not in known]
        require(not unknown, f"whole= must name arguments of build, got {unknown}")
        return set(self.whole).union(*(pair for pair in pairs if set(pair) & set(self.whole)))

    def _part(self, index: int, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        divides, shape = x.ndim and len(x) % self.steps == 0, tuple(x.shape)
        require(divides, f"{self.steps} accumulation steps must divide dim 0, got {shape}")
        return x.narrow(0, index * len(x) // self.steps, len(x) // self.steps)


def joined(results: list[Any]) -> Any:
    """Merge the results of all the pieces, by concatenating their tensors along dim 0."""
    columns = zip(*map(tree_leaves, results))

    def join(first: Any) -> Any:
        parts = next(columns)
        if not isinstance(first, Tensor):
            return first
        return cat([(x if x.ndim else x.view(1)).detach() for x in parts])

    return tree_map(join, results[0])
