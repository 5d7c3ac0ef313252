"""Turns a case of the op table into tensors, runs it, and compares the results."""

import ml_dtypes
import numpy as np
import pytest
from table import Draw

import miniflow as flow

# The largest error allowed, as a share of the expected value plus the tensor's typical magnitude.
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "bfloat16": 2**-7, "float16": 2**-10}

needs_gpu = pytest.mark.skipif(not flow.cuda.is_available(), reason="needs a GPU")


def numpy_type(name):
    return ml_dtypes.bfloat16 if name == "bfloat16" else np.dtype(name)


def dtype_name(tensor):
    return str(tensor.dtype).split(".")[1]


def rounded(array, dtype):
    return array.astype(numpy_type(dtype)).astype(np.float64)


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    return np.array((tensor.double() if tensor.is_floating_point() else tensor).numpy())


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def assert_close(actual, expected, dtype="float32", roundings=1, what="values"):
    actual = actual if isinstance(actual, np.ndarray) else to_numpy(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    if actual.dtype.kind != "f":
        return np.testing.assert_array_equal(actual, expected.astype(actual.dtype), what)
    if dtype == "float16":  # too large for float16 means infinite
        with np.errstate(all="ignore"):
            expected = np.where(np.isinf(rounded(expected, dtype)), expected * np.inf, expected)
    finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    typical = max(np.sqrt(np.mean(finite**2)), 0.05) if finite.size else 1.0
    tolerance = TOLERANCE.get(dtype, TOLERANCE["float32"]) * roundings
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * typical, err_msg=what)


def assert_close_in_norm(actual, expected, dtype, roundings, what="values"):
    """Rounding errors are independent, so over many elements they grow only as the root of their
    number. This catches an error of scale that each element's own tolerance would let through."""
    actual, expected = to_numpy(actual), np.asarray(expected)
    if actual.dtype.kind != "f":
        return
    finite = np.isfinite(actual) & np.isfinite(expected)  # `assert_close` judges the others
    if finite.sum() >= 32:
        size = max(np.sqrt(np.mean(expected[finite].astype(np.float64) ** 2)), 0.05)
        error = np.sqrt(np.mean((actual[finite] - expected[finite]) ** 2)) / size
        bound = TOLERANCE.get(dtype, TOLERANCE["float32"]) * np.sqrt(roundings)
        assert error <= bound, f"{what}: the relative norm of the error is {error:.3g}"


class Sample:
    """One draw of a case's inputs, exactly representable in the dtype under test."""

    def __init__(self, case, dtype, number):
        self.case, self.dtype, self.draw = case, dtype, Draw(case.name, dtype, number)
        operands = list(case.inputs(self.draw))
        self.options = operands.pop() if operands and isinstance(operands[-1], dict) else {}
        self.varying = [i for i, x in enumerate(operands) if _takes_test_dtype(x)]
        self.arrays = [rounded(x, dtype) if _takes_test_dtype(x) else x for x in operands]
        self.layout_seed = self.draw.integer(0, 2**30)

    def __repr__(self):
        shown = [x.shape if isinstance(x, np.ndarray) else x for x in self.arrays]
        return f"{self.case.name} draw {self.draw.number}, {self.dtype}: {shown} {self.options}"

    def expected(self, arrays=None):
        arrays = list(self.arrays if arrays is None else arrays)
        if self.dtype not in TOLERANCE:
            for i in self.varying:
                arrays[i] = arrays[i].astype(self.dtype)
        with np.errstate(all="ignore"):
            return [np.asarray(y) for y in listed(self.case.reference(*arrays, **self.options))]

    def tensors(self, device, dtype=None, requires_grad=False, fw=flow, arrays=None):
        rng, tensors = np.random.default_rng(self.layout_seed), []
        for i, x in enumerate(self.arrays if arrays is None else arrays):
            if i in self.varying or isinstance(x, np.ndarray):
                name = (dtype or self.dtype) if i in self.varying else x.dtype.name
                x = scattered(fw, np.asarray(x), name, device, rng)
                x.requires_grad_(requires_grad and i in self.varying)
            tensors.append(x)
        return tensors

    def run(self, tensors, fw=flow):
        return listed(self.case.call(fw, *tensors, **self.options))

    def output_gradients(self):
        """A random dy for each result, exact in every floating dtype."""
        rng = np.random.default_rng(self.layout_seed + 1)
        return [np.asarray(rng.integers(-64, 65, y.shape) / 64) for y in self.expected()]

    def loss(self, results, fw=flow):
        """The sum of result times dy, so that its gradients are the op's for that dy."""
        rng, terms = np.random.default_rng(self.layout_seed + 2), []
        for y, dy in zip(results, self.output_gradients()):
            if y.requires_grad:
                terms.append((y * scattered(fw, dy, dtype_name(y), y.device, rng)).sum())
        return sum(terms[1:], terms[0]) if terms else None

    def gradients(self, tensors, results, fw=flow, create_graph=False):
        """The gradient of each operand that varies, zeros where it has none."""
        operands, loss = [tensors[i] for i in self.varying], self.loss(results, fw)
        if loss is None:
            return [x.detach() * 0 for x in operands]
        return fw.autograd.grad(loss, operands, create_graph=create_graph, materialize_grads=True)


def _takes_test_dtype(x):
    return isinstance(x, np.ndarray) and x.dtype == np.float64


def scattered(fw, array, dtype, device, rng):
    """The array as a tensor: half the time contiguous, else permuted, offset or with gaps."""
    dtype = getattr(fw, dtype)
    if rng.random() < 0.5 or not array.ndim:
        return fw.tensor(array, device=device).to(dtype)
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    shape = [array.shape[axis] for axis in order]
    cuts = [(int(rng.choice([0, 0, 1, 8])), int(rng.choice([1, 1, 1, 2]))) for _ in shape]
    cuts[:-1] = [(min(start, 1), step) for start, step in cuts[:-1]]
    window = tuple(slice(a, a + n * step, step) for (a, step), n in zip(cuts, shape))
    # Whatever lies around the elements must never reach a result.
    poison = np.nan if array.dtype.kind == "f" and dtype.is_floating_point else 113
    padded = np.full([cut.stop for cut in window], poison, array.dtype)
    padded[window] = array.transpose(order)
    whole = fw.tensor(padded, device=device).to(dtype)
    return whole[window].permute(np.argsort(order).tolist()).detach()
