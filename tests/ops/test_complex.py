"""Complex tensors beside NumPy's, with gradients by finite differences."""

import copy
import io
import pickle

import numpy as np
import pytest
from graphs import op_names
from harness import assert_close

import miniflow as flow


def write_in_place(fw, z, w, x):
    y = z + 0
    y *= w
    y[0] = x[1] * 1j
    y[[1], 2:] += w[:2]
    early = y.imag
    y.real[1] *= x[0]
    return y + early


# On two complex arrays and a real one, for `flow` and for `np`.
EXPRESSIONS = {
    "sums": lambda fw, z, w, x: -z + w - x + (1 - 2j) - (3 - z),
    "products": lambda fw, z, w, x: z * w * x * (2 + 1j) + x * 1j + z**2,
    "quotients": lambda fw, z, w, x: z / w + x / z + w / x + z / (1 + 2j) + 2j / x + 1 / w,
    "conjugate": lambda fw, z, w, x: z.conj() * fw.conj(w) + x.conj(),
    "polar": lambda fw, z, w, x: abs(z) * fw.exp(1j * fw.angle(w)) + fw.exp(z),
    "parts": lambda fw, z, w, x: z.real * w.imag + fw.real(x),
    "views": lambda fw, z, w, x: z.T[1:, None].reshape(-1)[::2] * z[0, 1],
    "picks": lambda fw, z, w, x: fw.where(x > 0, z[[2, 0, 2]], 1j) + fw.flip(z, (1,)),
    "joins": lambda fw, z, w, x: fw.concatenate([z, x, fw.stack([w, w])]),
    "totals": lambda fw, z, w, x: z.sum(0) + z.mean() + z.cumsum(1) + fw.ones_like(z),
    "matrices": lambda fw, z, w, x: z @ z.T.conj() + z @ w,
    "writes": write_in_place,
}


def operands(device):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(3, 4, 2), (4, 2), (3, 4)]]
    return arrays, [flow.tensor(x, device=device, requires_grad=True) for x in arrays]


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_and_gradients(name, device):
    def ours(z, w, x):
        y = EXPRESSIONS[name](flow, flow.view_as_complex(z), flow.view_as_complex(w), x)
        return flow.view_as_real(y) if y.is_complex() else y

    def theirs(z, w, x):
        y = EXPRESSIONS[name](np, z @ [1, 1j], w @ [1, 1j], x)
        return np.stack([y.real, y.imag], -1) if np.iscomplexobj(y) else y

    arrays, tensors = operands(device)
    expected, rng = theirs(*arrays), np.random.default_rng(1)
    weights, steps = rng.normal(size=expected.shape), [rng.normal(size=x.shape) for x in arrays]
    ahead, behind = (theirs(*(x + h * d for x, d in zip(arrays, steps))) for h in (1e-6, -1e-6))
    for run in (ours, flow.compile(ours)):
        assert_close(y := run(*tensors), expected, "float64")
        seed = flow.tensor(weights, device=device)
        grads = flow.autograd.grad(y, tensors, seed, materialize_grads=True)
        slope = sum((grad.cpu().numpy() * step).sum() for grad, step in zip(grads, steps))
        assert slope == pytest.approx(((ahead - behind) * weights).sum() / 2e-6, rel=1e-6)


def test_a_complex_leaf_gets_the_conjugate_gradient_in_both_modes(device):
    def energy(z):
        return z.abs().square().sum() + z.angle().sum() * 0

    z = flow.tensor([3 + 4j, 0], device=device, requires_grad=True)
    for run in (energy, flow.compile(energy)):
        run(z).backward()
    np.testing.assert_allclose(z.grad.tolist(), [12 + 16j, 0], rtol=1e-6)
    flow.compile(lambda z: z * 1j)(z).imag.sum().backward()
    np.testing.assert_allclose(z.grad.tolist(), [13 + 16j, 1], rtol=1e-6)


def test_a_graph_takes_writes_and_returns_complex_tensors(device):
    state = flow.zeros(3, dtype=flow.cfloat, device=device)

    def step(z):
        before = state.clone()
        state[1:] += z[1:] * flow.tensor([1j, 2], device=device)
        z.mul_(1j)
        return before, state, z[::2]

    graph, z = flow.nn.Graph.trace(step), flow.tensor([1, 1j, 2 + 1j], device=device)
    graph(z)
    expected = [[0, -1, 4 + 2j], [0, -1 - 1j, 2 + 6j], [-1, -2 - 1j]]
    assert [x.tolist() for x in graph(z)] == expected and z.tolist() == [-1, -1j, -2 - 1j]


def test_dtypes_promote_as_in_pytorch():
    z, x = flow.polar(flow.ones(2), flow.zeros(2)), flow.ones(2, dtype=flow.float64)
    results = [z, z * x, z * x[0], x * 1j, x.long() * 1j, z.abs(), z.cdouble().sum(), z == 1]
    wanted = ["complex64", "complex128", "complex64", "complex128", "complex64", "float32"]
    assert [str(y.dtype).split(".")[1] for y in results] == [*wanted, "complex128", "bool"]
    assert flow.result_type(x, 1j) is flow.promote_types(z.dtype, x.dtype) is flow.cdouble
    noise = flow.view_as_real(flow.randn(20000, dtype=flow.cfloat))
    np.testing.assert_allclose(noise.var(0).numpy(), 0.5, atol=0.03)


def test_complex_tensors_print_and_travel(device):
    z = flow.tensor([1.5 + 2j, -3 - 0.25j], device=device)
    flow.save(z, file := io.BytesIO())
    twins = [flow.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(z))]
    twins += [copy.deepcopy(z), flow.from_dlpack(z.__dlpack__()), flow.from_numpy(z.cpu().numpy())]
    assert all(x.dtype is flow.complex64 and x.tolist() == z.tolist() for x in twins)
    assert repr(z.cpu()) == "tensor([ 1.5000+2.0000j, -3.0000-0.2500j])"


def test_what_is_not_defined_for_complex_numbers_raises():
    z, x = flow.tensor([1j, 2]), flow.ones(2, 2, requires_grad=True)
    refused = [flow.sin, flow.var, flow.norm, flow.max, flow.sort, flow.prod, lambda z: z < 1]
    refused += [flow.ones(2).mul_, flow.view_as_complex, lambda z: flow.ones(2).fill_(1j)]
    refused += [lambda z: flow.view_as_complex(x.T), lambda z: (z * x).sum().backward()]
    for function in refused:
        with pytest.raises(RuntimeError):
            function(z)
    with pytest.warns(UserWarning, match="discards the imaginary part"):
        assert z.float().tolist() == [0, 2]


@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_a_graph_turns_complex_rotary_into_the_fused_op(dtype, device):
    angles = flow.outer(flow.arange(16.0), 100 ** -(flow.arange(4) / 4)).to(device)
    turns = flow.polar(flow.ones_like(angles), angles)

    def gradient_and_result(x, seed):
        pairs = flow.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        y = flow.view_as_real(pairs * turns[3:8].view(1, 5, 1, 4)).flatten(3).type_as(x)
        return flow.autograd.grad(y, x, seed)[0], y

    x, seed = (flow.randn(2, 5, 3, 8, dtype=dtype, device=device) for _ in range(2))
    graph = flow.nn.Graph.trace(gradient_and_result)
    for found, expected in zip(graph(x.requires_grad_(), seed), gradient_and_result(x, seed)):
        assert_close(found, expected.double().cpu().numpy(), str(dtype).split(".")[1])
    names = " ".join(op_names(graph))
    assert names.count("fused_apply_rotary_emb") == 2 and "mul" not in names
