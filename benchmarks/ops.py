"""Prints each fused op's time, forward and backward, beside PyTorch's and a plain copy's.

    python benchmarks/ops.py --device cuda --ops rotary bias_add --peers compile --json out.json

The peers need PyTorch. "copy" is the time to move the bytes that the op must move, at the speed of
a plain copy of a tensor of that size. On a GPU, attention has two more peers: "flash2" is PyTorch's
FlashAttention-2, and "deterministic" is miniflow under `use_deterministic_algorithms`.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from op_cases import OPS, attention_flops
from op_timing import Case, time_miniflow, time_torch, warm_miniflow, warm_torch

PEERS = ("eager", "compile", "copy", "flash2", "deterministic")
DIRECTIONS = ("forward", "backward")


def peers_of(case: Case, chosen: list[str]) -> list[str]:
    possible = ["eager", "compile", "copy"]
    if case.op == "attention":  # compiling changes nothing here
        possible = ["eager", "flash2", "deterministic"] if case.device == "cuda" else ["eager"]
    return [peer for peer in possible if peer in chosen]


def measure(cases: list[Case], peers: list[str], rounds: int) -> Iterator[dict[str, Any]]:
    """Time every case. PyTorch runs in worker processes, which compile at once but time in turn."""
    count = min(len(cases), os.cpu_count() or 1) if "compile" in peers else 1
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(count)]
        worker_of = {case: workers[i * count // len(cases)] for i, case in enumerate(cases)}
        warming = [
            worker_of[case].submit(warm_torch, case, peer)
            for case in cases
            for peer in peers_of(case, peers)
            if peer in ("eager", "compile", "flash2")
        ]
        for case in cases:
            warm_miniflow(case)
        for job in warming:
            job.result()

        def once(case: Case, name: str) -> list[float]:
            if name in ("miniflow", "deterministic"):
                return time_miniflow(case, deterministic=name == "deterministic")
            return worker_of[case].submit(time_torch, case, name).result()

        for case in cases:
            names = ["miniflow", *peers_of(case, peers)]
            runs = [{name: once(case, name) for name in names} for _ in range(rounds)]
            for i, direction in enumerate(DIRECTIONS):
                best = {name: 1e6 * min(run[name][i] for run in runs) for name in names}
                yield {**case._asdict(), "direction": direction, "microseconds": best}


def describe(row: dict[str, Any], peers: list[str]) -> str:
    """One line of the table. In brackets is a peer's time over ours: above 1, we are faster."""
    case, times = Case(*(row[field] for field in Case._fields)), row["microseconds"]
    ours, i, passes = times["miniflow"], DIRECTIONS.index(row["direction"]), OPS[case.op].passes
    if passes:
        rate = f"{passes[i] * case.nbytes / ours / 1e3:.0f} GB/s"
    else:
        rate = f"{attention_flops(case.size)[i] / ours / 1e6:.3g} TFLOP/s"
    cells = [f"{times[p]:.1f} ({times[p] / ours:.2f})" if p in times else "" for p in peers]
    size = "x".join(map(str, case.size))
    return line(case.op, size, row["direction"], f"{ours:.1f}", rate, *cells)


def line(op: str, size: str, direction: str, ours: str, *cells: str) -> str:
    return f"{op:12}{size:16}{direction:9}{ours:>9}" + "".join(f"{cell:>17}" for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ops", nargs="+", choices=OPS, default=list(OPS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on the cpu and bfloat16 on cuda",
    )
    parser.add_argument(
        "--rounds", type=int, help="turns of each contender; the best counts (cpu: 3, cuda: 1)"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if set(args.peers) - {"deterministic"} and not importlib.util.find_spec("torch"):
        parser.error("the peers need PyTorch: install the `peers` extra, or pass an empty --peers")
    if args.rounds is not None and args.rounds < 1:
        parser.error(f"--rounds must be positive, got {args.rounds}")

    on_gpu = args.device == "cuda"
    dtype = args.dtype or ("bfloat16" if on_gpu else "float32")
    sizes = [(op, size) for op in dict.fromkeys(args.ops) for size in OPS[op].sizes[args.device]]
    cases = [Case(op, size, args.device, dtype) for op, size in sizes]
    peers = [peer for peer in PEERS if any(peer in peers_of(case, args.peers) for case in cases)]
    print(f"{args.device}, {dtype}: microseconds (and the peer's time over miniflow's)")
    print(line("op", "size", "", "miniflow", "its rate", *peers), flush=True)
    rows = []
    for row in measure(cases, peers, args.rounds or (1 if on_gpu else 3)):
        print(describe(row, peers), flush=True)
        rows.append(row)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
