"""The base class of optimizers: parameter groups, state, clipping and loss scaling."""

from __future__ import annotations

import copy
import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from miniflow.base import dtypes
from miniflow.base.errors import require, type_name
from miniflow.core.modes import switched, thread
from miniflow.core.protocols import OptimizerBase
from miniflow.core.tensor import Tensor
from miniflow.ops.arithmetic import where
from miniflow.ops.creation import filled
from miniflow.ops.pointwise import Formula, Result
from miniflow.ops.tensor_lists import clip_factor, scale_all_, total_norm

__all__ = ["Optimizer", "ParamsT", "required"]

Group: TypeAlias = dict[str, Any]
ParamsT: TypeAlias = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]
Closure: TypeAlias = Callable[[], Any] | None

_NOT_FINITE = Formula("not_finite", lambda x: (x - x).ne(0), Result.BOOL)

required: Any = object()  # as a default: every group must have its own value


class Optimizer(OptimizerBase):
    """Subclass it as in PyTorch: pass the defaults to `__init__`, and write `step`.

    A group may also have OneFlow's keys `clip_grad_max_norm` and `clip_grad_norm_type`, which
    `clip_grad`, `GradScaler.step` and `nn.Graph` honour.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor | set):
            got = type(params).__name__
            raise TypeError(f"params must be an ordered iterable of tensors or dicts, got a {got}")
        self.defaults = defaults
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.param_groups = []
        groups: list[Any] = list(params)
        require(groups, "optimizer got an empty parameter list")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    @property
    def param_groups(self) -> list[Group]:
        """Every `step` reads these, which is how a graph finds the optimizers that it runs."""
        if tracer := thread.modes.tracer:
            tracer.watch(self)
        return vars(self)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        vars(self)["param_groups"] = groups

    def add_param_group(self, param_group: Group) -> None:
        """Add {"params": ..., and any settings that differ from the defaults}."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a param group must be a dict, got {type(param_group).__name__}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("the parameters of a group must be in order, got a set")
        names: dict[Tensor, str | None] = {}
        for item in [given] if isinstance(given, Tensor) else given:
            name, p = item if isinstance(item, tuple) else (None, item)
            if not isinstance(p, Tensor):
                raise TypeError(f"an optimizer can only optimize tensors, got {type_name(p)}")
            require(p.is_leaf, "can't optimize a non-leaf Tensor")
            if p in names:
                warnings.warn(
                    "a param group lists a parameter twice; it updates once", stacklevel=3
                )
            names.setdefault(p, name)
        is_new = names.keys().isdisjoint(self._parameters())
        require(is_new, "some parameters appear in more than one parameter group")
        param_group["params"] = list(names)
        if any(names.values()):
            param_group["param_names"] = list(names.values())
        for key, default in self.defaults.items():
            value = param_group.setdefault(key, default)
            require(value is not required, f"a param group must have a value for {key!r}")
        self.param_groups.append(param_group)

    def step(self, closure: Closure = None) -> Any:
        """Update each parameter that has a gradient. Returns the closure's loss, if given one."""
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or fill them with zeros."""
        for p in self._parameters():
            if p._grad is not None:
                p.grad = None if set_to_none else p._grad.detach().zero_()

    def clip_grad(self) -> None:
        """Clip the groups that have `clip_grad_max_norm`: those with equal settings as one."""
        self._scale_gradients(self._gradient_factors(None, False)[0])

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's layout, with numbers for parameters. The tensors are the live ones."""
        numbers = {p: number for number, p in enumerate(self._parameters())}
        return {
            "state": {numbers.get(key, key): copy.copy(value) for key, value in self.state.items()},
            "param_groups": [
                group | {"params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the settings and a copy of the state, into existing tensors where there are any."""
        groups = state_dict["param_groups"]
        ours, theirs = ([len(g["params"]) for g in each] for each in (self.param_groups, groups))
        require(ours == theirs, f"load_state_dict: expected groups of sizes {ours}, got {theirs}")
        parameters = dict(zip((n for group in groups for n in group["params"]), self._parameters()))
        loaded = {parameters.get(key, key): value for key, value in state_dict["state"].items()}
        for number, p in parameters.items():
            self._check_state(number, p, loaded.get(p, {}))
        with switched(grad_enabled=False):
            for key in [key for key in self.state if key not in loaded]:
                del self.state[key]
            for key, value in loaded.items():
                self.state[key] = _restored(value, self.state.get(key), key)
        for group, saved in zip(self.param_groups, groups):
            group.update(copy.deepcopy({k: v for k, v in saved.items() if k != "params"}))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {number}")
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def _check_state(self, number: int, p: Tensor, state: dict[str, Any]) -> None:
        """Raise if this saved state cannot be the parameter's. Only a subclass can know."""

    def _create_state(self) -> None:
        """Make the state that the next step needs, if the subclass can do so ahead of it."""

    def _scaled_step(
        self, inverse_scale: Tensor | None, skip_non_finite: bool, found: Tensor | None = None
    ) -> Tensor | None:
        """Unscale, clip and update: what graphs and GradScaler call instead of `step`.

        With `skip_non_finite`, nothing is updated if a gradient is not finite or `found` is already
        true, and the result is a 0-d bool tensor that says so.
        """
        with switched(grad_enabled=False):
            factors, found = self._gradient_factors(inverse_scale, skip_non_finite, found)
            self._scale_gradients(factors)
        if found is not None and thread.modes.tracer:
            self._step_and_undo_if(found)
        elif not found:  # waits for the device, so that Python state is left alone too
            self.step()
        return found

    def _gradient_factors(
        self, inverse_scale: Tensor | None, check: bool, found: Tensor | None = None
    ) -> tuple[list[Tensor | None], Tensor | None]:
        """The factor for each group's gradients, and with `check` whether any is not finite."""
        # Compared and not hashed, so that in a graph the limits stay live.
        settings = [_clip_settings(group) for group in self.param_groups]
        leaders = [settings.index(setting) for setting in settings]
        factors = dict.fromkeys(leaders, inverse_scale)
        for leader in factors:
            limit, order = settings[leader]
            grads = gradients(g for g, its in zip(self.param_groups, leaders) if its == leader)
            if grads and (check or limit is not None):
                norm = total_norm(grads, order, inverse_scale)
                if limit is not None:
                    factors[leader] = clip_factor(norm, limit, inverse_scale)
                if check:
                    found = not_finite(norm, found)
        if check and found is None:
            found = filled(self._parameters()[0]._meta.new((), dtypes.bool_), False)
        return [factors[leader] for leader in leaders], found

    def _scale_gradients(self, factors: Sequence[Tensor | None]) -> None:
        for group, factor in zip(self.param_groups, factors):
            if factor is not None:
                scale_all_(gradients([group]), factor)

    def _step_and_undo_if(self, found: Tensor) -> None:
        """A graph cannot branch: it steps in any case, and then picks the old values or the new."""
        self._create_state()
        with switched(grad_enabled=False):
            stepping = [p for p in self._parameters() if p._grad is not None]
            for p in stepping:  # state that this step creates must not start from NaN
                p.grad.masked_fill_(found.to(p.device), 0)  # type: ignore[union-attr]
            before = {key: x.clone() for key, x in self._changing(stepping).items()}
        self.step()
        with switched(grad_enabled=False):
            for key, x in self._changing(stepping).items():
                if key in before:
                    x.copy_(where(found.to(x.device), before[key], x))

    def _changing(self, parameters: list[Tensor]) -> dict[Any, Tensor]:
        """The parameters and their state tensors, under keys that survive a rebinding."""
        tensors: dict[Any, Tensor] = {p: p for p in parameters}
        for p in parameters:
            state = self.state.get(p, {})
            tensors |= {(p, name): x for name, x in state.items() if isinstance(x, Tensor)}
        return tensors


def gradients(groups: Iterable[Group]) -> list[Tensor]:
    return [p._grad for group in groups for p in group["params"] if p._grad is not None]


def not_finite(norm: Tensor, found: Tensor | None = None) -> Tensor:
    """Whether `norm` is infinite or NaN, or `found` is already true."""
    return _NOT_FINITE(norm) if found is None else found | _NOT_FINITE(norm).to(found.device)


def _clip_settings(group: Group) -> tuple[float | None, float]:
    """A group that does not clip gets the largest element as its norm, which cannot overflow."""
    limit = group.get("clip_grad_max_norm")
    return (None, math.inf) if limit is None else (limit, group.get("clip_grad_norm_type", 2.0))


def _restored(saved: Any, current: Any, owner: Any, name: object = None) -> Any:
    """A copy of some saved state, on its parameter's device and in its dtype."""
    restore = functools.partial(_restored, owner=owner)
    if isinstance(saved, dict):
        known = current if isinstance(current, dict) else {}
        return {key: restore(value, known.get(key), name=key) for key, value in saved.items()}
    if type(saved) in (list, tuple):
        return type(saved)(restore(value, None) for value in saved)
    if not isinstance(saved, Tensor):
        return copy.deepcopy(saved)
    if isinstance(current, Tensor) and current.shape == saved.shape:
        return current.copy_(saved)  # a graph may hold its address
    like = owner if isinstance(owner, Tensor) else saved
    dtype = like.dtype if saved.is_floating_point() and name != "step" else saved.dtype
    layout = like._meta.dense(dtype) if saved.shape == like.shape else None
    return filled(layout or like._meta.new(saved.shape, dtype), 0).copy_(saved)
