"""Lines of user code, run by both frameworks: the same results, or the same kind of error."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from harness import assert_close, dtype_name, to_numpy

import miniflow as flow

DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def names(fw):
    def assign(x, index, value):
        x = x.clone()
        x[index] = value
        return x

    def grad(function, *operands):
        leaves = [x.detach().clone().requires_grad_() for x in operands]
        return fw.autograd.grad(function(*leaves).sum(), leaves)

    values = np.random.default_rng(0).permutation(60).astype(np.float32) / 8 - 3
    x = fw.tensor(values.reshape(3, 4, 5))
    return {
        "fw": fw, "F": fw.nn.functional, "T": fw.tensor, "np": np, "s_": np.s_, "inf": np.inf,
        "nan": np.nan, "assign": assign, "grad": grad, "x": x, "m": x[0], "v": x[0, 0],
        "i": fw.tensor([2, 0]), "n": fw.arange(12).view(3, 4), "one": fw.tensor(1),
        "scalar": fw.tensor(2.5), "none": fw.zeros(0, 3), "C": fw.distributions.Categorical,
        "odd": fw.tensor([0.0, np.nan, -np.inf, -0.0, 1.0, np.inf, -2.0]),
    }  # fmt: skip


def outcome(fw, line, **extra):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return eval(line, names(fw) | extra)


def assert_same(ours, theirs):
    if isinstance(theirs, tuple | list):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    elif isinstance(theirs, torch.Tensor):
        assert (dtype_name(ours), ours.requires_grad) == (dtype_name(theirs), theirs.requires_grad)
        assert_close(ours, to_numpy(theirs), dtype_name(ours), roundings=4)
    else:
        assert ours == (theirs.replace("torch", "miniflow") if isinstance(theirs, str) else theirs)


def lines(text):
    return [line.strip() for row in text.strip().splitlines() for line in row.split(";")]


AGREE = lines("""
    fw.nn.init.dirac_(x.clone()); fw.nn.init.dirac_(fw.ones(6, 2, 3, 2), 2)
    fw.compiler.allow_in_graph(fw.relu)(v)
    fw.cartesian_prod(i, n[0], i); fw.cartesian_prod(v); fw.cartesian_prod(i, i[:0])
    C(logits=x).probs; C(x.abs()).logits; C(logits=m).log_prob(n[:, :1] % 5); C(logits=x).mode
    C(logits=v).log_prob(i); C(T([0.0, 3])).log_prob(one - 1); C(logits=T([-inf, 1, 2])).entropy()
    C(m.abs()).perplexity(); C(logits=x).sample((2, 1)).shape; C(logits=v).sample().shape
    C(T([[0.0, 1], [1, 0]])).sample([3]); grad(lambda x: C(logits=x).log_prob(one), m)
    grad(lambda x: C(x).entropy(), T([0.0, 1, 3])); C(T([-1.0, 3]), validate_args=False).probs
    x[0, :, i]; x[:, 1, i]; x[i, :, i]; x[i, None, i]; x[i, ..., i]; x[one, :, i]; x[:, one, i]
    x[:, [-1], :]; x[[0, 1], [1, 2]]; x[..., None, i]; x[[]]; x[:, []]; x[range(3), [0, 1, 2]]
    x[np.array([1, 1])]; x[np.int64(1)]; x[True]; x[False]; x[:, True, 0]; x[T(True)]; x[i.int()]
    x[x > 0]; x[m[:3, :4] > 0]; x[:, m > 0]; x[[True, False, True]]; x[i, T([True, False] * 2)]
    x[one]; x[one, one]; x[one : one + 1]; scalar[None]; scalar[...]; scalar[scalar > 0]; x[()]
    x[i[:, None], i]; x[[i, i]]; x[[[0, 1], [1, 2]]]; none[[]]
    none[:, i]; x[(x[:, 0, 0] > 0).byte()]
    assign(x, s_[:, :, i], x[:, :, :2]); assign(x, s_[:, one], 7); assign(x, s_[:, one], n[:, :1])
    assign(x, x < x[:, :, [-1]], -inf); assign(x, x > 0, x[x > 0] * 2); assign(x, x > 0, scalar)
    assign(x, s_[:, m > 0], 0); assign(x, s_[0], m[None]); assign(x, i, m[None, None])
    assign(n, n > 3, 2.7); assign(n, i, 2.7); assign(n > 3, i, True); assign(x, s_[i, i], v[:1])
    assign(x, True, 1); assign(x, False, 1); assign(x, [], 1); assign(x, s_[[0, 0], 1], x[:2, 0])
    assign(x, m[:3, :4] > 0, v); grad(lambda x, y: assign(x, x > 0, y), x, scalar)
    grad(lambda x: x[[0, 0, 2], 1] ** 2, x); grad(lambda x, y: assign(x, i, y) ** 2, x, v)
    scalar.gather(0, one - 1); scalar.gather(0, T([0, 0])); v.gather(0, one); v.index_select(0, one)
    scalar.index_select(0, T([0])); m.index_fill(1, T([-1]), 3); m.index_fill(0, i, scalar)
    v.scatter(0, i, value=2); v.scatter(0, i, 2.0, reduce="multiply"); v.scatter(0, i[:0], v)
    v.scatter(0, i, v, reduce="add"); v.index_add(0, one, v[:1]); m.take_along_dim(i)
    m.scatter(1, i[None], m); m.scatter_add(0, i[:, None], m); fw.special.expit(v)
    fw.relu_(v.clone()); m.split_with_sizes([1, 3]); m[:, fw.newaxis]; (v * 99).logcumsumexp(0)
    F.one_hot(i); F.one_hot(one, 3); F.embedding(i, m, -2); F.embedding(one, m)
    grad(lambda w: F.embedding(T([[2, 1, 2, 0]]), w, padding_idx=1), m)
    fw.where(m > 0); m.where(m > 0, 0); fw.where(m > 0, 1, 0.5); scalar.nonzero(); none.nonzero()
    x.nonzero(as_tuple=True); fw.masked_select(v, m > 0); fw.unravel_index(i, (2, 2))
    odd.sort(stable=True); odd.sort(descending=True, stable=True); odd.topk(2); odd.max(0)
    odd.min(0); odd.max(); odd.median(); odd.median(0); odd.cummax(0); odd.quantile(0.5)
    scalar.sort(); scalar.topk(1); scalar.max(0); scalar.median(); scalar.cumsum(0); none.sort(0)
    m.topk(0); m.topk(k=2, dim=0, largest=False).indices; m.max(dim=1).values; fw.max(m, v)
    m.min(other=v); m.sort(0).values.is_contiguous(); m.quantile(T([0.1, 1]), 1, keepdim=True)
    m.quantile(0.5, keepdim=True); grad(fw.max, T([1.0, 3, 3])); grad(fw.median, v)
    T([1, 1, 2, 1]).unique_consecutive(True, True); none.unique(); i[:0].bincount(minlength=2)
    fw.searchsorted(m.sort().values, m, side="right"); fw.searchsorted(v.sort()[0], 0.3)
    fw.isin(n, fw.arange(40) * 3); fw.isin(n, 3, invert=True); fw.isin(3, n)
    x.sum(axis=1, keepdims=True); x.mean(axis=-1); fw.cat([m, m], axis=1); m.argmax(axis=0)
    m.var(False); m.var(0, False); m.std(unbiased=False); m.std(dim=1, keepdim=True); scalar.var()
    none.var(0); (m + 1e4).var(); none.any(); none.all(0); none.prod(); none.logsumexp(0)
    n.prod(); n.logsumexp(1); odd[2:3].logsumexp(0); odd[2:].logsumexp(0); (n > 3).cumsum(1)
    n.cumsum(0, dtype=fw.float32); m.norm(); m.norm(p=1, dim=0); x.norm(dim=(1, 2)); m.dist(v)
    m.norm(2, -1, True); m.half().norm(dtype=fw.float32); none.norm(); fw.linalg.norm(x, dim=-1)
    grad(fw.norm, v * 0); grad(fw.std, v * 0); grad(fw.prod, T([2.0, 0, 3]))
    grad(fw.prod, T([0.0, 0, 3])); grad(lambda x: x.cumprod(0), T([2.0, 0, 3, 0, 1]))
    grad(lambda x: x.clamp(0, 1), T([-1.0, 0, 0.5, 1, 2])); grad(F.hardtanh, T([-1.0, 0, 1]))
    grad(fw.round, v); grad(fw.sign, v); grad(F.logsigmoid, T([-200.0, 0, 200]))
    grad(F.softplus, T([-200.0, 0, 200])); grad(F.mish, T([-200.0, 0, 200]))
    grad(F.elu, T([-200.0, 0, 200])); grad(F.leaky_relu, T([0.0])); grad(fw.logaddexp, v, v)
    odd.clamp(-1, 1); v.clamp(min=nan); v.clamp(2, 1); n.clamp(0.5, 3); n.clip(max=3); v.sign()
    odd.nan_to_num(); odd.ceil(); T([0.5, 1.5, -2.5]).round(); (v * 1.234).round(decimals=1)
    odd.erfinv(); T([1e-20, 0.9999999, -1]).erfinv()
    T([8.0, 2**20]).log2(); fw.fmax(odd, odd.flip(0))
    fw.logaddexp(odd, odd); fw.xlogy(odd, odd); F.softplus(odd); F.relu6(odd); F.elu(odd)
    v.logit(eps=0.1); v.clone().lerp_(v * 2, 0.9); F.leaky_relu(v.clone(), inplace=True)
    fw.equal(m, m); fw.equal(m, v); fw.equal(odd, odd); fw.allclose(m, m + 1e-9); m.allclose(-m)
    fw.allclose(odd, odd, equal_nan=True); 2 in n; 99 in n; +v; reversed(m); list(n); fw.numel(x)
    fw.Tensor([1, 2]); fw.Tensor(2, 3).shape; fw.Tensor(); fw.Tensor(m.shape).shape; fw.Tensor(n)
    fw.LongTensor([[1, 2]]); fw.FloatTensor(np.ones(2)); fw.BoolTensor([1, 0]); n.new([1.5])
    m.type(); n.type(fw.FloatTensor); m.type(fw.int32); m.type(n.type()); n.new(2, 1).shape
    isinstance(n, fw.LongTensor); isinstance(n, fw.FloatTensor)
    m.nbytes; m.itemsize; m.get_device()
    fw.zeros_like(m.T).stride(); fw.ones_like(n, dtype=fw.bool); fw.full_like(n, 2.5)
    fw.zeros_like(m, requires_grad=True); m.new_zeros((1, 2), dtype=fw.long); fw.eye(2, dtype=int)
    fw.full((2,), np.int64(3)); fw.full((2,), True); fw.linspace(0, 10, 4, dtype=fw.int32)
    fw.linspace(scalar, 0, 3); fw.empty_like(m.T, memory_format=fw.contiguous_format).stride()
    str(fw.result_type(n, 1.0)); fw.iinfo(fw.int8).min
    fw.iinfo(fw.uint8).max; fw.iinfo(fw.long).max
    [getattr(fw.finfo(t), k) for t in (fw.half, fw.bfloat16, fw.float, fw.double) for k in KEYS]
    m.view(fw.int32); m.view(fw.int16).view(fw.float32)
    m.view(size=(5, 4)); m.expand(size=(2, 4, 5))
    fw.split(m, split_size_or_sections=3); m.split(split_size=2, dim=1)
    scalar.flip(0); m.flip(0, 1); fw.flip(m, dims=[1]); scalar.repeat(2); none.roll(1, 0)
    m.repeat_interleave(T([2]), 0)
    fw.repeat_interleave(T([1, 0, 2])); m.repeat_interleave(2, dim=1)
    fw.meshgrid([i, one], indexing="xy"); fw.broadcast_tensors(m, v); m.tensor_split(T([1]), 1)
    fw.tril_indices(3, 4, -1); fw.triu_indices(3, 3, 1)
    m.clone().fill_diagonal_(0); m.clone().tril_()
    v.expand(5, 5).diagonal(); m.diag_embed(0, 0, 2); grad(lambda v: v.expand(3, 5).diagonal(), v)
    F.pad(m, (1, -2), value=-inf); F.pad(n, (0, 0, 1, 0)); F.pad(none, (1, 1)); F.pad(m > 0, (1, 0))
    fw.outer(i, v); fw.einsum("i,j->ij", i, v); fw.einsum("ij,kj->ik", [m, m]); n @ n.T
    fw.einsum("ij,ij->i", m, m[:1, :1]); fw.einsum("...j,...j->...", x, m); fw.einsum("ij->j", n)
    fw.baddbmm(x[..., :4] * nan, x, x.mT, beta=0); fw.addmm(scalar, m, m.T); fw.tensordot(x, m)
    fw.randint(3, (2,)).shape; fw.randint(3, 4, size=(2,))
    fw.randint(high=1, size=[2], dtype=fw.half)
    fw.randint(low=-1, high=0, size=()); fw.randint_like(m, 1); fw.randperm(5).sort().values
    fw.randperm(0); fw.bernoulli(T([0.0, 1])); n.clone().bernoulli_(1); n.clone().random_(4, 5)
    T([0.0, 2, 0]).multinomial(1); fw.multinomial(fw.eye(2), num_samples=3, replacement=True)
    fw.normal(v, 0); fw.normal(2, 0, size=(2,)); v.clone().uniform_(**{"from": 2, "to": 2})
    v + np.ones(5, "f"); n == np.arange(4); T([v[:1], v[1:2]]); T([[scalar, 1]]); fw.cat([T([]), n])
    v.add(2, v); v.clone().sub_(scalar, v); v.clone().addcmul_(2, v, v); v.addcdiv(2, v, m)
    fw.add(v, 1, out=fw.empty(5)); fw.mm(m, m.T, out=fw.empty(0)); fw.max(v, -v, out=v)
    fw.topk(v, 2, out=(fw.empty(2), i)).indices; fw.exp_(v); v.sgn(); v.is_signed()
    fw._foreach_mul([v, m], 2); fw._foreach_addcmul([v], [v], [v], [0.5]); fw._foreach_norm([v, m])
    [fw._foreach_lerp_([v], [m[1]], 0.1), v][1]; m[None].squeeze(axis=0); m.unbind(axis=1)
    fw.kron(m, v); grad(fw.kron, v, x); fw.histc(m, 4); x.histc(3, -1, 2); none.histc(2)
    F.pad(x, (-1, 2), "circular"); n.byte().fill_(-1); fw.autograd.Variable(v, requires_grad=True)
    F.interpolate(x, 7); F.interpolate(x[None], (3, 9), mode="bicubic", align_corners=True)
    fw.nn.Upsample(scale_factor=1.7, mode="bilinear")(x[None]); F.interpolate(x, 3, mode="linear")
    grad(lambda x: F.interpolate(x[None], 6, mode="bicubic") ** 2, x.double())
    F.interpolate(x, scale_factor=0.7, mode="nearest-exact"); F.unfold(x[None], (2, 3), 1, 1, 2)
    fw.nn.utils.rnn.pad_sequence([m, m[:1]]); fw.nn.utils.rnn.pad_sequence([i, i[:1]], True, 7)
    fw.nn.utils.rnn.pad_sequence([v, v[:2]], padding_side="left"); str(fw.get_default_device())
    str(fw.get_autocast_dtype("cpu")); fw.jit.is_scripting()
