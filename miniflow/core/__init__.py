"""Tensor, OpExpr, Node and the one dispatch point."""

from miniflow.core import dispatch  # makes an OpExpr callable
