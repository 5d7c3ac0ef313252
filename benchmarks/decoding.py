"""Prints greedy decoding speed at batch 1, beside the strongest peer on the device.

    python -m benchmarks.decoding --device cuda --models smollm2-135m llama-1b

On a GPU the peer is compiled PyTorch in a CUDA graph, in bfloat16. On the CPU it is llama.cpp, at
32, 16 and 8 bits; `pip install gguf llama-cpp-python` compiles it for the processor. The models
have the sizes of the checkpoints that they are named after, and random weights. Our time is that of
a whole call of `generate`, the prompt included. The two alternate, and medians are shown.
"""

import argparse
import importlib.util
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import miniflow as flow

SIZE_NAMES = ("vocab_size", "layers", "width", "hidden", "heads", "kv_heads")
MODELS = {
    "smollm2-135m": (49152, 30, 576, 1536, 9, 3),
    "llama-1b": (128256, 16, 2048, 8192, 32, 8),
}
LENGTHS = {"cpu": (1, 64), "cuda": (16, 256)}  # tokens in the prompt, and tokens to generate
PRECISIONS = {"cpu": ("float32", "bfloat16", "int8"), "cuda": ("bfloat16",)}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def our_model(name: str, device: str, precision: str, folder: Path) -> Any:
    sizes: dict[str, Any] = dict(zip(SIZE_NAMES, MODELS[name]))
    config = flow.models.DecoderConfig.standard("llama", context=2048, **sizes)
    if precision != "int8":
        return flow.models.Decoder(config, device=device, dtype=getattr(flow, precision)).eval()
    flow.models.Decoder(config).save_pretrained(folder)
    return flow.models.from_pretrained(folder, device=device, weights="int8")


def peer(name: str, device: str, precision: str, folder: Path) -> Callable[[], object]:
    prompt, tokens = LENGTHS[device]
    if device == "cuda":
        from benchmarks.models.llama_step import greedy_decoder

        return greedy_decoder(MODELS[name], prompt, tokens)
    from benchmarks.models.llama_cpp_step import decoder

    return decoder(folder, MODELS[name], precision, tokens, flow.get_num_threads())


def contenders(name: str, device: str, precision: str, folder: Path) -> dict[str, Any]:
    """A decoding function for miniflow and one for the peer, both warmed up and compiled."""
    (prompt, tokens), model = LENGTHS[device], our_model(name, device, precision, folder)

    def generate() -> object:
        return model.generate([list(range(prompt))], tokens, temperature=0, end_tokens=())

    both = {"miniflow": generate, "peer": peer(name, device, precision, folder)}
    for work in 2 * list(both.values()):
        work()
    return both


def rates(both: dict[str, Any], device: str, rounds: int) -> dict[str, float]:
    """The median speed of each contender, in tokens a second."""
    times = [{key: seconds(work) for key, work in both.items()} for _ in range(rounds)]
    return {
        key: LENGTHS[device][1] / statistics.median(each[key] for each in times) for key in both
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["smollm2-135m"])
    parser.add_argument("--rounds", type=int, default=5, help="turns of each")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be positive")
    if args.device == "cpu" and not all(map(importlib.util.find_spec, ("gguf", "llama_cpp"))):
        print("Decoding is left out: its peer needs `pip install gguf llama-cpp-python`.")
        return
    rows = []
    print(f"{'tokens/s':24}miniflow      peer  ratio")
    for name in args.models:
        for precision in PRECISIONS[args.device]:
            with tempfile.TemporaryDirectory() as folder:
                both = contenders(name, args.device, precision, Path(folder))
                found = rates(both, args.device, args.rounds)
            rows.append({"model": name, "precision": precision, "tokens_per_s": found})
            ours, theirs = found.values()
            print(
                f"{name:14}{precision:10}{ours:8.1f}{theirs:10.1f}{ours / theirs:7.2f}", flush=True
            )
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
