"""Convolution on a GPU: brings the tensors into one layout that cuDNN takes."""

from __future__ import annotations

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.base.strides import CHANNELS_LAST, dense_strides
from miniflow.primitives.convolution.settings import Settings
from miniflow.primitives.elementwise import copy
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.cudnn import ConvolutionStep, Problem
from miniflow.runtime.plan import Plan

# Plans are made without asking cuDNN, so the workspace is a fixed allowance, and engines that need
# more are skipped. The allowance has room to transpose and pad each tensor, plus this many bytes
# for partial sums.
_SPARE_BYTES = 4 << 20


def launch(plan: Plan, settings: Settings, result: str, w: Buffer, x: Buffer, y: Buffer) -> None:
    order = CHANNELS_LAST if _takes_channels_last(x.meta, y.meta) else range(4)
    given, used = {"w": w, "x": x, "y": y}, {}
    dtype = plan.gpu.library_dtype(x.dtype)
    for name, buffer in given.items():
        # cuDNN reads the layout from the strides, even those of axes that have one element.
        wanted = Meta(buffer.shape, dtype, plan.device, dense_strides(buffer.shape, order))
        if buffer.meta.same_layout(wanted) and buffer.meta.aligned and buffer.dtype is dtype:
            used[name] = buffer._replace(meta=wanted)
        else:
            used[name] = plan.scratch(wanted.shape, wanted.dtype, wanted.strides)
            if name != result:
                copy(plan, used[name], buffer)
    w, x, y = used.values()
    allowance = 2 * (w.meta.nbytes + x.meta.nbytes + y.meta.nbytes) + _SPARE_BYTES
    stride, padding, dilation, _, tf32, deterministic = settings
    problem = Problem(
        result, w.meta, x.meta, y.meta, stride, padding, dilation, tf32, deterministic, allowance
    )
    plan.add(ConvolutionStep(problem, w, x, y, plan.scratch([allowance], dtypes.uint8)))
    if used[result][:2] != given[result][:2]:
        copy(plan, given[result], used[result])


def _takes_channels_last(*images: Meta) -> bool:
    """Whether either image is channels-last. cuDNN's float64 engines need channels first."""
    return any(
        x.dtype is not dtypes.float64
        and x.shape[1] > 1
        and x.strides[1] == 1
        and not x.is_contiguous
        for x in images
    )
