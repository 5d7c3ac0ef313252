"""The page that `Graph.report` writes. Nothing imports this package until a report is asked for."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

from miniflow.lazy.function import LazyFunction

for _package in ("pygraphviz", "jinja2", "pygments"):
    try:
        importlib.import_module(_package)
    except ImportError as _error:
        raise ImportError(
            f"a report needs {_package} ({_error}): install the report extra, with "
            'pip install ".[report]" in a checkout of miniflow. On Linux, pygraphviz also needs '
            "the system's GLib, expat, X11, Xext and Xrender libraries."
        ) from None

from miniflow.tools.report.page import render  # noqa: E402
from miniflow.tools.report.recording import record  # noqa: E402


def write_report(path: str | os.PathLike[str], function: LazyFunction, arguments: Any) -> None:
    """`arguments` is (args, kwargs), or None for those of the function's last call."""
    Path(path).write_bytes(render(record(function, arguments)).encode(errors="xmlcharrefreplace"))
