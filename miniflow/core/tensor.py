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
    """An n-dimensional array on one device, which can record its history for autograd.

    A tensor is a view of a storage (a block of memory), described by a shape, strides, a dtype and
    an offset. Several tensors may share one storage. Make tensors with `miniflow.tensor`, `zeros`,
    `randn` and the like. The methods that run ops are attached by the files in `miniflow.ops`.

    >>> x = flow.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
    >>> tuple(x.shape), x.stride(), x.dtype
    ((2, 3), (3, 1), miniflow.float32)
    >>> x[0] = 0
    >>> x.sum(dim=1)
    tensor([ 0., 15.])
    """

    _storage: Storage
    _meta: Meta
    _offset: int  # bytes into the storage

    _requires_grad: bool = False
    _edge: Edge | None = None  # the node that made this, and which output; None for a leaf
    _grad: Tensor | None = None
    _hooks: dict[object, Callable[..., Any]] | None = None  # a leaf's; other hooks are on nodes
    _accumulation_hooks: dict[object, Callable[..., Any]] | None = None

    # A view remembers its base (the tensor that it was cut from), and the base's edge at that time.
    # An in-place write gives the base a new edge. The view then sees that the two differ, and
    # rebuilds its own history from the base's.
    _base: Tensor | None = None
    _base_edge: Edge | None = None

    __array_priority__ = 1000  # NumPy's operators defer to ours
    __hash__ = object.__hash__

    def __new__(cls, /, *arguments: Any, **options: Any) -> Self:
        """`Tensor(data)` or `Tensor(*sizes)`, as in PyTorch. The engine itself uses `wrap`."""
        device = options.pop("device", None)
        if options:
            advice = "use miniflow.tensor(data, dtype=..., requires_grad=...)"
            raise TypeError(f"Tensor: unexpected arguments {list(options)}; {advice}")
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
        """The size of each dim, as a tuple."""
        return self._meta.shape

    @property
    def dtype(self) -> dtypes.dtype:
        """The type of the elements, such as `miniflow.float32`."""
        return self._meta.dtype

    @property
    def device(self) -> devices.device:
        """The device whose memory holds the elements."""
        return self._meta.device

    @property
    def ndim(self) -> int:
        """The number of dims."""
        return self._meta.ndim

    @property
    def is_cuda(self) -> bool:
        """Whether the tensor is on a GPU."""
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
        """The number of dims."""
        return self._meta.ndim

    def numel(self) -> int:
        """The number of elements."""
        return self._meta.numel

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        """The size of one element in bytes."""
        return self.dtype.itemsize

    @property
    def itemsize(self) -> int:
        """The size of one element in bytes."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The number of elements times their size in bytes. The storage's size may differ."""
        return self.numel() * self.dtype.itemsize

    def storage_offset(self) -> int:
        """How far into its storage the tensor starts, in elements."""
        return self._offset // self.dtype.itemsize

    def data_ptr(self) -> int:
        """The address of the first element."""
        return self._storage.address + self._offset

    def is_floating_point(self) -> bool:
        """Whether the dtype is a real floating-point type."""
        return self.dtype.is_floating_point

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor; use .item() to read its one value")
        return self.shape[0]

    @property
    def requires_grad(self) -> bool:
        """Whether autograd records the ops that use this tensor, to compute its gradient."""
        return self._gradient_edge() is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Choose whether autograd computes a gradient for this leaf."""
        if not self.is_leaf:
            if not requires_grad:
                problem = "only a leaf can stop requiring a gradient, and an op made this tensor"
                raise ArgumentError(f"requires_grad_: {problem}; use detach() instead")
        elif requires_grad and not self.dtype._is_differentiable:
            got = f"got {self.dtype}; convert the tensor with .float() first"
            raise ArgumentError(f"requires_grad_: expected a floating dtype, {got}")
        elif requires_grad != self._requires_grad:
            if tracer := thread.modes.tracer:
                tracer.before_autograd_changes(self)
            self._requires_grad, self._base = bool(requires_grad), None
        return self

    @property
    def grad_fn(self) -> Node | None:
        """The autograd node of the op that made this tensor, or None for a leaf."""
        self._gradient_edge()
        return None if self._edge is None else self._edge[0]

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this tensor. Backward fills the `.grad` of leaves."""
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        """The sum of the gradients that `backward` has computed for this leaf, or None.

        A tensor that is not a leaf gets one only after `retain_grad()`.
        """
        if tracer := thread.modes.tracer:
            tracer.before_reading_grad(self)
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and not (isinstance(grad, Tensor) and self._accepts(grad)):
            got = f"{grad._meta} on {grad.device}" if isinstance(grad, Tensor) else type_name(grad)
            wanted = f"its tensor, {self._meta} on {self.device}, or be None"
            raise ArgumentError(f"grad must match {wanted}, got {got}")
        if tracer := thread.modes.tracer:
            tracer.before_autograd_changes(self)
        self._grad = grad

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _accepts(self, other: Tensor) -> bool:
        return (other.shape, other.dtype, other.device) == (self.shape, self.dtype, self.device)

    def detach(self) -> Tensor:
        """Return a tensor that shares this one's memory, but has no history and needs no gradient.

        >>> x = flow.tensor([3.0], requires_grad=True)
        >>> (x * x.detach()).sum().backward()  # the second factor counts as a constant
        >>> x.grad
        tensor([3.])
        """
        return wrap(self._storage, self._meta, self._offset)

    def detach_(self) -> Self:
        """Drop this tensor's history in place, which makes it a leaf that needs no gradient."""
        require(self._base is None, "detach_: a view cannot be detached in place; use detach()")
        self._edge, self._requires_grad = None, False
        return self

    @property
    def data(self) -> Tensor:
        """The same as `detach()`. Assigning to it makes this tensor use another's memory."""
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"data must be a tensor, got {type_name(other)}")
        if self._requires_grad and not other.dtype._is_differentiable:
            raise ArgumentError(f"data must be floating to require a gradient, got {other.dtype}")
        if tracer := thread.modes.tracer:
            tracer.before_rebinding(self)
        self._storage, self._meta, self._offset = other._storage, other._meta, other._offset
        self._base = None

    def _gradient_edge(self) -> Edge | None:
        """Where this tensor's gradient goes, if it needs one."""
        if self._base is not None and self._base_edge not in (self._base._edge, UNTRACKED):
            self._follow(self._base)
        return self._edge or ((self, 0) if self._requires_grad else None)

    def _follow(self, base: Tensor) -> None:
        """Rebuild this view's history from its base, after an in-place write changed the base's."""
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
    """Make a tensor that views an existing storage. `offset` is in bytes."""
    tensor = object.__new__(Tensor)
    tensor._storage, tensor._meta, tensor._offset = storage, meta, offset
    return tensor


def own_attributes(x: Tensor) -> dict[str, Any]:
    """The attributes that the user set on a tensor, without the tensor's built-in fields."""
    return {name: value for name, value in vars(x).items() if name not in Tensor.__annotations__}


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a miniflow tensor."""
    return isinstance(obj, Tensor)
