"""Times overheads: a tiny op, a formula, the import, the first step, and compiling 4 and 40 layers.

python -m benchmarks.overheads [--device cuda]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit

import miniflow as flow
from benchmarks.contender import make_step, set_up


def tiny_op() -> None:
    import torch

    operands = {fw: [fw.ones(16, requires_grad=True) for _ in range(2)] for fw in (flow, torch)}
    best = dict.fromkeys(operands, 1.0)
    for _ in range(50):
        for fw, (a, b) in operands.items():
            seconds = timeit.timeit("a + b", globals={"a": a, "b": b}, number=2000) / 2000
            best[fw] = min(best[fw], seconds)
    compare("a + b on 16 elements, with gradients", 1e6 * best[flow], 1e6 * best[torch], "us")


def user_formula(device: str) -> None:
    """A logit cap, forward plus backward, as an `extension.formula` and as plain eager code."""

    def plain(x: flow.Tensor, cap: float) -> flow.Tensor:
        return cap * flow.tanh(x / cap)

    x, dy = flow.randn(2, 2048, 4096, device=device)
    x = x.detach().requires_grad_()
    best = dict.fromkeys((flow.extension.formula(plain), plain), 99.0)
    for _ in range(20):
        for function in best:
            start = time.perf_counter()
            flow.autograd.grad(function(x, 30.0), x, dy)[0][0, 0].item()
            best[function] = min(best[function], time.perf_counter() - start)
    fused, unfused = (1e3 * seconds for seconds in best.values())
    print(f"logit cap: formula {fused:.3g} ms, plain {unfused:.3g} ms, ratio {unfused / fused:.2f}")


def import_time() -> None:
    script = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
    best = {"miniflow": 99.0, "torch": 99.0}
    for _ in range(5):
        for name in best:
            seconds = float(subprocess.check_output([sys.executable, "-c", script.format(name)]))
            best[name] = min(best[name], seconds)
    compare("import", 1e3 * best["miniflow"], 1e3 * best["torch"], "ms")


def compare(what: str, ours: float, theirs: float, unit: str) -> None:
    print(f"{what}: {ours:.3g} {unit}, PyTorch {theirs:.4g} {unit}, ratio {theirs / ours:.2f}")


def first_step(device: str) -> None:
    workload = "gpt-baby" if device == "cuda" else "gpt-nano"
    command = [sys.executable, "-m", "benchmarks.contender", workload, "miniflow-graph", device]
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a warm")[device == "cpu" :]:
            environment = os.environ | {"MINIFLOW_CACHE_DIR": cache}
            report = json.loads(
                subprocess.check_output(command, input="", env=environment, text=True)
            )
            print(f"first step of {workload}, with {state} kernel cache: {report['first_s']:.2f} s")


def compile_growth() -> None:
    """Compare the time to compile 4 layers and 40 layers.

    Every sample compiles 40 layers in all. A shorter sample would more often escape the machine's
    noise, which would bias the comparison of best times.
    """
    best = {4: 99.0, 40: 99.0}
    for _ in range(5):
        for layers in best:
            sizes = f"{layers},2,32,8,1,19,24"
            models = [set_up(flow, sizes, "cpu", "graph") for _ in range(40 // layers)]
            start = time.perf_counter()
            for model, batch in models:
                make_step(flow, sizes, "graph", model, batch)[0]()
            best[layers] = min(best[layers], (time.perf_counter() - start) / len(models))
    times = f"{best[4]:.3f} s and {best[40]:.3f} s"
    print(f"tracing and compiling 4 and 40 layers: {times}, {best[40] / best[4]:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    first_step(device)
    user_formula(device)
    if device == "cpu":
        compile_growth()
        import_time()
        tiny_op()


if __name__ == "__main__":
    main()
