"""Memory, plans and launches, for the CPU and for CUDA. Knows nothing of tensors or ops."""
