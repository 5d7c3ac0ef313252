"""The base class of optimizers: parameter groups, state, clipping and loss scaling."""

from __future__ import annotations

import copy
import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from miniflow.base import dtypes
from miniflow.base.errors import require, type_name
from miniflow.core.modes import switched, thread
from miniflow.core.protocols import ModuleBase, OptimizerBase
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

required: Any = object()  # a default that forces every group to give its own value


class Optimizer(OptimizerBase):
    """The base class of optimizers. A subclass gives `__init__` its defaults, and defines `step`.

    A parameter group may also have OneFlow's keys `clip_grad_max_norm` and `clip_grad_norm_type`,
    which `clip_grad`, `GradScaler.step` and `nn.Graph` honour.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor | set):
            got = type(params).__name__
            wanted = "an ordered iterable of tensors or dicts"
            raise TypeError(f"params must be {wanted}, got a {got}: put the tensors in a list")
        self.defaults = defaults
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.param_groups = []
        groups: list[Any] = as_list(params)
        require(
            groups,
            "optimizer got an empty parameter list. A model must keep its layers in attributes or "
            "in nn.ModuleList, not in a plain list, and parameters() can be iterated only once",
        )
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    @property
    def param_groups(self) -> list[Group]:
        """The parameter groups: dicts that each hold "params" and settings such as "lr"."""
        # Every `step` reads this property, which is how a trace finds the optimizers that it runs.
        if tracer := thread.modes.tracer:
            tracer.watch(self)
        return vars(self)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        vars(self)["param_groups"] = groups

    def add_param_group(self, param_group: Group) -> None:
        """Add a group: a dict with "params", and any settings that differ from the defaults."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a param group must be a dict, got {type(param_group).__name__}")
        if "params" not in param_group:
            raise KeyError(f"a param group needs the key 'params', got only {list(param_group)}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("the parameters of a group must be in order, got a set")
        names: dict[Tensor, str | None] = {}
        for item in as_list(given):
            name, p = item if isinstance(item, tuple) else (None, item)
            if not isinstance(p, Tensor):
                raise not_a_parameter(type(self).__name__, p)
            require(
                p.is_leaf,
                "can't optimize a non-leaf Tensor, which an op such as .to() computed from "
                "another: make a leaf with .detach().requires_grad_()",
            )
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
        """Set each parameter's gradient to None or, with `set_to_none=False`, to zeros."""
        for p in self._parameters():
            if p._grad is not None:
                p.grad = None if set_to_none else p._grad.detach().zero_()

    def clip_grad(self) -> None:
        """Clip the gradients of the groups that have `clip_grad_max_norm`.

        Groups with equal clipping settings are clipped together, by their joint norm.
        """
        self._scale_gradients(self._gradient_factors(None, False)[0])

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the groups in PyTorch's layout, where indices stand for parameters.

        The state tensors are not copied, so later steps change them.
        """
        numbers = {p: number for number, p in enumerate(self._parameters())}
        return {
            "state": {numbers.get(key, key): copy.copy(value) for key, value in self.state.items()},
            "param_groups": [
                group | {"params": [numbers[p] for p in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. Values are copied, into existing tensors if any."""
        if "param_groups" not in state_dict:
            raise KeyError("load_state_dict: no 'param_groups'; pass an optimizer's state_dict()")
        groups = state_dict["param_groups"]
        ours, theirs = ([len(g["params"]) for g in each] for each in (self.param_groups, groups))
        sizes = f"groups of sizes {ours}, but the state dict has {theirs}"
        require(ours == theirs, f"load_state_dict: the optimizer has {sizes}")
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
        """A subclass raises here if the saved state does not fit the parameter."""

    def _create_state(self) -> None:
        """A subclass creates the next step's state here, if it can do so before stepping."""

    def _scaled_step(
        self, inverse_scale: Tensor | None, skip_non_finite: bool, found: Tensor | None = None
    ) -> Tensor | None:
        """Unscale the gradients, clip them and update. Graphs and GradScaler call this for `step`.

        With `skip_non_finite`, nothing is updated if a gradient is not finite or `found` is already
        true, and the result is a 0-d bool tensor that says so.
        """
        with switched(grad_enabled=False):
            factors, found = self._gradient_factors(inverse_scale, skip_non_finite, found)
            self._scale_gradients(factors)
        if found is not None and thread.modes.tracer:
            self._step_and_undo_if(found)
        elif not found:  # this waits for the device, but a skip then spares Python state too
            self.step()
        return found

    def _gradient_factors(
        self, inverse_scale: Tensor | None, check: bool, found: Tensor | None = None
    ) -> tuple[list[Tensor | None], Tensor | None]:
        """Return the factor that unscales and clips each group's gradients, and a flag.

        With `check`, the flag is a bool tensor that says whether any gradient is not finite.
        """
        # Groups with equal settings share a leader, the first such group. The settings are
        # compared and not hashed, so that in a graph the limits stay live numbers.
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
        """A graph cannot branch, so always step, and then restore the old values if `found`."""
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
        """The parameters and their state tensors, under keys that hold if `step` replaces one."""
        tensors: dict[Any, Tensor] = {p: p for p in parameters}
        for p in parameters:
            state = self.state.get(p, {})
            tensors |= {(p, name): x for name, x in state.items() if isinstance(x, Tensor)}
        return tensors


def as_list(given: Any) -> list[Any]:
    """The items of an iterable. A tensor, or anything that cannot be iterated, is one item."""
    is_many = isinstance(given, Iterable) and not isinstance(given, Tensor)
    return list(given) if is_many else [given]


def not_a_parameter(name: str, given: object) -> TypeError:
    """The error for something other than a tensor among the parameters."""
    advice = "pass model.parameters()"
    if isinstance(given, ModuleBase):
        advice = "pass the model's .parameters(), not the module itself"
    elif isinstance(given, Iterator | list):
        advice = "join several lists of parameters, as in [*a.parameters(), *b.parameters()]"
    return TypeError(f"{name}: the parameters must be tensors, got {type_name(given)}; {advice}")


def gradients(groups: Iterable[Group]) -> list[Tensor]:
    return [p._grad for group in groups for p in group["params"] if p._grad is not None]


def not_finite(norm: Tensor, found: Tensor | None = None) -> Tensor:
    """Whether `norm` is infinite or NaN, or `found` is already true."""
    return _NOT_FINITE(norm) if found is None else found | _NOT_FINITE(norm).to(found.device)


def _clip_settings(group: Group) -> tuple[float | None, float]:
    """A group's (limit, norm order). Without a limit it is the max norm, which cannot overflow."""
    limit = group.get("clip_grad_max_norm")
    return (None, math.inf) if limit is None else (limit, group.get("clip_grad_norm_type", 2.0))


def _restored(saved: Any, current: Any, owner: Any, name: object = None) -> Any:
    """Copy saved state to the device and dtype of `owner`, its parameter. Reuses `current`."""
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
