"""The command as a real process, which is killed or interrupted. Runs on every platform."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import miniflow as flow
from miniflow.cli import main

TRAIN = "train --text a.txt --device cpu --steps 12 --eval-every 5 --save-every 3 --dropout 0.1"
TRAIN += " --layers 1 --heads 2 --width 16 --context 8 --batch-size 4"
# Trains as the command does, but runs a statement before the eighth update.
PROGRAM = """
import os, signal, sys, time
from miniflow.cli import main
from miniflow.cli.recipe import Recipe

def press_ctrl_c():
    pressed, handler = [], signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, lambda *arguments: pressed.append(handler(*arguments)))
    if sys.platform == "win32":
        os.kill(0, signal.CTRL_C_EVENT)  # to every process of this console
    else:
        os.kill(os.getpid(), signal.SIGINT)
    while not pressed:
        time.sleep(0.01)

def wait_to_be_killed():
    print("waiting", flush=True)
    sys.stdin.read()

def learning_rate(recipe, step, usual=Recipe.learning_rate):
    if step == 7:
        exec(sys.argv[1])
    return usual(recipe, step)

Recipe.learning_rate = learning_rate
sys.exit(main(sys.argv[2:]))
"""

pytestmark = pytest.mark.usefixtures("in_a_folder_with_a_text")


def start(statement):
    command = [sys.executable, "-c", PROGRAM, statement, *TRAIN.split(), "--out", "run"]
    own_console = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # or Ctrl-C would reach the tests
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, creationflags=own_console, **pipes)


def assert_resumes_exactly(saved_step):
    def outcome(folder):
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        losses = [(line["step"], line["train_loss"], line["val_loss"]) for line in lines]
        return losses, Path(folder, "model.safetensors").read_bytes()

    assert flow.load("run/checkpoint.safetensors")["step"] == saved_step
    assert main(["train", "--out", "run", "--resume", "--device", "cpu"]) == 0
    assert main([*TRAIN.split(), "--out", "unbroken"]) == 0
    assert outcome("run") == outcome("unbroken")


def test_a_run_holds_its_folder_until_it_is_killed_and_then_resumes(capsys):
    with start("wait_to_be_killed()") as run:
        assert any(b"waiting" in line for line in run.stdout)
        assert main(["train", "--out", "run", "--resume"]) == 1
        assert "another run is writing" in capsys.readouterr().err
        run.kill()
    assert_resumes_exactly(saved_step=6)
    capsys.readouterr()
    assert main(["generate", "run", "--prompt", "猫", "--max-new-tokens", "20"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("猫") and len(text) == 1 + 20 + 1


def test_ctrl_c_saves_the_step():
    with start("press_ctrl_c()") as run:
        output = run.communicate(timeout=300)[0]
    assert run.returncode == 130 and b"`miniflow train --out run --resume`" in output, output
    assert_resumes_exactly(saved_step=8)
