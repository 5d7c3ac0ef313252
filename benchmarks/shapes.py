"""Times `flow.compile` against eager mode on inputs of varying shapes, including the tracing.

    python -m benchmarks.shapes [--device cuda] [--cases ...] [--json FILE]

The two modes take turns at every call. A ratio is eager mode's time over the compiled model's.
"""

import argparse
import json
import random
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import miniflow as flow
from benchmarks.workloads import make_model
from miniflow import Tensor, nn

SIZES, VOCABULARY = "4,4,128,256,8,65,0", 65


class Experts(nn.Module):
    """Routes each token to one of four MLPs, so each MLP's batch size changes at every call."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(4)
        )

    def forward(self, x: Tensor, *tables: Tensor) -> Tensor:
        h, y = self.norm(x), flow.zeros_like(x)
        weights, chosen = self.router(h).softmax(-1).max(-1)
        for number, expert in enumerate(self.experts):
            mine = chosen == number
            y[mine] = expert(h[mine])
        return x + weights[..., None] * y


def with_experts() -> nn.Module:
    model = make_model(flow, SIZES)
    model.blocks[1], model.blocks[3] = Experts(128), Experts(128)
    return model


def train(model: Any, ids: Tensor) -> Tensor:
    (loss := model(ids, ids)).backward()
    model.zero_grad()
    return loss


@flow.no_grad()
def predict(model: Any, ids: Tensor) -> Tensor:
    return model(ids[:1], ids[:1])


def plain() -> nn.Module:
    return make_model(flow, SIZES)


_rng = random.Random(0)
# The model, what a call does, and the length of each call's sequences.
CASES: dict[str, tuple[Callable[[], nn.Module], Callable[[Any, Tensor], Tensor], list[int]]] = {
    "scattered lengths": (plain, train, [_rng.randint(16, 128) for _ in range(200)]),
    "twelve lengths in turn": (plain, train, list(range(32, 128, 8)) * 16),
    "four lengths in turn": (plain, train, [16, 32, 48, 64] * 100),
    "a growing sequence": (plain, predict, list(range(1, 201))),
    "routed experts": (with_experts, train, [64] * 200),
}


def race(case: str, device: str) -> dict[str, float]:
    make, call, lengths = CASES[case]
    flow.manual_seed(0)
    model = make().to(device)
    batches = [flow.randint(VOCABULARY, (8, length), device=device) for length in lengths]
    for ids in batches:  # warm up the kernel and plan caches for both modes
        call(model, ids)
    call(flow.compile(model), batches[0])
    contenders = model, flow.compile(model)
    times: list[list[float]] = [[], []]
    for turn, ids in enumerate(batches):
        losses = []
        for which in (turn % 2, 1 - turn % 2):
            start = time.perf_counter()
            losses.append(call(contenders[which], ids).item())
            times[which].append(time.perf_counter() - start)
        if abs(losses[0] - losses[1]) > 2e-3 * abs(losses[0]):
            raise SystemExit(f"{case}: the losses differ, {losses}")
    last = len(lengths) // 4
    return {
        "eager_ms": 1e3 * sum(times[0]) / len(lengths),
        "ratio": sum(times[0]) / sum(times[1]),
        "last_quarter": sum(times[0][-last:]) / sum(times[1][-last:]),
    }


class Accumulating(nn.Graph):
    def __init__(self, pieces: int, device: str) -> None:
        super().__init__()
        self.model = make_model(flow, "1,2,32,8,1,19,0").to(device)
        self.add_optimizer(flow.optim.AdamW(self.model.parameters()))
        self.config.set_gradient_accumulation_steps(pieces)

    def build(self, ids: Tensor) -> Tensor:
        (loss := self.model(ids, ids)).backward()
        return loss


def first_step(pieces: int, device: str) -> float:
    graph, ids = Accumulating(pieces, device), flow.randint(19, (pieces, 8), device=device)
    start = time.perf_counter()
    graph(ids).sum().item()
    return time.perf_counter() - start


def accumulation(device: str) -> dict[str, float]:
    """Compare the time to trace gradient accumulation over 32 and over 320 micro-batches.

    Every sample traces 320 in all. A shorter sample would more often escape the machine's noise,
    which would bias the comparison of best times.
    """
    first_step(32, device)
    few = min(sum(first_step(32, device) for _ in range(10)) / 10 for _ in range(2))
    many = min(first_step(320, device) for _ in range(2))
    print(
        f"tracing 32 and 320 pieces: {few:.2f} s and {many:.2f} s, {many / few:.1f} times as long"
    )
    return {"32": few, "320": many}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    everything = [*CASES, "accumulation"]
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    parser.add_argument("--cases", nargs="+", choices=everything, default=everything)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options, results = parser.parse_args(), {}
    warnings.filterwarnings("ignore", ".* at every call")
    print(f"{'':<24}{'calls':>7}{'eager ms':>10}{'ratio':>8}{'in the last quarter':>21}")
    for case in (case for case in CASES if case in options.cases):
        row = results[case] = race(case, options.device)
        figures = f"{row['eager_ms']:>10.2f}{row['ratio']:>8.2f}{row['last_quarter']:>21.2f}"
        print(f"{case:<24}{len(CASES[case][2]):>7}{figures}", flush=True)
    if "accumulation" in options.cases:
        results["accumulation"] = accumulation(options.device)
    if options.json:
        options.json.write_text(json.dumps({"device": options.device, "cases": results}, indent=1))


if __name__ == "__main__":
    main()
