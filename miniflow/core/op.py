"""OpExpr, the base class of every op.

An op's *attrs* are its static settings, such as an axis, and its *operands* are the tensors and
numbers that it is applied to. `Cat(axis=1)` is an OpExpr, and `Cat(axis=1)(a, b)` dispatches
it. An op defines `infer` (its outputs' metas), `plan` (its kernels) and `gradient`, and describes
itself to the compiler through the flags of `Properties`.
"""

from __future__ import annotations

import enum
import re
import weakref
from typing import TYPE_CHECKING, Any, dataclass_transform

from miniflow.base import dtypes
from miniflow.base.meta import Meta, result_dtype
from miniflow.base.strides import Shape, Strides
from miniflow.core.dispatch import dispatch

if TYPE_CHECKING:
    from miniflow.core.node import Context

_interned: weakref.WeakValueDictionary[object, OpExpr] = weakref.WeakValueDictionary()


def _attr_key(value: object) -> object:
    """A key that tells 1, 1.0 and True apart, and 0.0 from -0.0, since their kernels differ."""
    return value.hex() if type(value) is float else (value,) if type(value) is bool else value


@dataclass_transform(frozen_default=True, eq_default=False)
class OpType(type):
    """The metaclass of ops: annotated fields become attrs, and equal attrs give one instance."""

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        own = [attr for attr, hint in cls.__annotations__.items() if "ClassVar" not in str(hint)]
        cls.attr_names: tuple[str, ...] = (*getattr(cls, "attr_names", ()), *own)
        if "name" not in namespace and not isinstance(getattr(cls, "name", None), property):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(cls.attr_names):
            rest = [n for n in cls.attr_names[len(args) :] if n in kwargs or hasattr(cls, n)]
            args += tuple(kwargs.pop(n) if n in kwargs else getattr(cls, n) for n in rest)
            if kwargs or len(args) != len(cls.attr_names):
                raise TypeError(f"call {cls.__name__}({', '.join(cls.attr_names)})(*operands)")
        key = (cls, *map(_attr_key, args))
        expr = _interned.get(key)
        if expr is None:
            expr = super().__call__()
            expr.__dict__.update(zip(cls.attr_names, args))
            _interned[key] = expr
        return expr


class Policy(enum.Enum):
    """How dispatch casts an op's tensor operands."""

    KEEP = enum.auto()
    PROMOTE = enum.auto()  # cast all operands to their common dtype
    HALF = enum.auto()  # under autocast, cast float32 to 16 bits
    FLOAT32 = enum.auto()  # under autocast on a GPU, cast 16 bits to float32


class Properties:
    """What an op declares about itself, so that dispatch and the passes need no lists of ops."""

    name: str  # by default the class's name in snake case
    policy = Policy.KEEP
    is_view = False
    is_made_up = False  # only autograd or a pass creates it, so lists of ops leave it out
    takes_complex = False  # it launches no kernel, so complex operands need no special rule
    planned_on: tuple[str, ...] = ("cpu", "cuda")  # on other devices, `decompose` runs instead
    writes: tuple[int, ...] = ()  # the operands that it changes in place; then it has no gradient
    # It reads an element of its target only just before it writes that element, so the target may
    # also be one of its inputs, as in `x.mul_(x)`.
    writes_in_step = False
    # Only this many outputs, counted from the first, have gradients. None means all float outputs.
    differentiable_outputs: int | None = None
    # The positions of the operands and of the outputs that `gradient` reads.
    saved_inputs: tuple[int, ...] = ()
    saved_outputs: tuple[int, ...] = ()
    is_collective = False  # other ranks wait for it, so a graph never drops or precomputes it
    runs_user_code = False  # `gradient` runs the user's code, which may keep its results
    any_output_strides = False  # `plan` can write outputs with any strides, as into a slice
    any_row_pitch = False  # `plan` can write its first output with gaps between the rows
    wants_aligned_rows = False  # on a GPU, it first copies an operand with unaligned rows
    in_place_operands: tuple[int, ...] = ()  # the operands that the first output may overwrite
    addend_operand: int | None = None  # an optional operand that is added to the output
    bias_operand: int | None = None  # an optional operand that is added to each row of the output

    def may_overwrite(self, operand: int) -> bool:
        """Whether the first output may reuse this operand's memory."""
        return operand in self.in_place_operands

    def prefers_channels_last(self, output: Meta) -> bool:
        """Whether this output is faster to write channels-last. Needs `any_output_strides`."""
        return False

    def shadow_operand(self, operand: int) -> int | None:
        """Where to pass a 16-bit copy of a written operand, for the op to update both at once."""
        return None


