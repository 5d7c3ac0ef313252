"""Mixed precision: `autocast`, and the loss scaling that float16 gradients need."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from miniflow.base import devices, dtypes
from miniflow.base.errors import require, type_name
from miniflow.base.meta import Meta
from miniflow.core.modes import autocast, autocast_dtype, switched
from miniflow.core.tensor import Tensor
from miniflow.ops.creation import filled
from miniflow.ops.pointwise import Formula
from miniflow.ops.tensor_lists import scale_all_, total_norm
from miniflow.optim.optimizer import Optimizer, gradients, not_finite
from miniflow.primitives.formula.expr import Expr, where

__all__ = ["GradScaler", "StaticGradScaler", "autocast", "custom_bwd", "custom_fwd"]


def _next_scale(
    scale: Expr, streak: Expr, found: Expr, growth: Expr, backoff: Expr, interval: Expr
) -> tuple[Expr, Expr]:
    """The new scale, and the new count of steps in a row that had finite gradients."""
    is_due, grown = streak + 1 >= interval, scale * growth
    kept = where(is_due * (grown - grown).eq(0), grown, scale)  # never grows to infinity
    return where(found, scale * backoff, kept), where(found + is_due, 0, streak + 1)


_NEXT_SCALE = Formula("next_loss_scale", _next_scale)


class GradScaler:
    """Scales the loss up, skips the steps whose gradients overflow, and adapts the scale.

    The scale is kept on the device of the first loss, whatever `device` says, so no step has to
    wait for the device. A number in place of `device` is the initial scale, as in OneFlow.
    """

    def __init__(
        self,
        device: devices.DeviceLike | float = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if isinstance(device, int | float):
            require(
                init_scale == 2.0**16,
                "GradScaler: when the first argument is the initial scale, leave out init_scale "
                "and pass the other arguments by keyword",
            )
            init_scale = device
        else:
            devices.device(device)
        require(
            0 < init_scale < math.inf, f"GradScaler: expected a scale above 0, got {init_scale}"
        )
        self._enabled = enabled
        self.set_growth_factor(growth_factor)
        self.set_backoff_factor(backoff_factor)
        self.set_growth_interval(growth_interval)
        self._initial = (float(init_scale), 0)
        # The scale, and the streak: the number of steps in a row that had finite gradients.
        self._state: tuple[Tensor, Tensor] | None = None
        # Since the last update: whether each optimizer had a gradient that was not finite.
        self._found: dict[Optimizer, Tensor | None] = {}
        self._stepped: set[Optimizer] = set()

    def scale(self, outputs: Any) -> Any:
        """Multiply a loss, or each loss in a list or tuple, by the current scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        if not isinstance(outputs, Tensor):
            raise TypeError(f"scale: expected tensors, got {type_name(outputs)}")
        if self._state is None:
            meta = Meta((), dtypes.float32, outputs.device)
            with switched(tracer=None):
                scale, streak = self._initial
                self._state = filled(meta, scale), filled(meta.new(dtype=dtypes.int32), streak)
        return outputs * self._state[0].to(outputs.device)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, to clip or read them before `step`."""
        if not self._enabled:
            return
        if optimizer in self._found:
            raise RuntimeError("unscale_() or step() has already been called since update()")
        grads, inverse = gradients(optimizer.param_groups), self._tensors()[0].reciprocal()
        scale_all_(grads, inverse)
        self._found[optimizer] = not_finite(total_norm(grads, math.inf)) if grads else None

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients and step the optimizer, unless a gradient is not finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if args or kwargs:
            raise RuntimeError("an enabled GradScaler cannot pass a closure to the optimizer")
        if optimizer in self._stepped:
            raise RuntimeError("step() has already been called since the last update()")
        inverse = None if optimizer in self._found else self._tensors()[0].reciprocal()
        self._found[optimizer] = optimizer._scaled_step(inverse, True, self._found.get(optimizer))
        self._stepped.add(optimizer)
        return None

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adapt the scale at the end of a training step, or set it to `new_scale`.

        The scale shrinks after an overflow, and grows after `growth_interval` steps without one.
        """
        if not self._enabled:
            return
        scale, streak = self._tensors()
        flags = [found.to(scale.device) for found in self._found.values() if found is not None]
        self._found.clear()
        self._stepped.clear()
        if new_scale is not None:
            scale.copy_(new_scale.detach().view(()) if isinstance(new_scale, Tensor) else new_scale)
        elif not flags:
            raise RuntimeError("update() needs a step() or an unscale_() before it")
        else:
            self._adapt(scale, streak, functools.reduce(lambda a, b: a | b, flags))

    def get_scale(self) -> float:
        """The current scale, as a Python number. Reading it waits for the device."""
        return self._values()[0] if self._enabled else 1.0

    def is_enabled(self) -> bool:
        """Whether scaling is on. A disabled scaler passes losses and steps through unchanged."""
        return self._enabled

    def get_growth_factor(self) -> float:
        """The factor by which the scale grows after `growth_interval` steps without overflow."""
        return self._growth_factor

    def get_backoff_factor(self) -> float:
        """The factor by which the scale is multiplied after an overflow."""
        return self._backoff_factor

    def get_growth_interval(self) -> int:
        """The number of consecutive steps without overflow after which the scale grows."""
        return self._growth_interval

    def set_growth_factor(self, new_factor: float) -> None:
        """Set the factor by which the scale grows. It must be above 1."""
        require(new_factor > 1, f"GradScaler: growth_factor must be above 1, got {new_factor}")
        self._growth_factor = float(new_factor)

    def set_backoff_factor(self, new_factor: float) -> None:
        """Set the factor that shrinks the scale after an overflow. It must be between 0 and 1."""
        require(
            0 < new_factor < 1, f"GradScaler: backoff_factor must be in (0, 1), got {new_factor}"
        )
        self._backoff_factor = float(new_factor)

    def set_growth_interval(self, new_interval: int) -> None:
        """Set how many consecutive steps without overflow make the scale grow."""
        require(
            new_interval > 0, f"GradScaler: growth_interval must be above 0, got {new_interval}"
        )
        self._growth_interval = int(new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the count of steps without overflow. Empty if disabled."""
        if not self._enabled:
            return {}
        scale, streak = self._values()
        return {
            "scale": scale,
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": streak,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned. A disabled scaler ignores it."""
        if not self._enabled:
            return
        require(state_dict, "load_state_dict: the state is empty; did a disabled scaler save it?")
        self.set_growth_factor(state_dict["growth_factor"])
        self.set_backoff_factor(state_dict["backoff_factor"])
        self.set_growth_interval(state_dict["growth_interval"])
        self._initial = (state_dict["scale"], state_dict["_growth_tracker"])
        for x, value in zip(self._state or (), self._initial):
            x.fill_(value)  # in place, since a graph may hold its address

    def _adapt(self, scale: Tensor, streak: Tensor, found: Tensor) -> None:
        settings = self._growth_factor, self._backoff_factor, float(self._growth_interval)
        for x, new in zip((scale, streak), _NEXT_SCALE(scale, streak, found, *settings)):
            x.copy_(new)

    def _tensors(self) -> tuple[Tensor, Tensor]:
        if self._state is None:
            raise RuntimeError("the GradScaler has scaled no loss yet: call scale(loss).backward()")
        return self._state

    def _values(self) -> tuple[Any, ...]:
        return self._initial if self._state is None else tuple(x.item() for x in self._state)


class StaticGradScaler(GradScaler):
    """OneFlow's scaler, whose scale is fixed. It still skips steps whose gradients overflow."""

    def __init__(self, scale_factor: float) -> None:
        super().__init__(init_scale=scale_factor)

    def _adapt(self, scale: Tensor, streak: Tensor, found: Tensor) -> None:
        """Leave the scale unchanged."""


def custom_fwd(
    fwd: Callable[..., Any] | None = None,
    *,
    device_type: str,
    cast_inputs: dtypes.dtype | None = None,
) -> Any:
    """Decorate the forward of an `autograd.Function`, to record its autocast for `custom_bwd`.

    With `cast_inputs`, a forward that is called under autocast receives its floating tensors in
    that dtype, and runs with autocast off.
    """
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    def cast(x: Any) -> Any:
        applies = isinstance(x, Tensor) and x.is_floating_point() and x.device.type == device_type
        return x.to(cast_inputs) if applies and x.dtype is not dtypes.float64 else x

    @functools.wraps(fwd)
    def wrapper(ctx: Any, *args: Any) -> Any:
        dtype = autocast_dtype(devices.device(device_type))
        if dtype and cast_inputs:
            dtype, args = None, tuple(map(cast, args))
        ctx._autocast_dtype = dtype
        with autocast(device_type, dtype, enabled=dtype is not None):
            return fwd(ctx, *args)

    return wrapper


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorate the backward of an `autograd.Function`, to run under the autocast of its forward."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def wrapper(ctx: Any, *grads: Any) -> Any:
        with autocast(device_type, ctx._autocast_dtype, enabled=ctx._autocast_dtype is not None):
            return bwd(ctx, *grads)

    return wrapper
