"""Times one training step of each workload, in miniflow and in PyTorch.

    python -m benchmarks.training [--device cuda] [--workloads ...] [--contenders ...] [--json FILE]

The contenders take turns, round after round, so that a drifting machine slows them all alike.
Relative speed is a peer's median time over ours. A row fails if the losses do not agree.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import miniflow as flow
from benchmarks.contender import CONTENDERS, takes_part
from benchmarks.models import vit
from benchmarks.workloads import ARCHITECTURES, architecture, is_resnet, matmul_flops

LOSS_TOLERANCE = {"cpu": 2e-3, "cuda": 3e-2}
WORKLOADS = {
    "cpu": [
        *("gpt-nano", "rope-small", "rope-odd"),
        *(f"{name}-small" for name in ARCHITECTURES),
        "resnet50-b4",
    ],
    "cuda": [
        *("gpt-nano", "gpt-baby", "rope-base", "gpt2-124m", "gpt-odd", "rope-odd"),
        *(f"{name}-base" for name in ARCHITECTURES),
        *(f"resnet50-b{batch}" for batch in (1, 2, 4, 8, 16)),
    ],
}
Row = dict[str, Any]


class Contender:
    def __init__(self, workload: str, name: str, device: str) -> None:
        command = [sys.executable, "-m", "benchmarks.contender", workload, name, device]
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.name, self.row, self.rounds = name, {}, []

    def wait_until_ready(self) -> None:
        self.row = self.row or json.loads(self._process.stdout.readline() or '{"failed": true}')

    def time_a_round(self) -> None:
        print(file=self._process.stdin, flush=True)
        self.rounds.append(json.loads(self._process.stdout.readline()))
        self.row["ms"] = statistics.median(self.rounds)

    def stop(self) -> None:
        self._process.communicate()


def gemm_peak(device: str) -> float:
    """The FLOP/s of a large product, in the dtype that the transformers use."""
    size, dtype = (8192, flow.bfloat16) if device == "cuda" else (1536, flow.float32)
    a, times = flow.randn(size, size, dtype=dtype, device=device), []
    for _ in range(8):
        with flow.profiler.profile() as profile:
            a @ a.t()
        times.append(profile.events()[0].seconds)
    return 2 * size**3 / min(times)


def floor_ms(workload: str, device: str, peak: float) -> float:
    """The least time for a step: its matrix products alone, at the measured peak rate.

    On a GPU, float32 convolutions use TF32, which the tensor cores run at half the rate of
    bfloat16.
    """
    share = 0.5 if device == "cuda" and is_resnet(workload) else 1
    return 1e3 * matmul_flops(workload) / (share * peak)


def steady_steps(workload: str, device: str) -> int:
    """The number of the later step whose loss is compared, in addition to the first step's.

    The image models amplify rounding errors: after ten steps of the ViT in bfloat16, PyTorch's
    own modes differ by 0.06.
    """
    if architecture(workload) is vit and device == "cuda":
        return 3
    return 1 if is_resnet(workload) else 10


def race(workload: str, contenders: list[Contender], device: str, seconds: float) -> dict[str, Row]:
    running = [contender for contender in contenders if "failed" not in contender.row]
    deadline = time.perf_counter() + seconds
    while running and (len(running[0].rounds) < 3 or time.perf_counter() < deadline):
        for contender in running:
            contender.time_a_round()
    rows = {contender.name: contender.row for contender in contenders}
    healthy = {contender.name: contender.row for contender in running}
    reference = healthy.get("torch-eager") or (running[-1].row if running else {})
    for contender in running:
        gaps = [abs(a - b) for a, b in zip(contender.row["losses"], reference["losses"])]
        compared = gaps[0], gaps[steady_steps(workload, device) - 1]
        if not all(gap <= LOSS_TOLERANCE[device] for gap in compared):
            contender.row["failed"] = True
    return rows


def show(workload: str, rows: dict[str, Row], floor: float) -> None:
    peers = [name for name, row in rows.items() if name.startswith("torch") and "failed" not in row]
    heading = f"{workload:<22}{'ms':>9}{'of floor':>10}{'peak MB':>9}{'first s':>9}{'loss 10':>9}"
    print(heading + "".join(f"{'vs ' + peer.removeprefix('torch-'):>12}" for peer in peers))
    for name, row in rows.items():
        if "failed" in row:
            print(f"  {name:<20}FAILED, with losses {row.get('losses')}")
            continue
        row["share_of_floor"] = floor / row["ms"]
        if name.startswith("miniflow"):
            row["relative_speed"] = {peer: rows[peer]["ms"] / row["ms"] for peer in peers}
        print(
            f"  {name:<20}{row['ms']:>9.3f}{row['share_of_floor']:>10.0%}{row['peak_mb']:>9}"
            f"{row['first_s']:>9.1f}{row['losses'][-1]:>9.4f}"
            + "".join(f"{ratio:>12.2f}" for ratio in row.get("relative_speed", {}).values()),
            flush=True,
        )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    parser.add_argument(
        "--workloads",
        nargs="+",
        help="names, resnet50-bN, or [ARCHITECTURE=] and seven comma-separated sizes",
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each workload")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument(
        "--start-together",
        action="store_true",
        help="build all the contenders at once: quicker, but their first steps slow each other",
    )
    options = parser.parse_args(arguments)
    device, workloads = options.device, options.workloads or WORKLOADS[options.device]
    skipped = ("miniflow-checkpoint", "torch-replay" if device == "cpu" else None)
    names = options.contenders or [name for name in CONTENDERS if name not in skipped]
    peak = gemm_peak(device)
    print(f"{device}, with a measured GEMM peak of {peak / 1e12:.3g} TFLOP/s")

    entrants = {w: [name for name in names if takes_part(name, w)] for w in workloads}
    everyone = [(w, name) for w in workloads for name in entrants[w]]
    started = {pair: Contender(*pair, device) for pair in everyone if options.start_together}
    for contender in started.values():
        contender.wait_until_ready()
    results = {}
    for workload in workloads:
        contenders = []
        for name in entrants[workload]:
            contenders.append(started.get((workload, name)) or Contender(workload, name, device))
            contenders[-1].wait_until_ready()
        results[workload] = race(workload, contenders, device, options.seconds)
        for contender in contenders:
            contender.stop()
        show(workload, results[workload], floor_ms(workload, device, peak))
        if options.json:
            report = {"device": device, "gemm_peak": peak, "workloads": results}
            options.json.write_text(json.dumps(report, indent=1))
    return any("failed" in row for rows in results.values() for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
