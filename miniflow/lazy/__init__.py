"""Lazy mode: trace a function once, rewrite what it did, and replay that from one arena.

Start at function.py. A call goes through capture/, guards/, patterns/, passes/ and replay/, in that
order, and ir.py is the program that they hand on.
"""
