"""What the built-in optimizers share: state that a graph can trace, and the one-kernel update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import require, type_name
from miniflow.core.live import as_float
from miniflow.core.modes import switched
from miniflow.core.tensor import Tensor
from miniflow.ops.creation import filled
from miniflow.ops.inplace import write
from miniflow.ops.optimizer_updates import OptimizerUpdate
from miniflow.ops.pointwise import Formula
from miniflow.ops.tensor_lists import by_device
from miniflow.optim.optimizer import Closure, Group, Optimizer

_BLEND = Formula("blend", lambda old, new, share: old + share * (new - old))


class BuiltinOptimizer(Optimizer):
    """An optimizer whose state for a parameter is tensors of the same shape, and a step count.

    The count is a tensor on the parameter's device, so a graph can advance it without Python.
    """

    def _state_names(self, group: Group) -> tuple[str, ...]:
        raise NotImplementedError

    def _initial_value(self, group: Group) -> float:
        return 0.0

    def _update_one(self, group: Group, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        raise NotImplementedError

    def _update_all(self) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                if p._grad is not None:
                    state = self._state_of(p, group)
                    if "step" in state:
                        state["step"].add_(1)
                    self._update_one(
                        group, p, -p._grad if group.get("maximize") else p._grad, state
                    )

    def step(self, closure: Closure = None) -> Any:
        loss = None
        if closure is not None:
            if not callable(closure):
                got = f"got {type_name(closure)}: call loss.backward(), then step()"
                raise TypeError(f"step: the closure must be a function or None, {got}")
            with switched(grad_enabled=True):
                loss = closure()
        with switched(grad_enabled=False, autocast=()):
            self._update_all()
        return loss

    def _state_of(self, p: Tensor, group: Group) -> dict[str, Tensor]:
        """Return a parameter's state, after creating any missing entries.

        The state outlives any graph, so its creation is never traced.
        """
        names = self._state_names(group)
        state = self.state[p] if names else {}
        for name in ("step", *names) if names else ():
            if not isinstance(state.get(name), Tensor):
                if name == "step":  # loaded state may have a Python number here, or no count
                    layout, value = p._meta.new((), dtypes.float32), state.get(name, bool(state))
                else:
                    layout, value = p._meta.dense(), self._initial_value(group)
                with switched(tracer=None):
                    state[name] = filled(layout, float(value))
        return state

    def _create_state(self) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                if p._grad is not None:
                    self._state_of(p, group)

    def _check_state(self, number: int, p: Tensor, state: dict[str, Any]) -> None:
        for name in {name for group in self.param_groups for name in self._state_names(group)}:
            if isinstance(saved := state.get(name), Tensor):
                shapes = f"must be shaped {tuple(p.shape)}, got {tuple(saved.shape)}"
                require(
                    saved.shape == p.shape,
                    f"load_state_dict: {name} of parameter {number} {shapes}",
                )


class FusedOptimizer(BuiltinOptimizer):
    """Updates a whole group with one op, which also unscales, clips and skips on the device."""

    _op: type[OptimizerUpdate]

    def _settings(self, group: Group) -> tuple[Sequence[float], bool]:
        """The three settings that the op takes after lr and weight decay, and its `variant`."""
        raise NotImplementedError

    def _update_all(self) -> None:
        for group in self.param_groups:
            self._update_group(group, None, None)

    def _scaled_step(
        self, inverse_scale: Tensor | None, skip_non_finite: bool, found: Tensor | None = None
    ) -> Tensor | None:
        # If the user has overridden or wrapped `step`, that code must run.
        if getattr(self.step, "__func__", None) is not BuiltinOptimizer.step:
            return super()._scaled_step(inverse_scale, skip_non_finite, found)
        with switched(grad_enabled=False):
            factors, found = self._gradient_factors(inverse_scale, skip_non_finite, found)
            for group, factor in zip(self.param_groups, factors):
                self._update_group(group, factor, found)
        return found

    def _update_group(self, group: Group, factor: Tensor | None, skip: Tensor | None) -> None:
        names = self._state_names(group)
        own, variant = self._settings(group)
        settings = [as_float(x) for x in (group["lr"], group["weight_decay"], *own)]
        stepping = by_device(p for p in group["params"] if p._grad is not None)
        for device, parameters in stepping.items():
            operands = [*settings, *(x if x is None else x.to(device) for x in (factor, skip))]
            for p in parameters:
                state = self.state.get(p, {})
                step = state.get("step") if names else None
                if names and not (isinstance(step, Tensor) and names[-1] in state):
                    state = self._state_of(p, group)
                    step = state["step"]
                operands += (p, p._grad, *map(state.__getitem__, names), None, step)
            expr = self._op(len(parameters), len(names), bool(group["maximize"]), bool(variant))
            expr(*operands)


def check_settings(name: str, differentiable: bool = False, **settings: Any) -> None:
    """Refuse negative settings, and `differentiable=True`."""
    require(not differentiable, f"{name}: differentiable=True is not supported")
    for key, value in settings.items():
        if value is None or isinstance(value, str):
            raise TypeError(f"{name}: {key} must be a number, got {value!r}")
        require(value >= 0, f"{name}: {key} must be at least 0, got {value}")


def move_towards(average: Tensor, value: Tensor, keep: float) -> Tensor:
    """Update a moving average in place."""
    return write(average, _BLEND, average, value, as_float(1 - keep))
