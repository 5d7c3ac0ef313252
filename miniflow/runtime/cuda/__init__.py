"""The CUDA backend. NVIDIA's packages are imported only when a GPU is first used.

Planners name kernels (`kernel`) and make steps (`steps`) without those packages. `nvrtc` compiles
the kernels, `context` holds one GPU's state, and `backend` and `capture` run the steps.
"""
