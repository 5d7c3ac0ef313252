"""An op whose CUDA kernel is a string, and which runs its `decompose` where it has no kernel."""

from __future__ import annotations

import ctypes
import difflib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from miniflow.autograd.walk import through_decompose
from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.core.modes import switched
from miniflow.core.node import Context
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import broadcasts_to
from miniflow.primitives.elementwise import contiguous
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.kernel import Kernel, instance_name
from miniflow.runtime.cuda.steps import CudaStep, Enqueue, three_axes
from miniflow.runtime.params import word_of
from miniflow.runtime.plan import Arguments, Plan

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext

_PRELUDE = '#include "cuda/kernel.cuh"\n#line 1\n'
_METHODS = ("infer", "decompose", "cuda", "gradient")
_MISTAKEN_METHODS = {
    "forward": "the op's result is what `decompose(self, *operands)` returns",
    "backward": "write `gradient(self, ctx, dy)` instead",
    "grad": "write `gradient(self, ctx, dy)` instead",
    "setup_context": "`gradient` finds the operands in `ctx.inputs`",
    "cpu": "the CPU runs `decompose`, and extension.formula makes one CPU kernel of a function",
    "gpu": "return a Launch from `cuda(self, *metas)` instead",
    "kernel": "return a Launch from `cuda(self, *metas)` instead",
}


class Launch(NamedTuple):
    """A CUDA kernel and its grid.

    The kernel takes each operand, then each output, then each of `sizes` as an `i64`. A tensor is a
    pointer to contiguous memory, None is a null pointer, and a Python number is a `Scalar`.
    """

    source: str
    """The CUDA C++ text."""
    function: str
    """The name of the `__global__` function in it."""
    template: Sequence[dtypes.dtype | int] = ()
    """The function's template arguments. Each set of them is compiled apart."""
    sizes: Sequence[int] = ()
    """Integers that follow the pointers, such as a count of elements."""
    blocks: int | tuple[int, ...] = 1
    """The grid, in up to three dimensions."""
    threads: int | tuple[int, ...] = 256
    """The threads of one block."""
    shared_bytes: int = 0
    """The dynamic shared memory of one block."""


