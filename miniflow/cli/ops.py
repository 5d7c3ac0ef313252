"""`miniflow ops [NAME]`: list the ops whose names contain NAME, and describe an exact match."""

from __future__ import annotations

import argparse
import difflib
import textwrap

from miniflow import extension


def list_ops(args: argparse.Namespace) -> int:
    everything = extension.ops()
    ops = [op for op in everything if (args.name or "") in op.name]
    if not ops:
        near = difflib.get_close_matches(args.name, [op.name for op in everything])
        hint = f"the nearest are {', '.join(near)}" if near else "`miniflow ops` lists them all"
        raise ValueError(f"no op is called {args.name!r}: {hint}")
    rows = [("op", "devices", "gradient", "source", "attrs")]
    rows += [(op.name, op.devices, op.gradient, op.source, ", ".join(op.attrs)) for op in ops]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    for op in ops:
        if op.name == args.name and op.description:
            print(f"\n{op.name} ({op.source})\n{textwrap.indent(op.description, '    ')}")
    return 0
