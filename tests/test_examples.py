"""Each program in examples/, at a small size."""

import runpy
from pathlib import Path

import miniflow as flow
from miniflow.lazy.pipeline import PATTERNS

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, arguments, device):
    main = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
    return main([*arguments.split(), "--device", device])


def test_gpt_learns(device):
    # Guessing among the alphabet's hundred or so characters costs 4.6.
    assert run("gpt", "--steps 40 --width 32 --layers 1 --context 16", device) < 3.6


def test_reverse_learns(device):
    assert run("reverse", "--steps 120 --length 5", device) > 0.95


def test_classify_learns(device):
    assert run("classify", "--epochs 5", device) > 0.95


def test_squared_relu_mul_passes_its_check_and_trains(device, monkeypatch):
    monkeypatch.setitem(PATTERNS, "user_patterns", [])
    with flow.profiler.profile() as profile:
        assert run("squared_relu_mul", "", device) < 0.1
    calls = {row.key: row.calls for row in profile.key_averages()}
    assert device == "cpu" or min(calls["squared_relu_mul"], calls["squared_relu_mul_grad"]) > 100


def test_vit_learns(device):
    assert run("vit", "--steps 100 --size 8 --width 32 --layers 1", device) > 0.95
