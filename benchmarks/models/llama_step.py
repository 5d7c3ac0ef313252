"""PyTorch's quickest decoding: plain Llama code with a fixed cache, compiled, in a CUDA graph."""

from collections.abc import Callable

import torch
import torch._inductor.config
from torch import Tensor
from torch.nn import functional as F

CAPACITY = 512


def greedy_decoder(sizes: tuple[int, ...], prompt: int, tokens: int) -> Callable[[], object]:
    """A function that generates `tokens` tokens in bfloat16, without processing the prompt."""
    # This setting enables the compiler's matrix-vector kernels.
    torch._inductor.config.coordinate_descent_tuning = True
    vocab, layers, width, hidden, heads, kv = sizes
    head = width // heads

    def new(*shape: int) -> Tensor:
        return 0.02 * torch.randn(*shape, device="cuda", dtype=torch.bfloat16)

    shapes = [
        ((heads + 2 * kv) * head, width),
        (width, width),
        (2 * hidden, width),
        (width, hidden),
    ]
    caches = [(1, kv, CAPACITY, head)] * 2
    blocks = [[new(*shape) for shape in (*shapes, *caches)] for _ in range(layers)]
    table, gain = new(vocab, width), new(width) + 1
    places = torch.arange(CAPACITY, device="cuda")
    angles = places[:, None] * 1e4 ** (-torch.arange(0, head, 2, device="cuda") / head)
    cos, sin = angles.cos(), angles.sin()
    token, position = (torch.zeros(1, dtype=torch.long, device="cuda") for _ in range(2))

    def rotate(x: Tensor) -> Tensor:
        (a, b), c, s = x.chunk(2, -1), cos[position], sin[position]
        return torch.cat([a * c - b * s, a * s + b * c], -1).to(x.dtype)

    def normed_linear(x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(F.rms_norm(x, (width,), gain), weight)

    @torch.compile(fullgraph=True)
    def step() -> None:
        x, visible = table[token], (places <= position).view(1, 1, 1, -1)
        for qkv, out, up, down, keys, values in blocks:
            q, k, v = normed_linear(x, qkv).view(1, -1, 1, head).split([heads, kv, kv], 1)
            keys[:, :, position], values[:, :, position] = rotate(k), v
            y = F.scaled_dot_product_attention(rotate(q), keys, values, visible, enable_gqa=True)
            x = x + F.linear(y.reshape(1, width), out)
            gate, value = normed_linear(x, up).chunk(2, -1)
            x = x + F.linear(F.silu(gate) * value, down)
        token.copy_(normed_linear(x, table).argmax(-1))
        position.add_(1)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def decode() -> object:
        position.fill_(prompt)
        for _ in range(tokens):
            graph.replay()
        return token.item(), step  # the graph needs the tensors that `step` holds

    return decode
