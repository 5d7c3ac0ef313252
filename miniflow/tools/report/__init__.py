"""The page that `Graph.report` writes. Nothing imports this package until a report is asked for."""

from __future__ import annotations

import importlib
import os
from html import escape
from pathlib import Path
from typing import Any

from miniflow.base.errors import TracingError, require
from miniflow.core.modes import thread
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


class Report:
    """A web page about a compiled call. A notebook shows it when it is a cell's last value."""

    def __init__(self, name: str, page: str) -> None:
        self._name, self._page = name, page

    def _repr_html_(self) -> str:
        """The page in an iframe, which keeps its style and script apart from the notebook's."""
        # Without its own base, the page's links to its sections would lead to the notebook's URL.
        page = self._page.replace("<head>", '<head><base href="about:srcdoc">', 1)
        style = "width: 100%; height: 700px; border: 1px solid #8884"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page)}"></iframe>'

    def __repr__(self) -> str:
        return f"<report on {self._name}>"


def write_report(
    path: str | os.PathLike[str] | None, function: LazyFunction, arguments: Any
) -> Report:
    """Report on a call. `arguments` is (args, kwargs), or None to use those of the last call."""
    if not (path is None or isinstance(path, str | os.PathLike)):
        raise TypeError(f"report: expected a path, or None, first; got {type(path).__name__}")
    if thread.modes.tracer:
        raise TracingError("report: cannot be called while a graph is traced")
    has_call = arguments or function.executables or function.eager_calls
    require(has_call, f"report: call {function.name} first, or pass its arguments after the path")
    parts = function.all_parts()
    if function.refusal or not (arguments or function.executables):
        compiled = [part for part in parts if part.executables]
        largest = max(compiled, key=_op_count, default=None)
        recording = record(largest, None) if largest else None
    else:
        recording = record(function, arguments)
    page = render(recording, parts if any(part.eager_calls for part in parts) else [])
    data = page.encode(errors="xmlcharrefreplace")
    if path is not None:
        Path(path).write_bytes(data)
    return Report(function.name, data.decode())


def _op_count(function: LazyFunction) -> int:
    return len(function.executables[0][1].compiled.program.instructions)
