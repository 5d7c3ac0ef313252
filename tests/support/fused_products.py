"""Programs in which a graph attaches formulas to products, for tests that run or compile them."""

import miniflow as flow

F = flow.nn.functional


def gated(z, skip):
    gate, value = z.chunk(2, -1)
    return F.silu(gate) * value


# Each takes a product's result, and another tensor of that shape.
EPILOGUES = {
    "gelu": lambda z, skip: F.gelu(z),
    "squared relu": lambda z, skip: z.relu().square(),
    "gate": gated,
    "gate from elsewhere": lambda z, skip: F.gelu(z, approximate="tanh") * skip,
    "residual in float32": lambda z, skip: (skip.float() + 0.5 * z).to(z.dtype),
    "dropout": lambda z, skip: F.dropout(z * skip[0, 0], 0.25),
    "folded residual": lambda z, skip: (z + skip).tanh(),
    "scale for each sequence": lambda z, skip: z * skip[:, :1, :1].detach(),
}


def mlp_step(name, x, up, bias, down, skip):
    """The gradient of the epilogue, and the sum for the bias, attach to backward's product."""
    hidden = EPILOGUES[name](F.linear(x, up, bias), skip)
    y = F.linear(hidden, down[:, : hidden.shape[-1]])
    return y, *flow.autograd.grad(y.float().sin().sum(), [x, up, bias, down])


def mlp_operands(batch, length, depth, width, dtype, device):
    shapes = (
        (batch, length, depth),
        (width, depth),
        (width,),
        (depth, width),
        (batch, length, width),
    )
    scales = 1, depth**-0.5, 0.5, width**-0.5, 1
    made = (
        (flow.randn(shape, device=device) * scale).to(dtype) for shape, scale in zip(shapes, scales)
    )
    return [x.requires_grad_() for x in made]


class DecoderLayer(flow.nn.Module):
    """One token for each sequence, written as a user might, with a cache that heads lead."""

    def __init__(self, batch, width, head, heads, style, dtype, device):
        super().__init__()
        self.head, self.heads, self.style = head, [2 * heads, heads, heads], style
        place, biased = {"dtype": dtype, "device": device}, "biases" in style
        sizes = (width, 4 * heads * head), (2 * heads * head, width), (width, 208), (104, width)
        self.layers = flow.nn.ModuleList(flow.nn.Linear(*size, biased, **place) for size in sizes)
        self.norm = (flow.nn.LayerNorm if biased else flow.nn.RMSNorm)(width, 1e-5, **place)
        flow.nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        for name in ("keys", "values"):
            self.register_buffer(name, flow.randn(batch, heads, 40, head, device=device).to(dtype))
        self.bytes = [(x.weight.detach() * 500).clamp(-127, 127).to(flow.int8) for x in self.layers]
        self.scales = [(flow.rand(len(w), device=device) + 0.5) / 500 for w in self.bytes]

    def linear(self, number, x):
        if "int8" not in self.style:
            return self.layers[number](x)
        weight, scale = self.bytes[number], self.scales[number]
        return flow._C.fused_int8_linear(x, weight, scale, self.layers[number].bias)

    def rotate(self, x, position):
        if "head norms" in self.style:
            x = F.rms_norm(x, (self.head,), eps=1e-5)
        ids = position.expand(len(x), 1, 1) + flow.arange(len(x), device=x.device).view(-1, 1, 1)
        mode = "interval" if "neighbours" in self.style else "plane"
        return flow._C.fused_apply_rotary_emb(x, position_ids=ids.abs(), mode=mode)

    def forward(self, x, position):
        qkv = self.linear(0, self.norm(x)).view(len(x), -1, 1, self.head)
        q, k, v = qkv.split(self.heads, 1)
        self.keys[:, :, position], self.values[:, :, position] = self.rotate(k, position), v
        seen = flow.arange(40, device=x.device).view(1, 1, 1, -1) <= position % 40
        q = self.rotate(q, position)
        y = F.scaled_dot_product_attention(q, self.keys, self.values, seen, enable_gqa=True)
        x = x + self.linear(1, y.flatten(1)) * 0.5
        return x + self.linear(3, gated(self.linear(2, self.norm(x)), None))


# batch, width, head size, key heads, style, dtype
DECODERS = [
    (1, 576, 64, 3, "", "bfloat16"),
    (3, 200, 40, 2, "biases neighbours", "float16"),
    (8, 1040, 128, 2, "head norms", "bfloat16"),
    (2, 4112, 256, 2, "head norms biases", "bfloat16"),
    (1, 72, 16, 1, "", "float32"),
    (4, 328, 32, 2, "biases head norms neighbours", "float32"),
    (5, 592, 64, 2, "int8 biases", "bfloat16"),
    (2, 96, 96, 1, "int8", "float32"),
    (1, 2064, 64, 1, "int8", "float16"),
]
