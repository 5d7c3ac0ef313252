"""OpExpr: an op together with its attrs."""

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
    """Python equates 1, 1.0 and True, and 0.0 with -0.0. A kernel does not."""
    return value.hex() if type(value) is float else (value,) if type(value) is bool else value


@dataclass_transform(frozen_default=True, eq_default=False)
class OpType(type):
    """Makes the annotated fields of an op's class its attrs, and interns its instances."""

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
    PROMOTE = enum.auto()  # all to their common dtype
    HALF = enum.auto()  # under autocast, float32 to 16 bits
    FLOAT32 = enum.auto()  # under autocast on a GPU, 16 bits to float32


class Properties:
    """What dispatch, autograd and the passes ask an op, instead of knowing it by name."""

    name: str  # by default the class's name in snake case
    policy = Policy.KEEP
    is_view = False
    is_made_up = False  # by autograd or by a pass, so no list of ops shows it
    takes_complex = False  # as they are, since it launches nothing
    planned_on: tuple[str, ...] = ("cpu", "cuda")  # on other devices, `decompose` runs instead
    writes: tuple[int, ...] = ()  # operands that change in place; such an op has no gradient
    writes_in_step = False  # it writes each element after reading only that one, so it may read it
    differentiable_outputs: int | None = None  # how many, from the first; None: every float one
    saved_inputs: tuple[int, ...] = ()
    saved_outputs: tuple[int, ...] = ()
    is_collective = False  # other ranks wait for it, so a graph never drops or precomputes it
    runs_user_code = False  # in `gradient`, whose results the user may then also hold
    any_output_strides = False  # `plan` honours outputs placed inside a larger buffer
    any_row_pitch = False  # or at least a first output with gaps between its rows
    wants_aligned_rows = False  # on a GPU, it would copy operands whose rows are not
    in_place_operands: tuple[int, ...] = ()  # the first output may take the memory of one of these
    addend_operand: int | None = None  # an optional operand that is added to the output
    bias_operand: int | None = None  # the same for a row

    def may_overwrite(self, operand: int) -> bool:
        return operand in self.in_place_operands

    def prefers_channels_last(self, output: Meta) -> bool:
        """With `any_output_strides`: whether that layout would be quicker for this output."""
        return False

    def shadow_operand(self, operand: int) -> int | None:
        """Where to pass a 16-bit tensor that is to get the new values of a written operand."""
        return None


class OpExpr(Properties, metaclass=OpType):
    """A subclass is an op, and an instance is that op with its attrs set; call it on operands.

    Attrs are hashable and hold structure only. A number that varies from call to call is an
    operand, or each value would get a plan of its own. An operand is a tensor, a Python number or
    None, and the methods below see operands and outputs in the same order.
    """

    # The one door for every op. A method around it would add 7% to the instructions of `a + b`.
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
        """`infer(self, *operand metas)`: check them, and describe the outputs."""
        raise NotImplementedError(f"{self.name} must define `infer`")

    def plan(self, *args: Any, **kwargs: Any) -> None:
        """`plan(self, plan, *operand buffers, *output buffers)`: add the steps to launch."""
        raise NotImplementedError

    def saves(self, needs: tuple[bool, ...], *metas: Any) -> tuple[Shape, Shape]:
        """The operands and the outputs that `gradient` reads, given which operands need one."""
        return self.saved_inputs, self.saved_outputs

    def gradient(self, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
        """`gradient(self, ctx, *output gradients)`: one gradient, or None, for each operand.

        Trailing Nones may be left out, and a lone gradient needs no tuple. Autograd sums each over
        the axes that its operand was broadcast along, and casts it. An unused output's is None.
        """
        raise NotImplementedError(f"{self.name} has no gradient")

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        """`decompose(self, *operands)`: a fused op's differentiable outputs, in plain functors.

        With create_graph, autograd differentiates this instead of calling `gradient`, so an op that
        has one must save each operand that its gradient depends on.
        """
        raise NotImplementedError(f"{self.name} must define `decompose`")

    @property
    def is_fused(self) -> bool:
        return type(self).decompose is not OpExpr.decompose

    def details(self) -> str:
        """Lines that a printed program shows under the op, such as its formulas."""
        return ""

    def replace(self, **attrs: Any) -> Any:
        """The same op with some attrs changed."""
        return type(self)(**{name: getattr(self, name) for name in type(self).attr_names} | attrs)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("an OpExpr is immutable")

    def __repr__(self) -> str:
        attrs = ", ".join(f"{name}={getattr(self, name)!r}" for name in type(self).attr_names)
        return f"{self.name}({attrs})" if attrs else self.name


# A shape, its strides, and an offset in elements from the operand's first element.
Window = tuple[Shape, Strides, int]


class ViewOp(OpExpr):
    """An op whose outputs look into its one operand's memory. It launches nothing."""

    is_view = takes_complex = True

    def retyped(self, x: Meta) -> Meta:
        """The operand in the outputs' dtype."""
        return x

    def windows(self, x: Meta) -> Window | list[Window]:
        raise NotImplementedError


def instances_of(op: type[OpExpr]) -> list[Any]:
    """Those that are in use."""
    return [expr for expr in list(_interned.values()) if type(expr) is op]
