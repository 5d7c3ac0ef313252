"""Times attention under a mask, forward plus backward.

    python benchmarks/masks.py [--device cuda] [--json out.json]

miniflow gets the ordinary boolean mask. Eager attention reads all of it in each call, and that is
timed too. On a GPU the peer is compiled FlexAttention, whose block mask is built beforehand. On the
CPU it is miniflow's own causal attention.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from op_timing import Case, Work, seconds, torch_settings

import miniflow as flow

SIZES = {"cuda": (8, 12, 4096, 64), "cpu": (2, 4, 2048, 64)}  # batch, heads, length, head size
DOCUMENTS = 12  # in each sequence
TOLERANCE = {"cuda": 2e-2, "cpu": 1e-4}
ROUNDS = 5

Rule = Callable[[Any, Any, Any, Any], Any]  # whether, in a sequence and a head, a query sees a key


def window(fw: Any, case: Case) -> Rule:
    width = case.size[2] // 11
    return lambda sequence, head, query, key: (key <= query) & (query - key < width)


def documents(fw: Any, case: Case) -> Rule:
    """A causal mask within documents. Each sequence is cut into documents at random places."""
    batch, _, length, _ = case.size
    cuts = np.random.default_rng(0).integers(1, length, (batch, DOCUMENTS - 1, 1))
    owner = fw.tensor((np.arange(length) >= cuts).sum(1)).to(case.device)

    def sees(sequence: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (owner[sequence, query] == owner[sequence, key])

    return sees


MASKS = {"window": window, "documents": documents}


def both_directions(fw: Any, case: Case, attend: Callable[..., Any]) -> Work:
    rng, dtype = np.random.default_rng(1), getattr(fw, case.dtype)
    arrays = (rng.standard_normal(case.size, dtype=np.float32) for _ in range(4))
    *qkv, dout = (fw.tensor(each).to(case.device, dtype) for each in arrays)
    qkv = [x.requires_grad_() for x in qkv]

    def work() -> list[Any]:
        out = attend(*qkv)
        return [out.detach(), *fw.autograd.grad(out, qkv, dout)]

    return work


def with_mask(fw: Any, case: Case, rule: Rule) -> Work:
    sequences, places = (fw.arange(case.size[axis], device=case.device) for axis in (0, 2))
    mask = rule(sequences[:, None, None, None], None, places[:, None], places)
    attend = fw.nn.functional.scaled_dot_product_attention
    return both_directions(fw, case, lambda q, k, v: attend(q, k, v, mask))


def with_flex_attention(torch: Any, case: Case, rule: Rule) -> Work:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    batch, _, length, _ = case.size
    blocks = create_block_mask(rule, batch, None, length, length)
    attend = torch.compile(flex_attention, dynamic=False)
    return both_directions(torch, case, lambda q, k, v: attend(q, k, v, block_mask=blocks))


def causal(case: Case) -> Work:
    attend = flow.nn.functional.scaled_dot_product_attention
    return both_directions(flow, case, lambda q, k, v: attend(q, k, v, is_causal=True))


def worst_error(ours: list[Any], theirs: list[Any]) -> float:
    pairs = ([x.float().cpu().numpy() for x in pair] for pair in zip(ours, theirs))
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs)


def race(name: str, device: str) -> dict[str, float]:
    import torch

    class Single(Case):
        copies = 1  # one set of tensors is already larger than the cache

    case = Single("attention", SIZES[device], device, "bfloat16" if device == "cuda" else "float32")
    ours = with_mask(flow, case, MASKS[name](flow, case))
    with torch_settings(case, "eager"):
        rule = MASKS[name](torch, case)
        if device == "cuda":
            peer_fw, peer = torch, (reference := with_flex_attention(torch, case, rule))
        else:
            peer_fw, peer, reference = flow, causal(case), with_mask(torch, case, rule)
        error = worst_error(ours(), reference())
        rounds = [(seconds(case, flow, ours), seconds(case, peer_fw, peer)) for _ in range(ROUNDS)]
    ms, peer_ms = (1e3 * statistics.median(times) for times in zip(*rounds))
    return {"ms": ms, "peer_ms": peer_ms, "ratio": peer_ms / ms, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()

    print(f"{' x '.join(map(str, SIZES[args.device])):<22}{'ms':>9}{'peer ms':>9}{'ratio':>9}")
    rows = {}
    for name in MASKS:
        row = rows[name] = race(name, args.device)
        print(
            f"  {name:<20}{row['ms']:>9.3f}{row['peer_ms']:>9.3f}{row['ratio']:>9.2f}", flush=True
        )
        if not row["error"] <= TOLERANCE[args.device]:
            parser.exit(1, f"FAILED: the results differ from PyTorch's by {row['error']:.2g}\n")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
