"""The CUDA backend. Only `kernel` loads without the NVIDIA libraries."""
