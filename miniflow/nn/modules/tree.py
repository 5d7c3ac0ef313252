"""The part of Module that registers and lists its members: parameters, buffers and children."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn, Self

from miniflow.base.errors import type_name
from miniflow.core.protocols import ModuleBase
from miniflow.core.tensor import Tensor
from miniflow.nn.parameter import Buffer, Parameter

_STORES = ModuleBase._member_tables


class _Members(dict[str, Any], MutableMapping[str, Any]):
    """A dict whose items are also plain attributes of its owner.

    `self.weight` then never goes through `__getattr__`, which costs as much as a small op.
    """

    def __init__(self, owner: Tree, items: Mapping[str, Any]) -> None:
        self._owner = weakref.ref(owner)  # a cycle would delay freeing a dropped model
        self.update(items)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        if (owner := self._owner()) is not None:
            vars(owner)[name] = value

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        if (owner := self._owner()) is not None:
            vars(owner).pop(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    # MutableMapping's versions call `__setitem__` and `__delitem__`, which dict's own do not.
    update, setdefault = MutableMapping.update, MutableMapping.setdefault
    pop, popitem, clear = MutableMapping.pop, MutableMapping.popitem, MutableMapping.clear


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _init_advice(module: Tree) -> str:
    return f"{type(module).__name__}.__init__ must call super().__init__() first"


def _misfit(value: Any, kind: type) -> str:
    """Describe a value that cannot be a member of this kind, with advice for common mistakes."""
    if kind is Parameter and isinstance(value, Tensor):
        return "a plain tensor: wrap it in nn.Parameter, or use copy_() under no_grad()"
    if kind is Tree and isinstance(value, type):
        return f"the class {value.__name__}: make an instance, as in {value.__name__}()"
    if kind is Tree and isinstance(value, list | tuple | Iterator):
        return f"a {type_name(value)}: write nn.Sequential(*layers) or nn.ModuleList(layers)"
    if kind is Tree and callable(value):
        return "a function: use its layer, such as nn.ReLU(), or call the function in forward()"
    return type_name(value)


class Tree(ModuleBase):
    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]

    def __init__(self) -> None:
        vars(self).update({store: _Members(self, {}) for store in _STORES})
        vars(self)["_non_persistent_buffers_set"] = set()

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, as assigning to an attribute does. None only reserves the name."""
        self._register_member("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add an untrained tensor, which `to` moves and, if persistent, `state_dict` holds."""
        self._register_member("_buffers", name, tensor, Tensor)
        self._non_persistent_buffers_set.discard(name)
        if not persistent:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Tree | None) -> None:
        """Add a child module, as assigning to an attribute does."""
        self._register_member("_modules", name, module, Tree)

    register_module = add_module

    def _register_member(self, store: str, name: str, value: Any, kind: type) -> None:
        if store not in vars(self):
            problem = f"cannot assign {name!r} before Module.__init__() is called"
            raise AttributeError(f"{problem}: {_init_advice(self)}")
        if not isinstance(name, str):
            raise TypeError(f"a member's name must be a string, got {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"a member's name must not be empty or contain a dot, got {name!r}")
        if name not in vars(self)[store] and hasattr(self, name):
            raise KeyError(f"attribute {name!r} already exists")
        if value is not None and not isinstance(value, kind):
            wanted = "Module" if kind is Tree else kind.__name__
            member = f"{type(self).__name__}'s member {name!r}"
            raise TypeError(f"{member} must be a {wanted} or None, got {_misfit(value, kind)}")
        vars(self)[store][name] = value

    def _store_of(self, name: str) -> str | None:
        return next((store for store in _STORES if name in vars(self).get(store, ())), None)

    def __setattr__(self, name: str, value: Any) -> None:
        store = self._store_of(name)
        if isinstance(value, Parameter):
            store = "_parameters"
        elif store != "_parameters" and isinstance(value, Tree):
            store = "_modules"
        elif store is None and isinstance(value, Buffer):
            store = "_buffers"
        if name in _STORES:
            members = dict(value)
            vars(self).get(name, {}).clear()
            vars(self)[name] = _Members(self, members)
        elif store is None:
            super().__setattr__(name, value)
        else:
            self._assign_member(store, name, value)

    def _assign_member(self, store: str, name: str, value: Any) -> None:
        if name in vars(self) and self._store_of(name) != store:
            delattr(self, name)  # the name moves from one kind of attribute to another
        if store == "_parameters":
            self.register_parameter(name, value)
        elif store == "_buffers":
            kept = name not in vars(self).get("_non_persistent_buffers_set", ())
            self.register_buffer(name, value, getattr(value, "persistent", kept))
        elif store in vars(self) and isinstance(value, Tree):
            self._modules[name] = value  # unlike add_module, this may hide a class attribute
        else:
            self.add_module(name, value)

    def __getattr__(self, name: str) -> Any:
        """Members are plain attributes, so only a missing name or a subclass's call gets here."""
        if store := self._store_of(name):
            return vars(self)[store][name]
        problem = f"{type(self).__name__!r} object has no attribute {name!r}"
        if "_modules" not in vars(self):
            problem += f": {_init_advice(self)}"
        elif isinstance(getattr(type(self), name, None), property):
            problem += ": the property of that name raised an AttributeError of its own"
        raise AttributeError(problem)

    def __delattr__(self, name: str) -> None:
        if store := self._store_of(name):
            del vars(self)[store][name]
            self._non_persistent_buffers_set.discard(name)
        else:
            super().__delattr__(name)

    def named_modules(
        self, memo: set[int] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """Yield (dotted path, module) for this module and all below it, parents first."""
        memo = set() if memo is None else memo
        if id(self) in memo:
            return
        if remove_duplicate:
            memo.add(id(self))
        yield prefix, self
        for name, child in self._modules.items():
            if child is not None:
                yield from child.named_modules(memo, joined(prefix, name), remove_duplicate)

    def _named_members(
        self,
        members_of: Callable[[Any], Any],
        prefix: str = "",
        recurse: bool = True,
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, Any]]:
        seen: dict[int, Any] = {}  # holding the members keeps their ids unique
        modules = (
            self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        )
        for path, module in modules:
            for name, member in members_of(module):
                if member is not None and not (remove_duplicate and id(member) in seen):
                    seen[id(member)] = member
                    yield joined(path, name), member

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield (dotted path, parameter). A tied parameter appears once, under its first name."""
        return self._named_members(
            lambda module: module._parameters.items(), prefix, recurse, remove_duplicate
        )

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield (dotted path, buffer) for each buffer."""
        return self._named_members(
            lambda module: module._buffers.items(), prefix, recurse, remove_duplicate
        )

    def named_children(self) -> Iterator[tuple[str, Any]]:
        """Yield (name, module) for each module directly below this one."""
        return self._named_members(lambda module: module._modules.items(), recurse=False)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield each parameter of this module once. `recurse` includes all modules below it."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yield each buffer of this module once. `recurse` includes all modules below it."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def children(self) -> Iterator[Any]:
        """Yield the modules directly below this one."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Any]:
        """Yield this module and all modules below it, parents first."""
        return (module for _, module in self.named_modules())

    def _find_member(self, target: str, kind: type, noun: str) -> Any:
        found: Any = self
        for name in filter(None, target.split(".")):
            found = getattr(found, name)
        if not isinstance(found, kind):
            raise AttributeError(f"{target!r} must be a {noun}, got {type(found).__name__}")
        return found

    def get_submodule(self, target: str) -> Any:
        """The module at a dotted path, such as `layers.0.attention`."""
        return self._find_member(target, Tree, "module")

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        return self._find_member(target, Parameter, "parameter")

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        path, _, name = target.rpartition(".")
        if name not in (buffers := self.get_submodule(path)._buffers):
            raise AttributeError(f"{target!r} is not a buffer")
        return buffers[name]

    def set_submodule(self, target: str, module: Tree, strict: bool = False) -> None:
        """Put a module at a dotted path. With `strict`, it must replace an existing module."""
        path, _, name = target.rpartition(".")
        if strict:
            self.get_submodule(target)
        self.get_submodule(path).add_module(name, module)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not self._store_of(name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).update({store: _Members(self, state[store]) for store in _STORES})

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        new.__setstate__(self.__getstate__())
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = object.__new__(type(self))
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return new

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            f"pickling a whole Module ({type(self).__name__}) is not supported; "
            "save its state_dict() instead"
        )
