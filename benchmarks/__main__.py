"""`make bench`: every benchmark in turn, on the GPU if there is one. JSON goes to build/bench/."""

import argparse
import subprocess
import sys
from pathlib import Path

import miniflow as flow

COMMANDS = {
    "training": ["-m", "benchmarks.training"],
    "overheads": ["-m", "benchmarks.overheads"],
    "shapes": ["-m", "benchmarks.shapes"],
    "ops": ["benchmarks/ops.py"],
    "masks": ["benchmarks/masks.py"],
    "decoding": ["-m", "benchmarks.decoding"],
    "finetuning": ["benchmarks/finetuning.py"],
    "ecosystem": ["-m", "benchmarks.ecosystem"],
    "loader": ["-m", "benchmarks.loader"],
    "ranks": ["-m", "benchmarks.ranks"],
}
ON_THE_CPU_ONLY = ("loader", "ranks")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
options = parser.parse_args()

Path("build/bench").mkdir(parents=True, exist_ok=True)
failed = []
for name in options.only:
    print(f"\n== {name}", flush=True)
    device = "cpu" if name in ON_THE_CPU_ONLY else options.device
    report = ["--json", f"build/bench/{name}-{device}.json"] * (name != "overheads")
    choice = ["--device", device] * (name not in ON_THE_CPU_ONLY)
    command = [sys.executable, *COMMANDS[name], *choice, *report]
    failed += [name] * bool(subprocess.run(command).returncode)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