class FusedOp(OpExpr):
    """The base class of an op with a CUDA kernel or a gradient that you write yourself.

    A subclass defines `infer` and `decompose`, and may define `cuda` and `gradient`. Its annotated
    fields are the op's attrs, and `Op(*attrs)(*operands)` applies the op. For an op that works
    element by element, `formula` is shorter, and fused on the CPU as well.
    """

    runs_user_code = True

    def __init_subclass__(cls) -> None:
        """The engine trusts its own ops, but checks what the methods of a user's op return."""
        _refuse_ignored_methods(cls)
        for name, checked in (("infer", _checked_infer), ("gradient", _checked_gradient)):
            if name in vars(cls):
                setattr(cls, name, checked(getattr(cls, name)))

    @property
    def planned_on(self) -> tuple[str, ...]:  # type: ignore[override]
        """The devices on which the op has a kernel. On the others, `decompose` runs."""
        return () if type(self).cuda is FusedOp.cuda else ("cuda",)

    def cuda(self, *args: Any, **kwargs: Any) -> Launch:
        """`cuda(self, *operand metas)`: the kernel to launch on a GPU."""
        raise NotImplementedError

    def plan(self, plan: Plan, *buffers: Any) -> None:
        operands, outputs = buffers[: plan.operand_count], buffers[plan.operand_count :]
        launch = self.cuda(*(x and x.meta for x in operands))
        dense = [x if not x or x.meta.is_number else contiguous(plan, x) for x in operands]
        plan.add(_SourceStep(launch, [*dense, *outputs]))

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return tuple(range(len(metas))), self.saved_outputs

    def gradient(self, ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
        """`gradient(self, ctx, *output gradients)`: one gradient, or None, for each operand.

        `ctx.inputs` are the operands, and `ctx.needs` says which of them want one. The default
        differentiates `decompose`.
        """
        pairs = zip(ctx.inputs, ctx.needs)
        leaves = [x.detach().requires_grad_() if needed else x for x, needed in pairs]
        with switched(grad_enabled=True):
            found = through_decompose(ctx._replace(inputs=leaves), list(args))
        return [None if gradient is None else gradient.detach() for gradient in found]


def _refuse_ignored_methods(op: type) -> None:
    """A method with such a name is a mistake, unless another method calls it as a helper."""
    members = [x for base in op.__mro__ for x in vars(base).values()]
    codes = [getattr(inspect.unwrap(x), "__code__", None) for x in members if callable(x)]
    called = set().union(*map(_names_in, codes))
    for name in vars(op).keys() - called - set(dir(FusedOp)):
        misspelt = difflib.get_close_matches(name, _METHODS, n=1, cutoff=0.8)
        meant = _MISTAKEN_METHODS.get(name) or (misspelt and f"rename it to `{misspelt[0]}`")
        if meant and not name.startswith("_") and inspect.isroutine(getattr(op, name)):
            raise TypeError(f"{op.__name__}.{name} would never be called: {meant}")


def _names_in(code: Any) -> set[str]:
    if not inspect.iscode(code):
        return set()
    return set(code.co_names).union(*map(_names_in, code.co_consts))


def _checked_infer(infer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(infer)
    def checked(self: FusedOp, *metas: Any) -> Any:
        found = infer(self, *metas)
        listed = found if isinstance(found, tuple) else (found,)
        fits = found is not None and all(y is None or isinstance(y, Meta) for y in listed)
        require(fits, f"`infer` must give what `x.new()` gives, or a tuple of such, got {found!r}")
        fresh = tuple(y and y.new() for y in listed)  # kernels write contiguous memory
        return fresh if isinstance(found, tuple) else fresh[0]

    return checked


def _checked_gradient(gradient: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(gradient)
    def checked(self: FusedOp, ctx: Context, *grads: Any) -> Any:
        versions = [(dy._storage, dy._storage.version) for dy in grads if dy is not None]
        found = gradient(self, ctx, *grads)
        is_intact = all(storage.version == version for storage, version in versions)
        require(is_intact, f"{self.name}: `gradient` must not write to dy, which other ops share")
        listed = found if isinstance(found, tuple | list) else (found,)
        rule = f"{self.name}: `gradient` must give"
        is_complete = len(listed) <= len(ctx.needs) and not any(ctx.needs[len(listed) :])
        require(is_complete, f"{rule} {len(ctx.needs)} gradients or Nones, got {len(listed)}")
        for i, (dx, x, needed) in enumerate(zip(listed, ctx.metas, ctx.needs)):
            if needed and dx is not None:
                got = dx._meta if isinstance(dx, Tensor) else type(dx).__name__
                fits = isinstance(dx, Tensor) and broadcasts_to(x.shape, dx.shape)
                require(fits, f"{rule} a tensor shaped like operand {i}, {x}, got {got}")
        return found

    return checked


def kernel_of(launch: Launch) -> Kernel:
    return Kernel(_PRELUDE + launch.source, instance_name(launch.function, *launch.template))


class _SourceStep(CudaStep):
    """Unlike the package's kernels, which take one struct, this one takes plain arguments."""

    kernel: Kernel

    def __init__(self, launch: Launch, buffers: list[Buffer | None]) -> None:
        self.kernel = kernel_of(launch)
        self.name, self._launch, self._buffers = self.kernel.name, launch, buffers

    def prepare(self, context: CudaContext) -> Enqueue:
        from miniflow.runtime.cuda.driver import check, cu

        launch = self._launch
        function = context.function(self.kernel, launch.shared_bytes)
        self._check_parameters(function)
        shape = (*three_axes(launch.blocks), *three_axes(launch.threads), launch.shared_bytes)

        def enqueue(stream: int, arguments: Arguments) -> None:
            words = [_words(x, arguments) for x in self._buffers] + [(n,) for n in launch.sizes]
            values = [(ctypes.c_int64 * len(each))(*each) for each in words]
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            check(cu.cuLaunchKernel(function, *shape, stream, ctypes.addressof(pointers), 0))

        return enqueue

    def _check_parameters(self, function: Any) -> None:
        """If the kernel took more arguments than we pass, the driver would read past ours."""
        from miniflow.runtime.cuda.driver import cu

        taken: list[int] = []
        while not (info := cu.cuFuncGetParamInfo(function, len(taken)))[0]:
            taken.append(info[2])
        given = [16 if x and x.meta.is_number else 8 for x in self._buffers]
        given += [8] * len(self._launch.sizes)
        require(taken == given, f"{self.name} must take arguments of {given} bytes, not {taken}")


def _words(x: Buffer | None, arguments: Arguments) -> tuple[int, ...]:
    if x is None:
        return (0,)
    word = word_of(arguments[x.slot]) + x.offset
    return (word, not x.by_value) if x.meta.is_number else (word,)
