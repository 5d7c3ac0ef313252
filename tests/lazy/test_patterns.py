"""Each pattern is found, keeps values and gradients, and leaves its near misses alone."""

import math

import pytest
from graphs import op_names, program_of
from harness import assert_close, to_numpy

import miniflow as flow

F = flow.nn.functional
HEADS, TABLE, ROWS, ROW = (2, 3, 5, 8), (5, 8), (2, 5, 8), (8,)
SCALE = math.sqrt(2 / math.pi)


def halves(x, cos, sin, sign=-1):
    first, second = x.chunk(2, -1)
    swapped = flow.cat([-second, first] if sign < 0 else [second, -first], -1)
    return x * cos.detach() + swapped * sin.detach()


def neighbours(x, cos, sin):
    swapped = flow.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.detach() + swapped * sin.detach()


def narrow_tables(x, cos, sin, join, parts):
    (a, b), cos, sin = parts(x), cos.detach()[:, :4], sin.detach()[:, :4]
    return join([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def turned_back(x, cos, sin, sign=-1):
    (a, b), cos, sin = x.chunk(2, -1), cos.detach()[:, :4], sin.detach()[:, :4]
    return flow.cat([a * cos + b * sin, a * (-sin if sign < 0 else sin) + b * cos], -1)


def rms(x):
    return x * (x.pow(2).mean(-1, True) + 1e-3).rsqrt()


def weight_first(x, weight, bias):
    variance = x.var(-1, keepdim=True, unbiased=False)
    return weight * (x - x.mean(-1, keepdim=True)) / flow.sqrt(variance + 1e-5) + bias


def gpt2_attention(q, k, v):
    """With numbers held in 0-d tensors, and a first row that sees nothing."""
    seen = flow.ones(5, 5, device=q.device).tril(-1).bool()
    root, lowest = (flow.full([], x, device=q.device) for x in (8**0.5, flow.finfo(q.dtype).min))
    return flow.where(seen, q @ k.mT / root, lowest).softmax(-1) @ v


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + flow.tanh(SCALE * (x + cubic * flow.pow(x, 3.0))))


def layer_norm(x, weight, bias, dim=-1):
    centered = x - x.mean(dim, keepdim=True)
    return centered / (centered.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias


def layer_norm_by_var(x, weight, bias, unbiased=False):
    variance = x.var(-1, keepdim=True, unbiased=unbiased)
    return weight * ((x - x.mean(-1, keepdim=True)) / flow.sqrt(variance + 1e-5)) + bias


def attention(q, k, v, dim=-1, fill=-math.inf, p=0.0):
    seen = flow.ones(5, 5, device=q.device).tril()
    scores = (q @ k.transpose(-2, -1) * 8**-0.5).masked_fill(seen == 0, fill)
    y = F.dropout(scores.softmax(dim), p) @ v
    return y.transpose(1, 2).contiguous().view(2, 5, 24)


def capped_attention(q, k, v, bias, is_bias_capped=False):
    scores = q @ k.mT / 2
    scores = 1.5 * (scores + bias if is_bias_capped else scores).div(1.5).tanh() + bias
    return scores.masked_fill(flow.eye(5, device=q.device).bool(), -math.inf).softmax(-1) @ v


def likelihood(x, dim=1):
    return F.nll_loss(F.log_softmax(x, dim), flow.tensor([1, 7, -100, 0, 2], device=x.device))


ROTARY, GELU_MUL = "fused_apply_rotary_emb", "fused_fast_gelu_mul"
# name: (the op to look for, whether it must be there, the function, its operands' shapes)
CASES = {
    "rotary halves": (ROTARY, True, halves, HEADS, TABLE, TABLE),
    "rotary transposed": (
        ROTARY, True, lambda x, c, s: halves(x.transpose(1, 2), c, s), (2, 5, 3, 8), TABLE, TABLE,
    ),
    "rotary neighbours": (ROTARY, True, neighbours, HEADS, TABLE, TABLE),
    "rotary narrow halves": (
        ROTARY, True, lambda *xs: narrow_tables(*xs, flow.cat, lambda x: x.chunk(2, -1)),
        HEADS, TABLE, TABLE,
    ),
    "rotary narrow neighbours": (
        ROTARY, True,
        lambda *xs: narrow_tables(*xs, flow.stack, lambda x: (x[..., ::2], x[..., 1::2])),
        HEADS, TABLE, TABLE,
    ),
    "rotary backwards": (ROTARY, True, turned_back, HEADS, TABLE, TABLE),
    "rotary, no turn": (ROTARY, False, lambda *xs: turned_back(*xs, sign=1), HEADS, TABLE, TABLE),
    "rotary, other sign": (ROTARY, False, lambda *xs: halves(*xs, sign=1), HEADS, TABLE, TABLE),
    "rotary, halves stacked": (
        ROTARY, False, lambda *xs: narrow_tables(*xs, flow.stack, lambda x: x.chunk(2, -1)),
        HEADS, TABLE, TABLE,
    ),
    "rotary, learned table": (
        ROTARY, False, lambda x, c, s: x * c + flow.cat([-x[..., 4:], x[..., :4]], -1) * s,
        HEADS, TABLE, TABLE,
    ),
    "gelu gate": (GELU_MUL, True, lambda a, b: b * F.gelu(a, approximate="tanh"), ROWS, ROWS),
    "written gelu gate": (GELU_MUL, True, lambda a, b: tanh_gelu(a) * b, ROWS, ROWS),
    "gelu, other cubic": (GELU_MUL, False, lambda a, b: tanh_gelu(a, 0.0447) * b, ROWS, ROWS),
    "gelu, broadcast": (GELU_MUL, False, lambda a, b: tanh_gelu(a) * b, ROWS, ROW),
    "gelu, exact": (GELU_MUL, False, lambda a, b: F.gelu(a) * b, ROWS, ROWS),
    "gelu, detached": (GELU_MUL, False, lambda a, b: tanh_gelu(a).detach() * b + a, ROWS, ROWS),
    "silu gate": ("fused_silu_mul", True, lambda a, b: a * a.sigmoid() * b, ROWS, ROWS),
    "silu, other tensor": ("fused_silu_mul", False, lambda a, b: a * b.sigmoid() * b, ROWS, ROWS),
    "layer norm": ("fuse_layer_norm_grad", True, layer_norm, ROWS, ROW, ROW),
    "layer norm, weight first": ("fuse_layer_norm_grad", True, weight_first, ROWS, ROW, ROW),
    "rms norm of integers": ("rms_norm", True, lambda x: rms((x * 3).long().float()) + x, ROWS),
    "layer norm by var": ("fuse_layer_norm_grad", True, layer_norm_by_var, ROWS, ROW, ROW),
    "layer norm, unbiased": (
        "layer_norm", False, lambda *xs: layer_norm_by_var(*xs, unbiased=True), ROWS, ROW, ROW,
    ),
    "layer norm, other mean": ("layer_norm", False, lambda *xs: layer_norm(*xs, 1), ROWS, ROW, ROW),
    "rms norm": (
        "rms_norm", True, lambda x, w: w * (x * ((x**2).mean(-1, True) + 1e-6).rsqrt()), ROWS, ROW,
    ),
    "rms norm, columns": (
        "rms_norm", False, lambda x: x * (x.pow(2).mean(1, True) + 1e-6).rsqrt(), ROWS,
    ),
    "attention": ("attention", True, attention, HEADS, HEADS, HEADS),
    "attention with bias": (
        "attention", True, lambda q, k, v, b: ((q @ k.mT + b) / 3).softmax(-1) @ v,
        HEADS, HEADS, HEADS, (3, 5, 5),
    ),
    "attention filled": ("attention", True, lambda *xs: attention(*xs, fill=-1e9), *[HEADS] * 3),
    "attention of GPT-2": ("attention", True, gpt2_attention, *[HEADS] * 3),
    "attention capped": ("attention", True, capped_attention, *[HEADS] * 3, (5, 5)),
    "attention, bias capped": (
        "attention", False, lambda *xs: capped_attention(*xs, True), *[HEADS] * 3, (5, 5),
    ),
    "attention, columns": ("attention", False, lambda *xs: attention(*xs, dim=-2), *[HEADS] * 3),
    "attention, finite": ("attention", False, lambda *xs: attention(*xs, fill=-1.0), *[HEADS] * 3),
    "attention, dropout": ("attention", False, lambda *xs: attention(*xs, p=0.5), *[HEADS] * 3),
    "likelihood": ("log_softmax", False, likelihood, TABLE),
    "likelihood, columns": ("log_softmax", True, lambda x: likelihood(x, 0), TABLE),
}  # fmt: skip


def with_gradients(function, operands):
    y = function(*operands)
    weights = flow.arange(y.numel(), device=y.device).view(y.shape).sin()
    return y, *flow.autograd.grad((y * weights).sum(), operands, materialize_grads=True)


@pytest.mark.parametrize("name", CASES)
def test_pattern(name, device):
    op, is_there, function, *shapes = CASES[name]
    operands = [flow.randn(shape, device=device).requires_grad_() for shape in shapes]
    graph = flow.nn.Graph.trace(lambda *xs: with_gradients(function, xs))
    graph.config.enable_passes("elementwise_fusion", mode=False)  # so that ops keep their names
    flow.manual_seed(1)
    expected = with_gradients(function, operands)
    flow.manual_seed(1)
    for actual, wanted in zip(graph(*operands), expected, strict=True):
        assert_close(actual, to_numpy(wanted))
    assert (op in op_names(graph)) == is_there


def repeat_kv(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, 4, 5, 8)


def hooked(x):
    spread = x[:, :, None].expand(-1, -1, 2, -1, -1)
    spread.register_hook(lambda grad: grad * flow.arange(2, device=x.device)[:, None, None])
    return spread.flatten(1, 2)


# name: (the key heads that attention then reads, a way from two heads to four)
REPEATS = {
    "expanded": (2, repeat_kv),
    "interleaved": (2, lambda x: x.repeat_interleave(2, 1)),
    "rows first": (2, lambda x: x.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2)),
    "detached": (2, lambda x: repeat_kv(x.detach())),
    "tiled": (4, lambda x: x.repeat(1, 2, 1, 1)),
    "the batch": (4, lambda x: x.repeat_interleave(2, 0).view(2, 4, 5, 8)),
    "the rows": (4, lambda x: x.repeat_interleave(2, 2).view(2, 4, 5, 8)),
    "hooked": (4, hooked),
}


@pytest.mark.parametrize("name", REPEATS)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_repeated_key_heads_are_read_once(name, is_mixed, device):
    heads, repeat = REPEATS[name]

    def attend(q, k, v):
        with flow.autocast(device, flow.bfloat16, enabled=is_mixed):
            return F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True)

    operands = [flow.randn(2, n, 5, 8, device=device).requires_grad_() for n in (4, 2, 2)]
    graph = flow.nn.Graph.trace(lambda *xs: with_gradients(attend, xs))
    for actual, wanted in zip(graph(*operands), with_gradients(attend, operands), strict=True):
        # Eager mode rounds the gradient of each repeat, and the graph their sum.
        assert_close(actual, to_numpy(wanted), "bfloat16" if is_mixed else "float32", roundings=3)
    (found,) = [x for x in program_of(graph).instructions if x.expr.name == "attention"]
    assert found.operands[1].meta.shape[2] == heads


