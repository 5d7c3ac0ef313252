"""The part of Module that saves and loads state dicts."""

from __future__ import annotations

import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from miniflow.autograd.hooks import RemovableHandle
from miniflow.core.modes import no_grad
from miniflow.core.tensor import Tensor
from miniflow.nn.modules.hooks import Hook, Hooks, add_hook
from miniflow.nn.modules.tree import Tree
from miniflow.nn.parameter import Parameter
from miniflow.ops.dlpack import borrowed, is_foreign
from miniflow.ops.host import tensor

_EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


class Stateful(Tree):
    def __init__(self) -> None:
        super().__init__()
        self._state_dict_pre_hooks: Hooks = OrderedDict()
        self._state_dict_hooks: Hooks = OrderedDict()
        self._load_state_dict_pre_hooks: Hooks = OrderedDict()
        self._load_state_dict_post_hooks: Hooks = OrderedDict()

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, prefix, keep_vars)` before `state_dict` reads this module."""
        return add_hook(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)`, which may edit a saved dict."""
        return add_hook(self._state_dict_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call a hook before this module loads its part of a state dict, which the hook may edit.

        The hook receives the module, followed by the arguments of `_load_from_state_dict`.
        """
        return add_hook(self._load_state_dict_pre_hooks, hook)

    def _register_load_state_dict_pre_hook(
        self, hook: Hook, with_module: bool = False
    ) -> RemovableHandle:
        adapted = hook if with_module else functools.partial(_without_module, hook)
        return add_hook(self._load_state_dict_pre_hooks, adapted)

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(module, incompatible_keys)` after loading.

        A key that the hook removes from the missing or unexpected keys is not an error.
        """
        return add_hook(self._load_state_dict_post_hooks, hook)

    def _own_state(self) -> dict[str, Tensor]:
        members = (self._parameters | self._buffers).items()
        skipped = self._non_persistent_buffers_set
        return {name: x for name, x in members if x is not None and name not in skipped}

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Return the parameters and persistent buffers, keyed by their dotted paths.

        The values share the module's memory, so clone them if they must survive further training.

        >>> model = nn.Sequential(nn.Linear(4, 2), nn.ReLU())
        >>> {name: tuple(value.shape) for name, value in model.state_dict().items()}
        {'0.weight': (2, 4), '0.bias': (2,)}
        """
        destination = OrderedDict() if destination is None else destination
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(
                    destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars
                )
        for hook in self._state_dict_hooks.values():
            replacement = hook(self, destination, prefix, {})
            destination = destination if replacement is None else replacement
        return destination

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, x in self._own_state().items():
            destination[prefix + name] = x if keep_vars else x.detach()
        if hasattr(type(self), "get_extra_state"):
            destination[prefix + _EXTRA_STATE] = self.get_extra_state()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy a state dict's values into the module, and return the keys that did not match.

        The values may also be NumPy arrays or PyTorch tensors. With `assign`, they replace the
        module's tensors instead of being copied. Nothing changes unless every shape fits and, if
        `strict`, every key matches.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict: expected a dict, got {type(state_dict).__name__}; "
                "pass the result of model.state_dict() or of miniflow.load(path)"
            )
        keys = IncompatibleKeys([], [])
        errors: list[str] = []
        writes: list[Callable[[], Any]] = []
        post_hooks: list[Callable[[], Any]] = []
        for module, values, prefix in _shares(self, dict(state_dict), ""):
            metadata = {"assign_to_params_buffers": assign, "defer": writes.append}
            module._load_from_state_dict(values, prefix, metadata, True, *keys, errors)
            hooks = module._load_state_dict_post_hooks.values()
            post_hooks[:0] = [functools.partial(hook, module, keys) for hook in hooks]
        # Post hooks expect loaded weights and may excuse keys, so with any such hook the keys
        # can only be checked after the writes.
        self._check_loaded(errors, keys, strict and not post_hooks)
        with no_grad():
            for action in writes + post_hooks:
                action()
        self._check_loaded(errors, keys, strict)
        return keys

    def _check_loaded(self, errors: list[str], keys: IncompatibleKeys, strict: bool) -> None:
        lines = [
            f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in listed)
            for kind, listed in zip(("Missing", "Unexpected"), keys)
            if strict and listed
        ]
        if lines:
            lines.append(
                "If this is a whole checkpoint, pass only the model's entry. Otherwise rename the "
                "keys, or pass strict=False to load only those that match."
            )
        if lines or errors:
            title = f"Error(s) in loading state_dict for {type(self).__name__}:"
            raise RuntimeError("\n\t".join([title, *lines, *errors]))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Check this module's own entries, and queue their writes.

        A subclass may override this method to accept checkpoints in an older layout.
        """
        problems = missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.values():
            hook(self, state_dict, prefix, local_metadata, strict, *problems)
        defer = local_metadata.get("defer", lambda write: write())
        assign = local_metadata.get("assign_to_params_buffers", False)
        own: dict[str, Any] = self._own_state()
        if hasattr(type(self), "set_extra_state"):
            own[_EXTRA_STATE] = None
        for name, target in own.items():
            key = prefix + name
            if key not in state_dict:
                missing_keys += [key] * strict
            elif target is None:
                defer(functools.partial(self.set_extra_state, state_dict[key]))
            else:
                try:
                    value = _checked(key, state_dict[key], target, assign)
                except (TypeError, ValueError) as error:
                    error_msgs.append(str(error))
                else:
                    defer(functools.partial(self._write_state, name, value, assign))
        for key in state_dict:
            if strict and key.startswith(prefix):
                name, dot, _ = key.removeprefix(prefix).partition(".")
                if not (self._modules.get(name) is not None if dot else name in own):
                    unexpected_keys.append(key)

    def _write_state(self, name: str, value: Tensor, assign: bool) -> None:
        if assign:
            setattr(self, name, value)
        else:
            getattr(self, name).detach().copy_(value.detach())


def _shares(
    module: Stateful, values: dict[str, Any], prefix: str
) -> Iterator[tuple[Stateful, dict[str, Any], str]]:
    """Yield each module with its part of a state dict, after any edits by its parent's hooks."""
    yield module, values, prefix
    for name, child in module._modules.items():
        if child is not None:
            path = f"{prefix}{name}."
            yield from _shares(child, {k: x for k, x in values.items() if k.startswith(path)}, path)


def _without_module(hook: Hook, module: Stateful, *args: Any) -> Any:
    return hook(*args)


def _checked(key: str, value: Any, target: Tensor, assign: bool) -> Tensor:
    """The value as a tensor that can be copied into `target`, or can replace it."""
    if isinstance(value, np.ndarray | np.generic):
        value = tensor(value, device="cpu")
    elif is_foreign(value):
        value = borrowed(value)
    if not isinstance(value, Tensor):
        raise TypeError(f"{key} must be a tensor or a NumPy array, got {type(value).__name__}")
    if not target.ndim and value.shape == (1,):
        value = value.view(())
    if value.shape != target.shape:
        raise ValueError(
            f"size mismatch for {key}: the model has shape {tuple(target.shape)}, "
            f"but the state dict has {tuple(value.shape)}"
        )
    if not assign and value.is_meta and not target.is_meta:
        raise ValueError(f"{key} is on the meta device, so it has no values to copy")
    if not assign and target.is_meta and not value.is_meta:
        advice = "pass assign=True, or call to_empty() first"
        warnings.warn(f"copying to {key} on the meta device does nothing: {advice}", stacklevel=4)
    if assign and isinstance(target, Parameter):
        is_parameter = isinstance(value, Parameter)
        return (value if is_parameter else Parameter(value, False)).requires_grad_(
            target.requires_grad
        )
    return value
