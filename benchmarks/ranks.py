"""Times a training step on two CPU ranks, against PyTorch's DDP on gloo.

    python -m benchmarks.ranks [--workloads ...] [--contenders ...] [--seconds 10] [--json FILE]

Each rank has the workload's whole batch and half of the threads, and all traffic stays on this
machine. The contenders take turns. Relative speed is PyTorch's median time over ours, and a row
fails if its losses are not PyTorch's.
"""

import argparse
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.contender import make_step, set_up
from benchmarks.workloads import is_resnet

RANKS = 2
CONTENDERS = ["miniflow-graph", "miniflow-eager", "torch-eager"]
LOSS_TOLERANCE = 2e-3
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LOCAL_ONLY = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp"}
LOCAL_ONLY |= dict.fromkeys(("FI_TCP_IFACE", "GLOO_SOCKET_IFNAME"), LOOPBACK)


def serve(workload: str, contender: str, folder: str) -> None:
    """Run one rank. It times a round for each line in its pipe, where it waits without spinning."""
    package, mode = contender.split("-")
    fw, rank = importlib.import_module(package), int(os.environ["PMI_RANK"])
    model, batch = set_up(fw, workload, "cpu", mode)
    batch[0] = batch[0].roll(rank, -1)  # so that the ranks' gradients differ
    if package == "torch":
        store = f"file://{folder}/store"
        fw.distributed.init_process_group("gloo", store, rank=rank, world_size=RANKS)
        model = fw.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        fw.distributed.init_process_group()
        model = fw.nn.parallel.DistributedDataParallel(model)
    step, _ = make_step(fw, workload, mode, model, batch)

    def report(figures: Any) -> None:
        if rank == 0:
            print(json.dumps(figures), flush=True)

    report([step().item() for _ in range(3)])
    with open(f"{folder}/{rank}") as requests:
        for _ in requests:
            step()  # warm up, since other contenders have run since the last round
            start = time.perf_counter()
            for _ in range(2):
                step()
            report(1e3 * (time.perf_counter() - start) / 2)
    fw.distributed.destroy_process_group()


class Contender:
    def __init__(self, workload: str, name: str, folder: Path) -> None:
        import miniflow as flow  # not at the top, where PyTorch's ranks would import it too

        folder.mkdir()
        pipes = [folder / str(rank) for rank in range(RANKS)]
        for pipe in pipes:
            os.mkfifo(pipe)
        mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
        command = [mpiexec, "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", str(RANKS)]
        command += [
            sys.executable,
            "-m",
            "benchmarks.ranks",
            "--serve",
            workload,
            name,
            str(folder),
        ]
        threads = {"OMP_NUM_THREADS": str(max(1, flow.get_num_threads() // RANKS))}
        self._process: Any = subprocess.Popen(
            command,
            env=os.environ | LOCAL_ONLY | threads,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
        self.name, self.rounds = name, []
        self.losses = self._answer()
        self._pipes = [pipe.open("w") for pipe in pipes]

    def _answer(self) -> Any:
        if not (line := self._process.stdout.readline()).strip():
            sys.exit(f"{self.name} failed")
        return json.loads(line)

    def time_a_round(self) -> None:
        for pipe in self._pipes:
            print(file=pipe, flush=True)
        self.rounds.append(self._answer())

    def stop(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        self._process.communicate()


def race(workload: str, names: list[str], seconds: float) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        contenders = [Contender(workload, name, Path(folder, name)) for name in names]
        deadline = time.perf_counter() + seconds
        while len(contenders[0].rounds) < 3 or time.perf_counter() < deadline:
            for contender in contenders:
                contender.time_a_round()
        for contender in contenders:
            contender.stop()
    rows = {x.name: {"ms": statistics.median(x.rounds), "losses": x.losses} for x in contenders}
    peer = rows["torch-eager"]
    # ResNet-50 magnifies rounding: after one update, PyTorch is 0.04 away from its own float64.
    compared = 1 if is_resnet(workload) else None
    for row in rows.values():
        row["relative_speed"] = peer["ms"] / row["ms"]
        pairs = zip(row["losses"][:compared], peer["losses"])
        row["agree"] = all(abs(ours - theirs) <= LOSS_TOLERANCE for ours, theirs in pairs)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", default=["gpt-nano", "resnet50-b4"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each workload")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve)
        return 0
    names, results = list(dict.fromkeys([*options.contenders, "torch-eager"])), {}
    for workload in options.workloads:
        results[workload] = rows = race(workload, names, options.seconds)
        print(f"{f'{workload} on {RANKS} ranks':<26}{'ms':>9}{'loss 3':>9}{'vs PyTorch':>12}")
        for name, row in rows.items():
            print(
                f"  {name:<24}{row['ms']:>9.1f}{row['losses'][-1]:>9.4f}"
                f"{row['relative_speed']:>12.2f}" + "  FAILED" * (not row["agree"]),
                flush=True,
            )
        if options.json:
            options.json.write_text(json.dumps({"ranks": RANKS, "workloads": results}, indent=1))
    return not all(row["agree"] for rows in results.values() for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
