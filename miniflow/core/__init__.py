"""Tensor, OpExpr, Node and the one dispatch point."""
