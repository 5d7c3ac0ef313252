"""`kill_runs.py N ARGUMENTS` runs `miniflow ARGUMENTS`, killed N times and then to its end.

Moments are counted, not timed, so that a failure repeats: a run dies at a seeded line of the code
that trains and saves, or at a seeded byte of a file. Prints the checkpoint's step after each kill.
"""

import itertools
import json
import os
import random
import resource
import signal
import sys
from pathlib import Path

import miniflow as flow
from miniflow.cli import main, run_folder

WATCHED = ("cli/trainer.py", "cli/run_folder.py", "models/files.py", "serialization/files.py")


def die_at_line(count):
    lines, counting = itertools.count(), False

    def on_line(frame, event, argument):
        if next(lines) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    def on_call(frame, event, argument):
        nonlocal counting
        counting |= frame.f_code is run_folder.rewind.__code__  # where a run begins to write
        return on_line if counting and frame.f_code.co_filename.endswith(WATCHED) else None

    sys.settrace(on_call)


def die_at_byte(count):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (count, count))


def run(arguments, arm=None, moment=None):
    if child := os.fork():  # which spares each run the imports
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if arm:
        arm(moment)
    os._exit(main(arguments))


if __name__ == "__main__":
    sys.modules["matplotlib.figure"] = None  # as in test_cli.py
    kills, *arguments = sys.argv[1:]
    folder, draw, steps = Path(arguments[arguments.index("--out") + 1]), random.Random(0), []
    checkpoint, metrics = folder / "checkpoint.safetensors", folder / "metrics.jsonl"
    for kill in range(int(kills)):
        if kill % 4 == 3:
            assert run(arguments, die_at_byte, draw.randrange(2000, 40000)) == -signal.SIGXFSZ
        else:
            assert run(arguments, die_at_line, draw.randrange(700)) == -signal.SIGKILL
        steps.append(flow.load(checkpoint)["step"] if checkpoint.exists() else 0)
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        logged = [json.loads(line)["step"] for line in lines]
        assert logged == sorted(set(logged))
    assert run(arguments) == 0
    print(json.dumps(steps))
