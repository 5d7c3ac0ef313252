"""Reads the manual's pages. As a script, runs one page's Python: `doc_pages.py PAGE [all]`.

A page's `python` and `pycon` blocks run in order and share their variables. A block whose fence
reads "```python from=PATH" quotes that file instead, with `...` for lines left out.
"""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    language: str
    quoted_file: str | None
    code: str
    line: int  # of its fence

    @property
    def runs(self):
        return self.language in ("python", "pycon") and not self.quoted_file

    @property
    def downloads(self):
        """Whether it names a model of the hub."""
        return self.runs and bool(re.search(r"from_pretrained\(\s*[\"'][\w-]+/", self.code))


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    found = []
    for token in tokens(page):
        if token.type == "fence":
            language, _, quoted_file = token.info.partition(" from=")
            found.append(Block(language, quoted_file or None, token.content, token.map[0] + 1))
    return found


def run_apart(page, folder, *options):
    """In a process of its own, since a page may add ops, or join a process group."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    command = [sys.executable, __file__, page, *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def run(page, with_downloads):
    variables = {"__name__": "__main__"}
    for block in blocks(page):
        if block.downloads and not with_downloads:
            return
        if block.runs and block.language == "python":
            exec(compile("\n" * block.line + block.code, page, "exec"), variables)
        elif block.runs:
            test = doctest.DocTestParser().get_doctest(block.code, {}, "", str(page), block.line)
            test.globs = variables
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
            if runner.run(test, out=sys.stderr.write, clear_globs=False).failed:
                sys.exit(1)


if __name__ == "__main__":
    run(Path(sys.argv[1]), with_downloads="all" in sys.argv[2:])
