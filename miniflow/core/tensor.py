"""Tensor: a view of a storage, plus its place in the autograd graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeAlias, overload

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.base.meta import Meta
from miniflow.base.strides import Size, Strides, wrap_axis
from miniflow.core.methods import TensorMethods
from miniflow.core.modes import switched, thread
from miniflow.runtime.storage import BorrowedStorage, Storage

if TYPE_CHECKING:
    from miniflow.core.node import Edge, Node


class Tensor(TensorMethods):
    """An n-dimensional array on one device. Its op methods are attached by `miniflow.ops`."""

    _storage: Storage
    _meta: Meta
    _offset: int  # bytes into the storage

    _requires_grad: bool = False
    _edge: Edge | None = None  # the op output that this is; None for a leaf
    _grad: Tensor | None = None
    _hooks: dict[object, Callable[..., Any]] | None = None  # of a leaf; other hooks sit on nodes
    _accumulation_hooks: dict[object, Callable[..., Any]] | None = None

    # A view remembers the tensor that it was cut from, and that tensor's history at the time. An
    # in-place write changes the base's history, and the view then takes its own from the new one.
    _base: Tensor | None = None
    _base_edge: Edge | None = None

    __array_priority__ = 1000  # NumPy's operators defer to ours
    __hash__ = object.__hash__

    def __new__(cls, /, *arguments: Any, **options: Any) -> Self:
        """`Tensor(data)` or `Tensor(*sizes)`, as in PyTorch. The engine itself uses `wrap`."""
        device = options.pop("device", None)
        if options:
            raise TypeError(f"Tensor: unexpected arguments {list(options)}; use miniflow.tensor")
        if len(arguments) == 1 and isinstance(arguments[0], Tensor):
            like = arguments[0]
        else:
            default_dtype = dtypes.DEFAULT_OF_KIND[dtypes.Kind.FLOAT]
            like = wrap(BorrowedStorage(0, 0, None), Meta([0], default_dtype, devices.CPU))
        x: Any = like.new(*arguments, device=device)
        x.__class__ = cls
        return x

    @property
    def shape(self) -> Size:
        return self._meta.shape

    @property
    def dtype(self) -> dtypes.dtype:
        return self._meta.dtype

    @property
    def device(self) -> devices.device:
        return self._meta.device

    @property
    def ndim(self) -> int:
        return self._meta.ndim

    @property
    def is_cuda(self) -> bool:
        return self._meta.device.type == "cuda"

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        """The shape, or the size of one dim."""
        return self.shape if dim is None else self.shape[wrap_axis("size", dim, self.ndim)]

    @overload
    def stride(self, dim: None = None) -> Strides: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> Strides | int:
        """How many elements apart neighbours lie in memory: along each dim, or along one."""
        strides = self._meta.strides
        return strides if dim is None else strides[wrap_axis("stride", dim, self.ndim)]

    def dim(self) -> int:
        return self._meta.ndim

    def numel(self) -> int:
        """The number of elements."""
        return self._meta.numel

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        return self.dtype.itemsize

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    def storage_offset(self) -> int:
        return self._offset // self.dtype.itemsize

    def data_ptr(self) -> int:
        return self._storage.address + self._offset

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    @property
    def requires_grad(self) -> bool:
        return self._gradient_edge() is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Choose whether autograd computes a gradient for this leaf."""
        if not self.is_leaf:
            if not requires_grad:
                raise ArgumentError("requires_grad_: only a leaf can stop; use detach() instead")
        elif requires_grad and not self.dtype._is_differentiable:
            raise ArgumentError(f"requires_grad_: expected a floating dtype, got {self.dtype}")
        elif requires_grad != self._requires_grad:
            self._requires_grad, self._base = bool(requires_grad), None
        return self

    @property
    def grad_fn(self) -> Node | None:
        """The autograd node of the op that made it, or None."""
        self._gradient_edge()
        return None if self._edge is None else self._edge[0]

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made it. Backward fills the `.grad` of leaves."""
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and not (isinstance(grad, Tensor) and self._accepts(grad)):
            got = f"{grad._meta} on {grad.device}" if isinstance(grad, Tensor) else type(grad)
            raise ArgumentError(f"grad must match {self._meta} on {self.device}, got {got}")
        if tracer := thread.modes.tracer:
            tracer.before_autograd_changes(self)
        self._grad = grad

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _accepts(self, other: Tensor) -> bool:
        return (other.shape, other.dtype, other.device) == (self.shape, self.dtype, self.device)

    def detach(self) -> Tensor:
        """The same memory, outside autograd."""
        return wrap(self._storage, self._meta, self._offset)

    def detach_(self) -> Self:
        """Make this very tensor a leaf that needs no gradient."""
        require(self._base is None, "detach_: a view cannot leave its base; use detach() instead")
        self._edge, self._requires_grad = None, False
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"data must be a tensor, got {type_name(other)}")
        if self._requires_grad and not other.dtype._is_differentiable:
            raise ArgumentError(f"data must be floating to require a gradient, got {other.dtype}")
        if thread.modes.tracer and hasattr(self, "_meta") and self._accepts(other):
            self.detach().copy_(other)  # a graph keeps its state at fixed addresses
        else:
            self._storage, self._meta, self._offset = other._storage, other._meta, other._offset
            self._base = None

    def _gradient_edge(self) -> Edge | None:
        """Where this tensor's gradient goes, if it needs one."""
        if self._base is not None and self._base_edge not in (self._base._edge, UNTRACKED):
            self._follow(self._base)
        return self._edge or ((self, 0) if self._requires_grad else None)

    def _follow(self, base: Tensor) -> None:
        """Take this view's history from its base again, after a write changed the base's."""
        with switched(grad_enabled=True):
            if base.dtype is self.dtype:
                fresh = base.as_strided(self.shape, self.stride(), self.storage_offset())
            else:
                fresh = self._retyped_from(base)
        self._edge, self._requires_grad = fresh._edge, fresh._requires_grad
        self._base_edge = base._edge


Number: TypeAlias = bool | int | float
Operand: TypeAlias = Tensor | Number

# The `_base_edge` of a view that was taken under no_grad from a tensor that requires a gradient.
UNTRACKED: Any = object()


def wrap(storage: Storage, meta: Meta, offset: int = 0) -> Tensor:
    """A tensor over existing memory."""
    tensor = object.__new__(Tensor)
    tensor._storage, tensor._meta, tensor._offset = storage, meta, offset
    return tensor


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a miniflow tensor."""
    return isinstance(obj, Tensor)
