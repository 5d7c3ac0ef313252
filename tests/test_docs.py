"""The manual stays true: its Python runs, its commands parse, and its links and paths are real.

Blocks that download a model run in tests/parity/test_docs_with_downloads.py.
"""

import configparser
import contextlib
import functools
import html
import io
import itertools
import re
import shlex
from urllib.parse import unquote, urlsplit

import pytest

pytest.importorskip("markdown_it", reason="needs the test extra")

from doc_pages import PAGES, ROOT, blocks, run_apart, tokens

from miniflow import _C
from miniflow.cli.options import make_parser

SHELLS = ("", "sh", "bash", "shell", "console")
BEFORE_THE_PROGRAM = re.compile(r"^(\w+=\S* +)*(\S*/bin/)?(python3? -m (?=miniflow|pip))?")
SOURCE_FOLDERS = (".ci", "benchmarks", "csrc", "docs", "examples", "miniflow", "scripts", "tests")
SOURCE_SUFFIXES = (".py", ".pyi", ".h", ".cpp", ".cu", ".cuh", ".md", ".cfg", ".toml")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def inline(page, kind):
    return [x for token in tokens(page) for x in token.children or () if x.type == kind]


@each([page for page in PAGES if any(b.runs and not b.downloads for b in blocks(page))])
def test_the_python_runs(page, tmp_path):
    done = run_apart(page, tmp_path)
    if missing := re.search(r"^ImportError: .*pip install.*", done.stderr, re.MULTILINE):
        pytest.skip(missing[0])  # `make test` installs the extras
    assert done.returncode == 0, done.stderr
    # A `cuda` block is a generated kernel, from the report that the page writes.
    for block in (block for block in blocks(page) if block.language == "cuda"):
        report = html.unescape(re.sub("<.*?>", "", (tmp_path / "report.html").read_text("utf-8")))
        assert [line for line in block.code.splitlines() if line.strip(" .") not in report] == []


def test_every_fused_op_has_an_example():
    shown = "".join(block.code for block in blocks(ROOT / "docs" / "fused-ops.md") if block.runs)
    assert [name for name in _C.__all__ if f".{name}(" not in shown] == []


def _caption(block):
    """A quotation may begin with a comment that names its file."""
    return f"{'#' if block.language == 'python' else '//'} {block.quoted_file}\n"


def stale_quotations(page):
    for block in (block for block in blocks(page) if block.quoted_file):
        source = map(str.strip, (ROOT / block.quoted_file).read_text("utf-8").splitlines())
        lines = map(str.strip, block.code.removeprefix(_caption(block)).splitlines())
        yield from (line for line in lines if line not in ("", "...") and line not in source)


def bad_commands(page):
    shell = [block.code.replace("\\\n", " ") for block in blocks(page) if block.language in SHELLS]
    whole = [line.removeprefix("$ ") for code in shell for line in code.splitlines()]
    spans = [span.content for span in inline(page, "code_inline")]
    for number, line in enumerate(whole + spans):
        for command in re.split(r" (?:&&|\|) ", line):
            command = BEFORE_THE_PROGRAM.sub("", command)
            if re.match(r"(miniflow|make|pip install|python3?) \S", command):
                words = shlex.split(command, comments=True)
                if complaint := complaint_about(words, is_whole=number < len(whole)):
                    yield f"{command}: {complaint}"


def complaint_about(words, is_whole):
    """A command within a sentence may leave arguments out, or write them as `...` or `[NAME]`."""
    program, *arguments = words
    if program == "miniflow":
        given = [word for word in arguments if is_whole or not re.match(r"\.\.\.|\[", word)]
        message = io.StringIO()
        with contextlib.suppress(SystemExit), contextlib.redirect_stderr(message):
            make_parser().parse_args(given)
        return (is_whole or "are required" not in message.getvalue()) and message.getvalue()
    if program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        return [word for word in arguments if word not in targets and not re.match(r"-|\w+=", word)]
    if program == "pip":
        if any(re.match(r"miniflow(\[.*\])?$", word) for word in arguments):
            return "the package of that name on PyPI is another project"
        (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
        extras = re.findall(r"\w+", " ".join(re.findall(r"\.\[.*?\]", " ".join(words))))
        return [extra for extra in extras if extra not in setup["options.extras_require"]]
    script = arguments[1].replace(".", "/") if arguments[0] == "-m" else arguments[0]
    is_ours = script.partition("/")[0] in SOURCE_FOLDERS
    return is_ours and not {script, f"{script}.py"} & repository_paths() and "no such script"


def anchors(page):
    """As GitHub makes them of the headings."""
    found = []
    for opening, heading in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            found.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return [f"{x}-{n}" if (n := found[:i].count(x)) else x for i, x in enumerate(found)]


def dead_links(page):
    links = [token.attrs["href"] for token in inline(page, "link_open")]
    for link in links + [token.attrs["src"] for token in inline(page, "image")]:
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        has_anchor = url.fragment and target.suffix == ".md"
        if not url.scheme and (
            not target.exists() or (has_anchor and unquote(url.fragment) not in anchors(target))
        ):
            yield link


@functools.cache
def repository_paths():
    """Every tail of every path, since a page may name `lazy/ir.py` or just `ir.py`."""
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    paths += [path for path in ROOT.iterdir() if path.is_file() or path.name in SOURCE_FOLDERS]
    parts = [path.relative_to(ROOT).parts for path in paths]
    return {"/".join(each[start:]) for each in parts for start in range(len(each))}


def missing_paths(page):
    """A span is a path if it ends as a source file does, or starts in one of our folders."""
    for span in inline(page, "code_inline"):
        path = span.content.partition("::")[0]
        first, slash, _ = path.partition("/")
        is_path = path.endswith(SOURCE_SUFFIXES) or (slash and first in repository_paths())
        is_plain = re.fullmatch(r"\.?\w[\w./-]*", path) and path not in SOURCE_SUFFIXES
        if is_path and is_plain and path.rstrip("/") not in repository_paths():
            yield path


@each(PAGES)
@pytest.mark.parametrize("faults", [stale_quotations, bad_commands, dead_links, missing_paths])
def test_the_page_has_no(faults, page):
    assert list(faults(page)) == []


def test_the_checks_find_faults(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `b`: c\n[good](#a-b-c) [bad](#b) [gone](gone.md) [far](https://example.com/x)\n"
        "`lazy/ir.py` `lazy/gone.py` `ops/gone/` `runs/1` `miniflow generate` `make nothing`\n"
        "```\nminiflow train --steps 5  # good\nA=1 python -m miniflow train --stepz 5\n"
        'miniflow generate\npip install ".[hub,nope]"\npython examples/gone.py\n```\n'
        "```python from=setup.py\nimport os\n...\nimport nothing\n```\n"
        "```python\nx = 1\n```\n```pycon\n>>> x + 1\n3\n```\n"
    )
    assert list(dead_links(page)) == ["#b", "gone.md"]
    assert list(missing_paths(page)) == ["lazy/gone.py", "ops/gone/"]
    assert list(stale_quotations(page)) == ["import nothing"]
    assert [fault.partition(": ")[0] for fault in bad_commands(page)] == [
        "miniflow train --stepz 5",
        "miniflow generate",
        'pip install ".[hub,nope]"',
        "python examples/gone.py",
        "make nothing",
    ]
    done = run_apart(page, tmp_path)
    assert done.returncode == 1 and "Got:\n    2" in done.stderr