""")


@pytest.mark.parametrize("line", AGREE)
def test_results(line):
    keys = ("eps", "min", "max", "tiny", "bits", "resolution", "dtype")
    assert_same(outcome(flow, line, KEYS=keys), outcome(torch, line, KEYS=keys))


RAISE = lines("""
    x[3]; x[T([3])]; x[[-4]]; x[v]; x[1.5]; x[0, 0, 0, 0]; x[m > 0]; x[[0, 1], [0, 1, 2]]; x[::-1]
    none[T([0])]; x[i.short()]; assign(x, T([3]), 0); assign(x, i, n); assign(x, i, x[:2].double())
    assign(x, x > 0, v); assign(x, m > 0, 0); assign(x, 0, [1])
    m.gather(0, i); v.gather(0, T([-1]))
    v.gather(0, v); v.gather(1, i); m.gather(0, n.repeat(1, 2) * 0); v.scatter(0, T([5]), 1)
    v.scatter(0, i, v[:1]); v.scatter(0, i, v.double()); v.scatter_reduce(0, i, v, "most")
    v.expand(2, 5).scatter_(0, i[None] * 0, 1); v.index_select(0, T([-1])); v.index_select(0, n)
    v.index_add(0, i, v); v.index_copy(0, i, i); v.index_fill(0, i, v); v.take(T([5]))
    v.masked_scatter(v == v, v[:2]); v.masked_select(v)
    F.one_hot(i, 2); F.one_hot(-i); F.one_hot(v)
    F.embedding(T([4]), m); F.embedding(T([-1]), m); F.embedding(v, m); F.embedding(i, v)
    v.topk(6); v.kthvalue(0); none.max(); none.max(0); none.median(0); m.sort(2); v.quantile(2)
    n.quantile(0.5); v.bincount(); (-i).bincount(); n.var(); n.norm(); n.nanmean(); m.std((0, 0))
    m.cumsum(2); v.clamp(); n.clone().clamp_(0.5); (n > 1).floor()
    v << 1; fw.allclose(m, m.double())
    fw.lerp(n, n, 0.5); fw.addcdiv(n, n, n); F.leaky_relu(n); F.glu(m); F.hardtanh(v, 1, 0)
    v.tril(); m.diagonal(0, 1, 1); x.diag(); x.trace(); m.flip(0, 0); m.repeat(2); m.repeat(-1, 1)
    m.unflatten(0, (3, -1)); m.movedim((0, 1), (0,)); m.roll((1, 1), 0); v.unfold(0, 6, 1)
    v.repeat_interleave(-1); v.repeat_interleave(i); v[:2].repeat_interleave(T([-1, 3]))
    v.clone().as_strided((9,), (1,)); fw.meshgrid(v, i); F.pad(v, (1,)); F.pad(v, (1, 1, 1, 1))
    F.pad(m, (5, 0), "reflect"); F.pad(m, (1, 1), "replicate", 1); F.pad(v, (-3, -3))
    fw.mm(x, m.T); fw.bmm(x, x[:1].mT); fw.dot(v, m); fw.outer(m, v); fw.addmm(x, m, m.T)
    fw.einsum("ij,jk", m, m); fw.einsum("i->j", v); fw.einsum("i,i", v); fw.einsum("ij", v)
    fw.einsum("i->ii", v); fw.einsum("ii", m); fw.einsum("i1", m); fw.randint(3, 3, (1,))
    fw.randint(5, 3); fw.randint(300, (1,), dtype=fw.uint8); fw.randperm(-1); fw.rand_like(n)
    fw.bernoulli(scalar); v.multinomial(1); (v * 0).multinomial(1); odd.abs().multinomial(2, True)
    v.abs().multinomial(6); x.abs().multinomial(1); n.multinomial(1); v.clone().exponential_(0)
    fw.normal(0, -1, (1,)); fw.eye(-1); fw.linspace(0, 1, -1); fw.finfo(fw.int32); fw.iinfo(fw.half)
    fw.zeros_like([1]); fw.zeros_like(m, colour=1); iter(scalar); m[0].detach_(); m.T.view(fw.int16)
    m.clone().requires_grad_().scatter_(0, i[None], 1); fw.set_default_dtype(fw.int32)
    n.masked_fill(n > 2, -inf); n.fill_(1e30); assign(n, n > 2, nan); fw.full_like(n.byte(), 300)
    F.pad(n, (1, 1), value=-inf); fw.add(v, v, out=n[0]); fw.exp(v.requires_grad_(), out=m[1])
    fw._foreach_add([v, v], [v]); fw.histc(odd); v.histc(0); F.interpolate(x)
    F.interpolate(x, 2, align_corners=True); fw.nn.utils.rnn.pad_sequence([])
