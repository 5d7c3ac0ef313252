"""Prints greedy decoding speed at batch 1, beside transformers' `generate` on the same weights.

    python benchmarks/decoding.py --device cuda --models smollm2-135m llama-1b --json out.json

The models have the sizes of the checkpoints that they are named after, and random weights. A time
is that of a whole call, the prompt included. "Bandwidth" is the bytes of weights that a token must
read, times tokens a second, over the best rate at which this machine sums or copies a large tensor.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import miniflow as flow

PROMPT = list(range(100, 116))
LLAMA_KEYS = (
    "vocab_size",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
TIED_LLAMA = {"model_type": "llama", "tie_word_embeddings": True}
MODELS: dict[str, dict[str, Any]] = {
    "distilgpt2": {"model_type": "gpt2", "n_layer": 6},
    "smollm2-135m": TIED_LLAMA | dict(zip(LLAMA_KEYS, (49152, 30, 576, 1536, 9, 3))),
    "llama-1b": TIED_LLAMA | dict(zip(LLAMA_KEYS, (128256, 16, 2048, 8192, 32, 8))),
}
LOGIT_TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2}  # on the relative norm


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_bandwidth(device: str) -> float:
    """Bytes a second."""
    x = torch.ones(1 << (29 if device == "cuda" else 27), device=device)
    y = torch.empty_like(x)
    read = min(seconds(lambda: x.sum().item()) for _ in range(5))
    copy = min(seconds(lambda: y.copy_(x)[0].item()) for _ in range(5))
    return x.nbytes / min(read, copy / 2)


def measure(name: str, device: str, dtype: str, tokens: int, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS[name], eos_token_id=None)
    with torch.device(device):
        theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs.to(getattr(torch, dtype)).save_pretrained(folder)
        ours = flow.models.from_pretrained(folder, getattr(flow, dtype), device)
    ids = torch.tensor([PROMPT], device=device)
    with torch.no_grad(), flow.no_grad():
        expected = theirs(ids).logits.float().cpu()
        logits = torch.tensor(ours(flow.tensor([PROMPT], device=device)).float().cpu().numpy())
    if not (error := (logits - expected).norm() / expected.norm()) < LOGIT_TOLERANCE[dtype]:
        raise SystemExit(f"{name}: the logits differ by {error:.2g}")

    def run_ours() -> None:
        assert len(ours.generate([PROMPT], tokens, temperature=0)[0]) == tokens

    def run_theirs() -> None:
        result = theirs.generate(ids, max_new_tokens=tokens, do_sample=False)
        assert len(result[0].tolist()) == len(PROMPT) + tokens

    contenders = {"miniflow": run_ours, "transformers": run_theirs}
    first, *rest = [{k: seconds(run) for k, run in contenders.items()} for _ in range(1 + rounds)]
    looked_up = ours.positions.weight.numel() if ours.positions is not None else 0
    weights = sum(p.numel() for p in ours.parameters()) - looked_up
    return {
        "model": name,
        "weight_bytes": weights * getattr(flow, dtype).itemsize,
        "tokens_per_s": {k: tokens / statistics.median(r[k] for r in rest) for k in contenders},
        "first_call_s": first,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:2])
    parser.add_argument("--dtype", choices=LOGIT_TOLERANCE, help="(cpu: float32, cuda: bfloat16)")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens in each call")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each, after a first call")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if min(args.tokens, args.rounds) < 1:
        parser.error("--tokens and --rounds must be positive")
    dtype = args.dtype or ("bfloat16" if args.device == "cuda" else "float32")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    peak, rows = peak_bandwidth(args.device), []
    print(f"{args.device}, {dtype}, {peak / 1e9:.0f} GB/s, transformers {transformers.__version__}")
    print(f"{'tokens/s':14}miniflow  transformers  ratio  bandwidth  first call (theirs)")
    for name in args.models:
        row = measure(name, args.device, dtype, args.tokens, args.rounds)
        (ours, theirs), firsts = row["tokens_per_s"].values(), row["first_call_s"].values()
        share = row["weight_bytes"] * ours / peak
        rows.append(row | {"device": args.device, "dtype": dtype, "bandwidth_share": share})
        cells = f"{ours:8.1f}{theirs:14.1f}{ours / theirs:7.2f}{share:11.0%}"
        print(f"{name:14}{cells}", " {:.1f} s ({:.1f} s)".format(*firsts), flush=True)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
