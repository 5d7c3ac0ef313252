"""llama.cpp decoding a Llama with random weights on the CPU. It needs gguf and llama-cpp-python."""

import logging
from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp as llama
import numpy as np

KINDS = {"float32": "F32", "bfloat16": "F16", "int8": "Q8_0"}


def _write(path: Path, sizes: tuple[int, ...], precision: str) -> None:
    vocab, layers, width, hidden, heads, kv = sizes
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    kind, keys = gguf.GGMLQuantizationType[KINDS[precision]], kv * width // heads
    settings = {
        "vocab_size": vocab, "context_length": 2048, "block_count": layers,
        "embedding_length": width, "feed_forward_length": hidden, "head_count": heads,
        "head_count_kv": kv, "layer_norm_rms_eps": 1e-5, "tokenizer_model": "none",
    }  # fmt: skip
    for key, value in settings.items():
        getattr(writer, f"add_{key}")(value)
    layer = {
        "attn_norm": [width], "attn_q": [width, width], "attn_k": [keys, width],
        "attn_v": [keys, width], "attn_output": [width, width], "ffn_norm": [width],
        "ffn_gate": [hidden, width], "ffn_up": [hidden, width], "ffn_down": [width, hidden],
    }  # fmt: skip
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    for name, shape in (shapes | {"token_embd": [vocab, width], "output_norm": [width]}).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            values = gguf.quantize(0.02 * rng.standard_normal(shape, dtype=np.float32), kind)
            writer.add_tensor(f"{name}.weight", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decoder(
    folder: Path, sizes: tuple[int, ...], precision: str, tokens: int, threads: int
) -> Callable[[], object]:
    """A function that runs `tokens` decoding steps. It does no sampling, which favours the peer."""
    _write(path := folder / f"{precision}.gguf", sizes, precision)
    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_threads = options.n_threads_batch = threads
    context, token = llama.llama_init_from_model(model, options), (llama.llama_token * 1)(1)

    def decode() -> None:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        for _ in range(tokens):
            if llama.llama_decode(context, llama.llama_batch_get_one(token, 1)):
                raise RuntimeError("llama.cpp could not decode")
            llama.llama_synchronize(context)

    return decode
