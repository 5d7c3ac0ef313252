"""The op table, run by PyTorch too: the same dtypes, shapes, values and gradients."""

import pytest
import torch
from harness import TOLERANCE, Sample, assert_close, dtype_name, to_numpy
from table import CASES

COMBINATIONS = [
    pytest.param(case, dtype, id=f"{case.name}-{dtype}")
    for case in CASES.values()
    for dtype in case.dtypes
    if case.in_torch
]


@pytest.mark.parametrize(("case", "dtype"), COMBINATIONS)
def test_op(case, dtype):
    differentiate = case.gradient and dtype == "float64"
    for number in range(case.draws):
        sample = Sample(case, dtype, number)
        print(sample)
        ours = sample.tensors("cpu", requires_grad=differentiate)
        theirs = sample.tensors("cpu", requires_grad=differentiate, fw=torch)
        results, expected = sample.run(ours), sample.run(theirs, torch)
        assert [(dtype_name(y), tuple(y.shape)) for y in results] == [
            (dtype_name(y), tuple(y.shape)) for y in expected
        ]
        if dtype in ("bfloat16", "float16"):
            continue  # PyTorch rounds at other places; test_ops.py holds these to float64
        if differentiate:
            results += sample.gradients(ours, results)
            expected += sample.gradients(theirs, expected, torch)
        for y, reference in zip(results, expected):
            precision = max(dtype, dtype_name(y), key=lambda name: TOLERANCE.get(name, 0))
            assert_close(y, to_numpy(reference), precision, 2 * case.roundings)
