"""Prints the speed of LoRA on conversations, beside transformers with peft on the same weights.

    python benchmarks/finetuning.py [--device cuda] [--workloads facts dialogues] [--json FILE]

The model has the sizes of SmolLM2-135M, and random weights. miniflow runs the update of `miniflow
train --chat --lora`. Every contender gets the same conversations in each update, and starts from
the same adapter. Speeds count the tokens of the conversations, without padding. The system message
counts once for each conversation, although miniflow computes it only once in a forward pass. The
ratio is against the quickest peer, and a row fails if the losses do not agree.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

import miniflow as flow
from miniflow.cli.corpus import IGNORED
from miniflow.cli.packing import Example, PackedCorpus
from miniflow.cli.recipe import Recipe
from miniflow.cli.steps import make_optimizer, make_steps

SIZES = {"vocab_size": 49152, "context": 8192, "layers": 30, "width": 576, "hidden": 1536}
SIZES |= {"heads": 9, "kv_heads": 3, "rope_base": 1e5}
# SmolLM2's template starts every conversation with the same system message and "user".
TEMPLATE_START = 24
# The range of lengths of the prompts and of the replies, in tokens, including the template's.
WORKLOADS = {"facts": ((37, 50), (8, 25)), "dialogues": ((40, 200), (30, 300))}
PEERS = {
    "padded": "each batch is padded to its longest conversation, as in transformers' Trainer",
    "packed": "one row without padding, and logits for the replies alone",
    "compiled": "packed into a few shapes, under torch.compile",
}
LOSS_TOLERANCE = {"cpu": 2e-3, "cuda": 5e-2}
RATE = 1e-4
Step = Callable[[], Any]


def make_corpus(workload: str, shares_starts: bool) -> PackedCorpus:
    random, examples = np.random.default_rng(0), []
    for _ in range(96):
        prompt, reply = (random.integers(*limits) for limits in WORKLOADS[workload])
        tokens = random.integers(SIZES["vocab_size"], size=prompt + reply, dtype=np.int32)
        tokens[:TEMPLATE_START] = range(TEMPLATE_START)
        examples.append(Example(tokens, np.arange(prompt - 1, prompt + reply - 1)))
    return PackedCorpus(examples, 1, shares_starts)


def our_step(model: Any, corpus: PackedCorpus, size: int, device: str) -> Step:
    precision = "bfloat16" if device == "cuda" else "float32"
    recipe = Recipe(chat=["random"], steps=1, batch_size=size, lr=RATE, precision=precision)
    flow.use_deterministic_algorithms(True)
    update, _ = make_steps(model, make_optimizer(model, recipe), None, recipe, is_shared=False)
    batches = corpus.batches(size, 0, 0, device)
    return lambda: update(*next(batches))


def padded(corpus: PackedCorpus, size: int) -> Iterator[dict[str, Any]]:
    for ((examples, _),) in corpus.updates(size, 0, 0):
        ids, mask = np.zeros((2, size, max(len(x.tokens) for x in examples)), np.int64)
        labels = np.full_like(ids, IGNORED)
        for i, (tokens, picks) in enumerate(examples):
            ids[i, : len(tokens)], mask[i, : len(tokens)] = tokens, 1
            labels[i, picks + 1] = tokens[picks + 1]
        yield {"input_ids": ids, "attention_mask": mask, "labels": labels}


def packed(corpus: PackedCorpus, size: int, trims: bool) -> Iterator[dict[str, Any]]:
    for (row,), batch in zip(corpus.updates(size, 0, 0), corpus.batches(size, 0, 0, "cpu")):
        ids, positions, _, picks, targets, _ = (x.numpy() for x in batch)
        length, count = row.shape if trims else (None, None)
        yield {
            "input_ids": ids[:, :length],
            "position_ids": positions[:, :length],
            "logits_to_keep": picks[0, :count],
            "labels": targets[:, :count],
            "shift_labels": targets[:, :count],
        }


def their_step(name: str, folder: Path, corpus: PackedCorpus, size: int, device: str) -> Step:
    """On a GPU the frozen weights are bfloat16, which is quicker than casting them at each step."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)
    trained = [p for p in model.to(device).train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, (0.9, 0.99), weight_decay=0.1, fused=True)
    forward = torch.compile(model, dynamic=False) if name == "compiled" else model
    batches = padded(corpus, size) if name == "padded" else packed(corpus, size, name == "packed")

    def step() -> Any:
        batch = {key: torch.tensor(x, device=device) for key, x in next(batches).items()}
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = forward(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def timed(step: Step, count: int) -> tuple[float, float]:
    """The seconds that `count` steps take, and the last one's loss."""
    start = time.perf_counter()
    loss = [step() for _ in range(count)][-1].item()
    return time.perf_counter() - start, loss


def measure(workload: str, args: argparse.Namespace) -> dict[str, Any]:
    flow.manual_seed(0)
    config = flow.models.DecoderConfig.standard("llama", **SIZES | {"layers": args.layers})
    model = flow.models.Decoder(config, device=args.device).add_lora(args.rank)
    corpus, common = make_corpus(workload, False), (args.batch_size, args.device)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)  # the adapter is still zero, so this is also the base model
        steps = {"miniflow": our_step(model, make_corpus(workload, True), *common)}
        steps |= {name: their_step(name, Path(folder), corpus, *common) for name in args.peers}
    count = args.steps or (24 if args.device == "cuda" else 3)
    updates = corpus.updates(args.batch_size, 0, 0)
    rounds = []
    for _ in range(1 + args.rounds):  # the first round includes compiling, and is shown separately
        tokens = sum(row.shape.length for (row,) in itertools.islice(updates, count))
        seconds, losses = zip(*(timed(step, count) for step in steps.values()))
        if not max(losses) - min(losses) < LOSS_TOLERANCE[args.device]:
            raise SystemExit(f"{workload}: the losses differ: {dict(zip(steps, losses))}")
        rounds.append((tokens, dict(zip(steps, seconds))))
    speeds = {k: statistics.median(tokens / took[k] for tokens, took in rounds[1:]) for k in steps}
    return {
        "workload": workload,
        "device": args.device,
        "tokens_per_s": speeds,
        "ratio": speeds["miniflow"] / max(speeds[name] for name in args.peers),
        "first_round_s": rounds[0][1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="peers:\n" + "\n".join(f"  {name:10}{text}" for name, text in PEERS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["padded", "packed"])
    parser.add_argument("--batch-size", type=int, default=4, help="conversations in an update")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--layers", type=int, default=SIZES["layers"])
    parser.add_argument("--steps", type=int, help="in a round (cpu: 3, cuda: 24)")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each, after a first one")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if min(args.batch_size, args.rounds, args.steps or 1) < 1:
        parser.error("--batch-size, --steps and --rounds must be positive")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print(f"{args.device}, transformers {transformers.__version__}, peft {peft.__version__}")
    names = "".join(f"{name:>10}" for name in ["miniflow", *args.peers])
    print(f"{'tokens/s':10}{names}  ratio  first round, s")
    rows = []
    for workload in args.workloads:
        rows.append(row := measure(workload, args))
        speeds = "".join(f"{speed:10.0f}" for speed in row["tokens_per_s"].values())
        firsts = " / ".join(f"{seconds:.1f}" for seconds in row["first_round_s"].values())
        print(f"{workload:10}{speeds}{row['ratio']:7.2f}  {firsts}", flush=True)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