class OpExpr(Properties, metaclass=OpType):
    """A subclass is an op. An instance is that op with its attrs set, and is called on operands.

    Attrs are hashable and hold structure only. A number that varies from call to call must be an
    operand, because every distinct attr gets a plan of its own. An operand is a tensor, a Python
    number or None. The methods below all see operands and outputs in the same order.
    """

    # Calling an op is dispatch itself. A wrapper would add 7% to the instructions of `a + b`.
    __call__ = dispatch

    def operand_dtypes(self, autocast: dtypes.dtype | None, *metas: Any) -> list[Any]:
        """The dtype that each tensor operand must have, or None to leave it alone."""
        tensors = [meta if meta and not meta.is_number else None for meta in metas]
        if self.policy is Policy.PROMOTE:
            return [result_dtype(filter(None, tensors))] * len(metas)
        sources: tuple[dtypes.dtype, ...] = ()
        if autocast and self.policy is Policy.HALF:
            sources = (dtypes.float32, *dtypes.HALF_FLOATS)
        elif autocast and self.policy is Policy.FLOAT32:
            on_gpu = any(meta and meta.device.type == "cuda" for meta in tensors)
            sources, autocast = dtypes.HALF_FLOATS if on_gpu else (), dtypes.float32
        return [autocast if meta and meta.dtype in sources else None for meta in tensors]

    def infer(self, *args: Any, **kwargs: Any) -> Meta | tuple[Meta | None, ...]:
        """`infer(self, *operand metas)`: check the operands, and return the outputs' metas."""
        raise NotImplementedError(f"{self.name} must define `infer`")

    def plan(self, *args: Any, **kwargs: Any) -> None:
        """`plan(self, plan, *operand buffers, *output buffers)`: add the steps to launch."""
        raise NotImplementedError

    def saves(self, needs: tuple[bool, ...], *metas: Any) -> tuple[Shape, Shape]:
        """The positions of the operands and of the outputs that `gradient` will read.

        `needs[i]` says whether operand i needs a gradient.
        """
        return self.saved_inputs, self.saved_outputs

    def gradient(self, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
        """`gradient(self, ctx, *output gradients)`: one gradient, or None, for each operand.

        Trailing Nones may be left out, and a single gradient needs no tuple. Autograd sums each
        gradient over the axes that its operand was broadcast along, and casts it to the operand's
        dtype. The gradient that arrives for an unused output is None.
        """
        raise NotImplementedError(f"{self.name} has no gradient")

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        """`decompose(self, *operands)`: a fused op's differentiable outputs, from plain functors.

        With create_graph, autograd differentiates the decomposition instead of calling `gradient`.
        So an op that defines `decompose` must save every operand that its gradient depends on.
        """
        raise NotImplementedError(f"{self.name} must define `decompose`")

    @property
    def is_fused(self) -> bool:
        """Whether this is a fused op, which means that it defines `decompose`."""
        return type(self).decompose is not OpExpr.decompose

    def replace(self, **attrs: Any) -> Any:
        """The same op with some attrs changed."""
        return type(self)(**{name: getattr(self, name) for name in type(self).attr_names} | attrs)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("an OpExpr is immutable")

    def __repr__(self) -> str:
        attrs = ", ".join(f"{name}={getattr(self, name)!r}" for name in type(self).attr_names)
        return f"{self.name}({attrs})" if attrs else self.name


# Describes a view: its shape, its strides, and its offset in elements from the operand's start.
Window = tuple[Shape, Strides, int]


class ViewOp(OpExpr):
    """An op whose outputs are views of its only operand's memory. It launches no kernel."""

    is_view = takes_complex = True

    def retyped(self, x: Meta) -> Meta:
        """The operand's meta, with its bytes read as the outputs' dtype."""
        return x

    def windows(self, x: Meta) -> Window | list[Window]:
        """The shape, strides and offset of the output, or a list of them for several outputs."""
        raise NotImplementedError


def instances_of(op: type[OpExpr]) -> list[Any]:
    """The instances of an op class that are still alive."""
    return [expr for expr in list(_interned.values()) if type(expr) is op]
