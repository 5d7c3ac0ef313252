"""The core of the engine: tensors, ops, the tape's nodes, and dispatch, which every op calls."""