""")


@pytest.mark.parametrize("line", RAISE)
def test_errors(line):
    kinds = (IndexError, TypeError, ValueError, RuntimeError)
    with pytest.raises(kinds) as theirs:
        outcome(torch, line)
    with pytest.raises(next(kind for kind in kinds if isinstance(theirs.value, kind))):
        outcome(flow, line)


def operands(fw):
    """Each dtype as a vector and as a 0-d tensor, and each kind of Python number."""
    vectors = [fw.tensor([1, 2]).to(getattr(fw, name)) for name in DTYPES]
    return [*vectors, *(x[1] for x in vectors), True, 2, 1.5]


@pytest.mark.parametrize(
    "line",
    lines("""
        a + b; a * b; a / b; a // b; a % b; a ** b; a < b; a == b; a.clone().add_(b); a.clamp(min=b)
        fw.where(a > 0, a, b); fw.maximum(a, b); fw.atan2(a, b); fw.logical_and(a, b); a & b
        fw.cat([a, b]); fw.outer(a, b); fw.addcmul(a, b, b); fw.result_type(a, b).itemsize
    """),
)
def test_promotion(line):
    """Wherever PyTorch has a result, ours has its dtype and its values."""
    code, compared = compile(line, line, "eval"), 0
    for (a, their_a), (b, their_b) in itertools.product(
        zip(operands(flow), operands(torch)), repeat=2
    ):
        if not flow.is_tensor(a):
            continue
        try:
            theirs = eval(code, {"fw": torch, "a": their_a, "b": their_b})
        except (RuntimeError, TypeError):
            continue
        print(a, b)
        assert_same(eval(code, {"fw": flow, "a": a, "b": b}), theirs)
        compared += 1
    assert compared


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"profile": "short"},
        {"sci_mode": False},
        {"sci_mode": True, "linewidth": 40},
        {"threshold": 5, "edgeitems": 1, "precision": 1},
    ],
)
def test_printing(options):
    tensors = lines("""
        x; m; v; scalar; one; n; n > 3; -n.int(); odd; odd * 0.3
        none; none.long(); v[:0]; n.float()
        m.double(); v[:2].bfloat16(); m.half(); v * 1e-6; v * 1e9
        v.exp() ** 4; T([1.0, 2000]); v * 0
        fw.arange(2000); fw.arange(2400.0).view(2, 30, 40) / 7; fw.arange(40) / 3; odd[1:3]
        fw.arange(9.0, dtype=fw.double).div(7).requires_grad_(); x.view(3, 2, 2, 5); odd * 1e-5
    """)
    try:
        for fw in (flow, torch):
            fw.set_printoptions(**options)
        for line in tensors:
            assert_same(str(outcome(flow, line)), str(outcome(torch, line)))
    finally:
        for fw in (flow, torch):
            fw.set_printoptions(profile="default")
