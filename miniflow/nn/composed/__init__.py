"""The functions of `nn.functional` that are built from the ops in miniflow/ops."""
