"""Fused ops of your own, from one file outside the package. See docs/adding-an-op.md."""

from miniflow.extension.checking import check
from miniflow.extension.fused_op import FusedOp, Launch
from miniflow.extension.patterns import Traced, pattern, remove_pattern
from miniflow.extension.registry import OpInfo, ops

__all__ = ["FusedOp", "Launch", "OpInfo", "Traced", "check", "ops", "pattern", "remove_pattern"]
