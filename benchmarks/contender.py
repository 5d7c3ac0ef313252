"""Times the training step of one contender (a framework and a mode) on one workload.

    python -m benchmarks.contender WORKLOAD CONTENDER DEVICE

benchmarks/training.py starts one such process for each contender. The process prints a line of
JSON when it is ready. For each line of input, it then times a round of steps and prints the time.
"""

import contextlib
import importlib
import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.models import gpt
from benchmarks.workloads import architecture, is_resnet, make_batch, make_model

CONTENDERS = {
    "miniflow-graph": "nn.Graph on the plain model code",
    "miniflow-eager": "eager, on the plain model code",
    "miniflow-fused": "eager, calling the fused ops",
    "miniflow-checkpoint": "nn.Graph, with each block checkpointed",
    "torch-eager": "PyTorch, with its fused optimizer",
    "torch-compile": "the same under torch.compile",
    "torch-replay": "compiled, then the whole step in one CUDA graph",
}
GPT_OPTIONS = {"fused": {"fused": True}, "checkpoint": {"checkpointed": True}}
Step = Callable[[], Any]


def takes_part(contender: str, workload: str) -> bool:
    """Whether the contender can run the workload. Only GPT has fused and checkpointed variants."""
    return architecture(workload) is gpt or contender.split("-")[1] not in GPT_OPTIONS


def set_up(fw: Any, workload: str, device: str, mode: str) -> tuple[Any, list[Any]]:
    """The model and a batch, with the same weights and data whatever the framework."""
    rng = np.random.default_rng(0)
    model = make_model(fw, workload, **GPT_OPTIONS.get(mode, {}))
    batch = make_batch(workload, rng)
    with fw.no_grad():
        for name, p in sorted(model.named_parameters(), key=lambda item: item[0]):
            if p.ndim > 1 or name.endswith("bias"):
                p.copy_(fw.tensor(0.02 * rng.standard_normal(tuple(p.shape), dtype=np.float32)))
    return model.to(device), [fw.tensor(each).to(device) for each in batch]


def make_step(
    fw: Any, workload: str, mode: str, model: Any, batch: list[Any]
) -> tuple[Step, list[float]]:
    """The step function, and the losses of any steps taken to build it."""
    is_torch = fw.__name__ == "torch"
    options = {"fused": True} if is_torch else {}
    fw.backends.cudnn.benchmark = True
    if is_resnet(workload):
        optimizer = fw.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, **options)
    else:
        options |= {"capturable": mode == "replay"} if is_torch else {}
        optimizer = fw.optim.AdamW(model.parameters(), lr=3e-4, weight_decay=0.1, **options)
    is_mixed = batch[0].is_cuda and not is_resnet(workload)
    forward = fw.compile(model) if mode in ("compile", "replay") else model

    def loss_and_gradients(*batch: Any) -> Any:
        with fw.autocast("cuda", fw.bfloat16) if is_mixed else contextlib.nullcontext():
            loss = forward(*batch)
        loss.backward()
        return loss

    if mode in ("graph", "checkpoint"):
        graph = fw.nn.Graph.trace(loss_and_gradients)
        graph.add_optimizer(optimizer)
        return lambda: graph(*batch), []

    def step() -> Any:
        optimizer.zero_grad(set_to_none=True)
        loss = loss_and_gradients(*batch)
        optimizer.step()
        return loss.detach()

    return _in_cuda_graph(fw, step) if mode == "replay" else (step, [])


def _in_cuda_graph(torch: Any, step: Step) -> tuple[Step, list[float]]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        losses = [step().item() for _ in range(3)]
    torch.cuda.synchronize()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        loss = step()

    def replay() -> Any:
        captured.replay()
        return loss

    return replay, losses


def serve(workload: str, contender: str, device: str) -> None:
    if not takes_part(contender, workload):
        sys.exit(f"{contender} has no form of {workload}")
    package, mode = contender.split("-")
    fw = importlib.import_module(package)
    model, batch = set_up(fw, workload, device, mode)
    start = time.perf_counter()
    step, losses = make_step(fw, workload, mode, model, batch)
    losses.append(step().item())
    first = time.perf_counter() - start
    losses += [step().item() for _ in range(10 - len(losses))]
    peak = (
        fw.cuda.max_memory_allocated()
        if device == "cuda"
        else 1024 * resource.getrusage(0).ru_maxrss
    )
    report = {"first_s": first, "peak_mb": peak >> 20, "losses": losses}
    print(json.dumps(report), flush=True)
    count = 10 if device == "cuda" else 2
    for _ in sys.stdin:
        step().item()  # warm up, since other contenders have run since the last round
        start = time.perf_counter()
        for _ in range(count):
            loss = step()
        loss.item()
        print(json.dumps(1e3 * (time.perf_counter() - start) / count), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
