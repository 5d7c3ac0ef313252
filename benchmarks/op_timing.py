"""Times one op, forward and backward, in miniflow or in PyTorch.

On the CPU the eager calls are timed directly. On a GPU the launch overhead would hide the kernels'
time, so each direction is captured as a CUDA graph. The graph runs the op on enough sets of tensors
to exceed the L2 cache.
"""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from op_cases import OPS, Shape

ROTATED_BYTES = 200e6  # the total size of one operand's copies: four times an H100's L2 cache
SAMPLE_SECONDS = 0.004
SAMPLES = 7

Work = Callable[[], Any]


class Case(NamedTuple):
    op: str
    size: Shape
    device: str
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * (4 if self.dtype == "float32" else 2)

    @property
    def copies(self) -> int:
        return math.ceil(ROTATED_BYTES / self.nbytes) if self.device == "cuda" else 1


def seconds(case: Case, fw: Any, work: Work) -> float:
    """The median time of `work` for one set of tensors."""
    synchronize = fw.cuda.synchronize if case.device == "cuda" else lambda: None
    if case.device == "cuda":
        work = capture_miniflow(work) if fw.__name__ == "miniflow" else capture_torch(work)

    def sample(repeats: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize()
        return (time.perf_counter() - start) / repeats

    sample(1)
    repeats = math.ceil(SAMPLE_SECONDS / sample(2))
    return statistics.median(sample(repeats) for _ in range(SAMPLES)) / case.copies


def capture_torch(work: Work) -> Work:
    import torch

    work()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    results = work()
    graph.capture_end()
    return lambda: (graph.replay(), results, work)


def capture_miniflow(work: Work) -> Work:
    """Capture just the ops' launches. An nn.Graph would add copies of its inputs and outputs."""
    import miniflow as flow
    from miniflow.core.call import make_plan
    from miniflow.core.modes import switched
    from miniflow.runtime.backend import backend_of, resolve
    from miniflow.runtime.plan import BoundPlan

    backend, launches, alive = backend_of(resolve("cuda")), [], []

    def record(call: Any, operands: Any, outputs: Any, node: Any) -> None:
        if call.view_offsets is None:
            plan = make_plan(call.expr, call.operands, call.outputs, call.device, backend.gpu)
            workspace = backend.allocate(plan.workspace_bytes)
            alive.append((operands, outputs, workspace))
            arguments = [x.data_ptr() if flow.is_tensor(x) else x for x in (*operands, *outputs)]
            launches.append(BoundPlan(plan.steps, [*arguments, workspace.address]))

    with switched(observers=(record,)):
        work()
    replay = backend.replayer(launches)
    return lambda: (replay(), alive)


def draw(case: Case, fw: Any, shape: Shape) -> Any:
    return fw.randn(shape, dtype=getattr(fw, case.dtype), device=case.device)


def directions(case: Case, fw: Any, function: Callable[..., Any]) -> tuple[Work, Work]:
    op = OPS[case.op]
    sets = [[draw(case, fw, shape) for shape in op.operands(case.size)] for _ in range(case.copies)]
    wanted = [x.requires_grad_() for operands in sets for x in operands[op.varying]]

    def forward() -> list[Any]:
        return [function(fw, *operands) for operands in sets]

    outputs = forward()
    grads = [draw(case, fw, y.shape) for y in outputs]
    return forward, lambda: fw.autograd.grad(outputs, wanted, grads, retain_graph=True)


def warm_miniflow(case: Case) -> None:
    """Compile the kernels of both directions."""
    import miniflow as flow

    directions(case, flow, OPS[case.op].function)[1]()


def time_miniflow(case: Case, deterministic: bool = False) -> list[float]:
    import miniflow as flow

    flow.use_deterministic_algorithms(deterministic)
    times = [seconds(case, flow, work) for work in directions(case, flow, OPS[case.op].function)]
    if case.device == "cuda":
        flow.cuda.empty_cache()
    return times


@functools.cache
def torch_function(name: str, peer: str) -> Callable[..., Any]:
    function = OPS[name].plain or OPS[name].function
    if peer != "compile":
        return function
    import torch._functorch.config
    import torch._inductor.config

    torch._functorch.config.donated_buffer = False  # or backward could run only once
    torch._inductor.config.compile_threads = 1  # ops.py compiles the cases side by side
    return torch.compile(function, dynamic=False)


@contextlib.contextmanager
def torch_settings(case: Case, peer: str) -> Iterator[None]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with contextlib.ExitStack() as stack:
        if case.device == "cuda":  # the default stream cannot be captured
            stack.callback(torch.cuda.empty_cache)
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        if peer == "flash2":
            stack.enter_context(sdpa_kernel(SDPBackend.FLASH_ATTENTION))
        yield


def warm_torch(case: Case, peer: str) -> None:
    """Compile both directions, and load the libraries that they use."""
    import torch

    with torch_settings(case, peer):
        directions(case, torch, torch_function(case.op, peer))[1]()


def time_torch(case: Case, peer: str) -> list[float]:
    import torch

    with torch_settings(case, peer):
        if peer != "copy":
            both = directions(case, torch, torch_function(case.op, peer))
            return [seconds(case, torch, work) for work in both]
        pairs = [[draw(case, torch, case.size) for _ in range(2)] for _ in range(case.copies)]
        two_passes = seconds(case, torch, lambda: [a.copy_(b) for a, b in pairs])
        return [two_passes * passes / 2 for passes in OPS[case.op].passes or ()]
