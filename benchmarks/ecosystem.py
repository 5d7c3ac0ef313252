"""Fine-tunes a model from transformers, on miniflow through `mock_torch` and on PyTorch.

    python -m benchmarks.ecosystem [--device cuda] [--models ...] [--contenders ...] [--json FILE]

Every contender runs the same program, from a config and with random weights: a padded batch, AdamW,
clipping, and on a GPU bfloat16 autocast. They take turns, and the row fails if the losses disagree.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import miniflow as flow

KEYS = (
    "vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim",
)  # fmt: skip
# The family, its sizes, and the shape of a batch.
MODELS = {
    "qwen3-small": ("qwen3", (8192, 4, 256, 768, 4, 2, 64), (8, 128)),
    "smollm2-135m": ("llama", (49152, 30, 576, 1536, 9, 3, 64), (8, 512)),
    "mixtral-small": ("mixtral", (8192, 4, 256, 512, 4, 2, 64), (8, 128)),
}
DEFAULT_MODEL = {"cpu": "qwen3-small", "cuda": "smollm2-135m"}
CONTENDERS = ("miniflow-compile", "miniflow-eager", "torch-eager", "torch-compile")
LOSS_TOLERANCE = {"cpu": 2e-3, "cuda": 3e-2}
CHECKED_STEPS = 4


def serve(name: str, contender: str, device: str) -> None:
    """Run one contender: print a line of JSON when ready, then time a round per line of input."""
    if contender.startswith("miniflow"):
        flow.mock_torch.enable()
    import torch
    import transformers

    (family, sizes, shape), rng = MODELS[name], np.random.default_rng(0)
    settings = dict(zip(KEYS, sizes), tie_word_embeddings=True, use_cache=False)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    with torch.no_grad():
        for p in (p for p in model.parameters() if p.ndim > 1):
            p.copy_(torch.tensor(0.02 * rng.standard_normal(tuple(p.shape), dtype=np.float32)))
    ids = rng.integers(0, config.vocab_size, shape)
    mask = np.arange(shape[1]) < rng.integers(shape[1] // 2, shape[1] + 1, (shape[0], 1))
    columns = {"input_ids": ids, "attention_mask": mask * 1, "labels": np.where(mask, ids, -100)}
    batch = {key: torch.tensor(column, device=device) for key, column in columns.items()}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model) if contender.endswith("compile") else model

    def step() -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    start, losses = time.perf_counter(), [step().item()]
    first = time.perf_counter() - start
    losses += [step().item() for _ in range(CHECKED_STEPS - 1)]
    print(json.dumps({"first_s": first, "losses": losses}), flush=True)
    count = 10 if device == "cuda" else 2
    for _ in sys.stdin:
        step().item()  # warm up, since other contenders have run since the last round
        start = time.perf_counter()
        for _ in range(count):
            loss = step()
        loss.item()
        print(1e3 * (time.perf_counter() - start) / count, flush=True)


def race(name: str, contenders: list[str], device: str, rounds: int) -> dict[str, Any]:
    rows: dict[str, Any] = {}
    running: dict[str, Any] = {}
    for contender in contenders:
        command = [sys.executable, "-m", __spec__.name, "--serve", name, contender, device]
        process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        rows[contender] = json.loads(process.stdout.readline() or '{"failed": true}')
        if "failed" not in rows[contender]:
            running[contender] = process
    for _ in range(rounds):
        for contender, process in running.items():
            process.stdin.write(b"\n")
            process.stdin.flush()
            rows[contender].setdefault("rounds", []).append(float(process.stdout.readline()))
    for contender, process in running.items():
        process.communicate()
        row = rows[contender]
        reference = rows["torch-eager"] if "torch-eager" in running else row
        row["ms"] = statistics.median(row["rounds"])
        if not np.allclose(row["losses"], reference["losses"], 0, LOSS_TOLERANCE[device]):
            row["failed"] = True
    return rows


def show(name: str, rows: dict[str, Any]) -> None:
    peers = [key for key, row in rows.items() if key.startswith("torch") and "failed" not in row]
    heading = "".join(f"{'vs ' + peer.removeprefix('torch-'):>12}" for peer in peers)
    print(f"{name:<20}{'ms':>9}{'first s':>9}{'loss':>9}{heading}")
    for contender, row in rows.items():
        if "failed" in row:
            print(f"  {contender:<18}FAILED, with losses {row.get('losses')}")
            continue
        ratios = [rows[peer]["ms"] / row["ms"] for peer in peers if contender.startswith("mini")]
        cells = f"{row['ms']:>9.1f}{row['first_s']:>9.1f}{row['losses'][-1]:>9.4f}"
        print(f"  {contender:<18}{cells}" + "".join(f"{x:>12.2f}" for x in ratios), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=DEFAULT_MODEL, default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(*options.serve)
        return 0
    if options.rounds < 1:
        parser.error("--rounds must be positive")
    results = {}
    for name in options.models or [DEFAULT_MODEL[options.device]]:
        results[name] = race(name, options.contenders, options.device, options.rounds)
        show(name, results[name])
    if options.json:
        options.json.write_text(json.dumps({"device": options.device, "models": results}, indent=1))
    return any("failed" in row for rows in results.values() for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
