"""Prints causal attention's time on a GPU beside FlashAttention-2's and cuDNN's, both from PyTorch.

    python benchmarks/attention.py [--peers flash2 cudnn] [--json out.json]

As in a transformer, q, k and v are slices of one bfloat16 projection. "deterministic" is miniflow
under `use_deterministic_algorithms`; the peers are timed without it.
"""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

from op_cases import Shape, attention_flops
from op_timing import Case, draw, seconds, torch_settings

import miniflow as flow

# [batch, heads, length, head size], and the dropout probability.
WORKLOADS = [
    ((12, 4, 64, 32), 0.0),
    ((64, 6, 256, 64), 0.0),
    ((64, 6, 256, 64), 0.2),
    ((16, 8, 512, 64), 0.0),
    ((16, 12, 1024, 64), 0.0),
    ((4, 16, 4096, 128), 0.0),
]
PEERS = {"flash2": "FLASH_ATTENTION", "cudnn": "CUDNN_ATTENTION"}


class Workload(Case):
    @property
    def copies(self) -> int:
        return min(super().copies, 16)


def time_directions(fw: Any, case: Case, dropout_p: float) -> list[float]:
    batch, heads, length, size = case.size
    projections = [draw(case, fw, (batch, length, 3, heads, size)) for _ in range(case.copies)]
    sets = [[x.transpose(1, 2).requires_grad_() for x in qkv.unbind(2)] for qkv in projections]
    attend = fw.nn.functional.scaled_dot_product_attention

    def forward() -> list[Any]:
        return [attend(*qkv, is_causal=True, dropout_p=dropout_p) for qkv in sets]

    outputs, wanted = forward(), [x for qkv in sets for x in qkv]
    grads = [draw(case, fw, (batch, length, heads, size)).transpose(1, 2) for _ in outputs]

    def backward() -> Any:
        return fw.autograd.grad(outputs, wanted, grads, retain_graph=True)

    return [1e6 * seconds(case, fw, work) for work in (forward, backward)]


def time_contender(name: str, size: Shape, dropout_p: float) -> list[float]:
    case = Workload("attention", size, "cuda", "bfloat16")
    if name not in PEERS:
        flow.use_deterministic_algorithms(name == "deterministic")
        return time_directions(flow, case, dropout_p)
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    flow.cuda.empty_cache()
    with torch_settings(case, "eager"), sdpa_kernel(getattr(SDPBackend, PEERS[name])):
        return time_directions(torch, case, dropout_p)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if not flow.cuda.is_available():
        parser.error("this needs a GPU; benchmarks/ops.py times attention on the CPU")
    if args.peers and not importlib.util.find_spec("torch"):
        parser.error("the peers need PyTorch built for CUDA; or pass an empty --peers")

    names, rows = ["miniflow", "deterministic", *args.peers], []
    print(f"{flow.cuda.get_device_name()}: microseconds, forward / backward")
    print(f"{'size':16}{'dropout':8}" + "".join(f"{name:>18}" for name in [*names, "our TFLOP/s"]))
    for size, dropout_p in WORKLOADS:
        times = {name: time_contender(name, size, dropout_p) for name in names}
        rates = [flops / us / 1e6 for flops, us in zip(attention_flops(size), times["miniflow"])]
        cells = [
            f"{forward:.1f} / {backward:.1f}" for forward, backward in (*times.values(), rates)
        ]
        label = f"{'x'.join(map(str, size)):16}{dropout_p:<8}"
        print(label + "".join(f"{cell:>18}" for cell in cells), flush=True)
        rows.append({"size": size, "dropout_p": dropout_p, "microseconds": times})
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
