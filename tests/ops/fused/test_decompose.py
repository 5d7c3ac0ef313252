"""Every op that has a `decompose` agrees with it, wherever the op table calls that op."""

from harness import Sample, assert_close, dtype_name, listed, to_numpy
from table import CASES

from miniflow.core.modes import switched
from miniflow.core.op import OpExpr


def fused_ops(family=OpExpr):
    found = {op for child in family.__subclasses__() for op in fused_ops(child)}
    has_own = "decompose" in vars(family) and family.__module__.startswith("miniflow.ops")
    return found | {family} if has_own else found


def test_values_and_gradients_agree():
    checked = []

    def compare(call, operands, outputs, node):
        if not call.expr.is_fused:
            return
        checked.extend(type(call.expr).__mro__)
        with switched(observers=(), grad_enabled=False, autocast=()):
            for y, plain in zip(outputs, listed(call.expr.decompose(*operands))):
                if y is not None:
                    assert y.dtype is plain.dtype, call.expr
                    assert_close(y, to_numpy(plain), dtype_name(y), what=repr(call.expr))

    for case in (case for case in CASES.values() if "float64" in case.dtypes):
        for number in range(1, min(case.draws, 7)):
            sample, before = Sample(case, "float64", number), len(checked)
            tensors = sample.tensors("cpu", requires_grad=case.gradient)
            print(sample)
            with switched(observers=(compare,)):
                results = sample.run(tensors)
                gradients = sample.gradients(tensors, results) if case.gradient else []
            if len(checked) == before:
                break  # nothing fused in this case
            if case.gradient and case.second_gradient:  # create_graph goes through `decompose`
                plain = sample.gradients(tensors, sample.run(tensors), create_graph=True)
                for gradient, expected in zip(gradients, plain):
                    assert_close(gradient, to_numpy(expected), "float64", case.roundings)
    assert set(checked) >= fused_ops(), "each fused op needs a float64 case in the table"
