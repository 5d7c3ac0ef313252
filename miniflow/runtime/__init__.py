"""Memory, plans and launches, for the CPU and for CUDA. This layer knows no tensors or ops.

Start with `plan`, which lists the steps of an op over `buffer`s that have no address yet. `params`
fills the struct that a step's kernel takes, and a `backend` runs the steps on its device.
"""
