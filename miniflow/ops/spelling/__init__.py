"""Other ways to write what the ops already do, as PyTorch spells them.

Importing a file attaches its methods to Tensor.
"""
