"""The registry's descriptions of ops, and `miniflow ops NAME`."""

import miniflow.distributions  # defines ops of its own
from miniflow import extension
from miniflow.cli import main


def described(name):
    (op,) = (op for op in extension.ops() if op.name == name)
    return op


def test_every_built_in_op_has_a_description():
    built_in = [op for op in extension.ops() if op.source.startswith(("miniflow/", "csrc/"))]
    assert len(built_in) > 200
    assert [op.name for op in built_in if not op.description] == []


def test_a_formula_is_printed_with_the_names_of_its_operands():
    assert described("addcmul").description == (
        "Operands: (x, a, b, value). For each element:\n    result = x + value * a * b"
    )
    assert "result1 = " in described("fused_silu_mul_grad").description
    assert "result = -1 - x" in described("bitwise_not").description


def test_an_opcode_has_the_text_of_its_functor():
    assert described("acos").description.startswith(miniflow.acos.__doc__)
    assert described("acos").source == "csrc/common/opcodes.h"


def test_variants_that_share_a_name_are_described_together():
    op = described("fused_glu")
    assert op.source == "miniflow/ops/fused/linear_layers.py"
    assert "relu(gate) * hidden" in op.description and "silu(gate) * hidden" in op.description


def test_a_users_formula_has_its_functions_docstring_and_file():
    @extension.formula
    def halved(x, shift):
        """Half of x, shifted."""
        return x / 2 + shift

    before = described("halved")
    halved(miniflow.ones(2), 1.0)
    assert described("halved") == before
    assert before.description.startswith("Half of x, shifted.\n\nOperands: (x, shift).")
    assert before.description.endswith("result = x / 2.0 + shift")
    assert before.source.endswith("test_registry.py")
    assert before.gradient == "from formula" and before.attrs == ()


def test_a_formula_that_cannot_be_traced_on_floats_is_still_listed():
    @extension.formula
    def gated(x, mask):
        return x.masked_fill(mask, 0)

    assert described(gated.__name__).description == "Operands: (x, mask)."


def test_decomposed_devices_and_missing_gradients_are_listed():
    assert "(decomposed)" in described("grouped_matmul").devices
    assert described("arg_extreme").gradient == "none"


def test_base_classes_are_not_listed():
    names = {op.name for op in extension.ops()}
    assert not names & {"formula", "user_formula", "typed_formulas", "_retyping"}


def test_the_ops_command_lists_partial_matches_and_describes_an_exact_one(capsys):
    assert main(["ops", "fused_fast_gelu_mul"]) == 0
    table, description = capsys.readouterr().out.split("\n\n", 1)
    names = [row.split()[0] for row in table.splitlines()[1:]]
    assert names == ["fused_fast_gelu_mul", "fused_fast_gelu_mul_grad"]
    assert "Operands: (x, multiplier)" in description and "dy" not in description
    assert main(["ops", "rms_nrom"]) == 1
    assert "the nearest are rms_norm" in capsys.readouterr().err
