"""`miniflow train` under mpiexec. Run as a script, this file is what each rank does."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launcher import environment, mpiexec, needs_mpi
from test_cli import before_step, metrics, outcome, saved_step, train
from test_conversations import tune
from test_conversations import with_a_model_and_conversations as with_a_model_and_conversations

pytestmark = pytest.mark.usefixtures("in_a_folder_with_a_text")

PLAIN = "--dropout 0 --accumulate 2 --lr 0.02 --precision float32"


def commands(device):
    for mode in ("lazy", "eager"):
        assert train(f"{PLAIN} --mode {mode} --out {mode}", device) == 0
    assert train("--dropout 0.2 --out unbroken", device) == 0
    assert tune("--lora 2 --out chat", device) == 0
    is_follower = os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1"
    with before_step(6, lambda: is_follower and os.kill(os.getpid(), signal.SIGTERM)):
        assert train("--dropout 0.2", device) == 143
    assert saved_step() == 7
    assert train("--resume", device) == 0

    def fail():
        if is_follower:
            raise MemoryError("only one rank ran out")

    with before_step(3, fail):
        sys.exit(train("--out failed", device))


@needs_mpi
def test_two_ranks_train_stop_resume_and_fail_as_one(device):
    result = subprocess.run(
        [*mpiexec(2), sys.executable, __file__, device],
        env=environment(PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path))),
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert result.stderr.count("miniflow: error: only one rank ran out") == 1
    assert result.stdout.count("2 ranks") == 7 and result.stdout.count("A sample") == 5
    assert outcome("run") == outcome("unbroken")

    assert train(f"{PLAIN} --out alone", device) == 0
    assert tune("--lora 2 --mode eager --out chat-alone", device) == 0
    for run, reference in (("lazy", "alone"), ("eager", "alone"), ("chat", "chat-alone")):
        for shared, alone in zip(metrics(run), metrics(reference), strict=True):
            for key in ("step", "train_loss", "val_loss"):
                assert shared[key] == pytest.approx(alone[key], abs=1e-4)


def test_one_process_needs_no_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert train() == 0 and Path("run/model.safetensors").exists()


if __name__ == "__main__":
    sys.modules["matplotlib.figure"] = None  # drawing is slow
    commands(sys.argv[1])
