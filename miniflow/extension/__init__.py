"""Ops, patterns and compiler passes of your own. docs/adding-an-op.md teaches them in order."""

from miniflow.extension.checking import check
from miniflow.extension.formulas import formula
from miniflow.extension.fused_op import FusedOp, Launch
from miniflow.extension.passes import Instruction, Program, compiler_pass, remove_pass
from miniflow.extension.patterns import Traced, pattern, remove_pattern
from miniflow.extension.registry import OpInfo, ops

__all__ = [
    "FusedOp", "Instruction", "Launch", "OpInfo", "Program", "Traced", "check", "compiler_pass",
    "formula", "ops", "pattern", "remove_pass", "remove_pattern",
]  # fmt: skip
