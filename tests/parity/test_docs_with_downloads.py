"""The manual's pages that load a model from the hub. tests/test_docs.py has the others."""

import pytest
from doc_pages import PAGES, blocks, run_apart

DOWNLOADING = [page for page in PAGES if any(block.downloads for block in blocks(page))]


@pytest.mark.parametrize("page", DOWNLOADING, ids=lambda page: page.name)
def test_the_python_runs(page, tmp_path):
    done = run_apart(page, tmp_path, "all")
    assert done.returncode == 0, done.stderr