def test_keys_shared_by_all_heads_are_cast_alike_in_both_modes(device):
    def scores(q, k):
        with flow.autocast(device, flow.bfloat16):
            return q @ k.expand(HEADS).mT

    q, k = (flow.randint(4, shape, device=device).float() for shape in (HEADS, (2, 1, 5, 8)))
    for function in (scores, flow.compile(scores)):
        assert function(q, k).tolist() == (q @ k.mT).tolist()


def test_a_gate_of_integers_is_left_alone():
    x = flow.arange(4)
    assert_close(flow.compile(lambda x: F.silu(x) * x)(x), to_numpy(F.silu(x) * x))


def test_a_hook_inside_a_pattern_still_runs():
    def build(a, b):
        gate = F.gelu(a, approximate="tanh")
        gate.register_hook(lambda grad: grad * 0)
        return flow.autograd.grad((gate * b).sum(), a)

    (grad,) = flow.nn.Graph.trace(build)(flow.ones(3, requires_grad=True), flow.ones(3))
    assert grad.tolist() == [0, 0, 0]


def test_an_intermediate_of_a_pattern_keeps_its_gradient_and_other_uses():
    def build(a, b):
        gate = F.gelu(a, approximate="tanh")
        return gate, *flow.autograd.grad((gate * b).sum() + gate.sum(), [gate, a])

    a, b = flow.randn(5, requires_grad=True), flow.randn(5)
    for actual, wanted in zip(flow.nn.Graph.trace(build)(a, b), build(a, b)):
        assert_close(actual, to_numpy(wanted))
