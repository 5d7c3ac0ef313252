"""Gathers the parts of a report, and fills templates/page.html with them."""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import NamedTuple

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from miniflow.lazy.function import LazyFunction
from miniflow.lazy.passes import dead_code, safe_writes
from miniflow.lazy.pipeline import PASSES, PATTERNS, SWITCHES, USER_PASSES
from miniflow.lazy.replay import executor
from miniflow.lazy.replay.memory import bytes_in_use
from miniflow.tools.report import arena, wording
from miniflow.tools.report.cards import Cards
from miniflow.tools.report.drawing import Picture, draw
from miniflow.tools.report.fusion import sort_ops
from miniflow.tools.report.history import PHASES, Change, Row
from miniflow.tools.report.kernels import generated_kernels
from miniflow.tools.report.recording import Recording

_PASSES = dict(PASSES) | {"dead_code": dead_code.run, "final": safe_writes.run}


class Section(NamedTuple):
    change: Change
    title: str
    pictures: dict[str, tuple[Picture, Picture]]  # before and after, for each phase that changed


def render(recording: Recording | None, functions: list[LazyFunction]) -> str:
    """The page's HTML. If some code ran eagerly, `functions` lists the function and its parts."""
    if recording is None:
        return _environment().get_template("uncompiled.html").render(functions=functions)
    history = recording.history
    schedule = executor.schedule(recording.program, recording.disabled)
    kernels = generated_kernels(recording.program, history.final, schedule)
    changes = [change for change in history.changes if change.added or change.removed]
    idle = {each.name for each in history.changes} - {each.name for each in changes}
    idle -= recording.disabled
    phases = itertools.groupby(map(history.phase, history.final))
    return (
        _environment()
        .get_template("page.html")
        .render(
            functions=functions,
            recording=recording,
            history=history,
            schedule=schedule,
            sections=[Section(c, _title(c, recording), _pictures(c, recording)) for c in changes],
            idle=[name for name in (*USER_PASSES, *SWITCHES) if name in idle],
            final=_pictures(Change("final", [], history.final), recording),
            fusion=sort_ops(recording),
            kernels=kernels,
            launches=sum(len(plan.steps) for plan in schedule.plans if plan),
            blocks=arena.block_uses(history, schedule),
            in_use=bytes_in_use(schedule.blocks.distinct(), len(schedule.plans)).tolist(),
            spans=[(phase, len(list(ops))) for phase, ops in phases],
            cards=Cards(recording, schedule, kernels),
        )
    )


def _title(change: Change, recording: Recording) -> str:
    if change.name != "traced":
        return "safe_writes" if change.name == "final" else change.name
    phases = set(map(recording.history.phase, change.added))
    return f"trace {', '.join(phase for phase in PHASES if phase in phases)}"


def _pictures(change: Change, recording: Recording) -> dict[str, tuple[Picture, Picture]]:
    by_phase: dict[str, list[Row]] = {phase: [] for phase in PHASES}
    for row in change.rows:
        by_phase[recording.history.phase(row.op)].append(row)
    return {
        phase: draw(rows, recording.arguments)
        for phase, rows in by_phase.items()
        if not all(map(all, rows))
    }


def _purpose(stage: str) -> str:
    """What a stage does, from the docstring of its file or of the user's function."""
    if stage in USER_PASSES:
        texts = [inspect.getdoc(USER_PASSES[stage]) or "A pass of your own."]
    else:
        functions = PATTERNS[stage] if stage in PATTERNS else [_PASSES[stage]]
        files = dict.fromkeys(map(inspect.getmodule, functions))
        texts = [inspect.getdoc(file) or "" for file in files]
    return " ".join(text.partition("\n\n")[0] for text in texts)


def _highlighted(code: str, language: str) -> Markup:
    """The code as highlighted HTML. Pygments escapes it, so it is safe to mark as Markup."""
    return Markup(pygments.highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True)))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("miniflow.tools.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        purpose=_purpose, highlighted=_highlighted, in_units=wording.in_units, kind=wording.kind_of
    )
    return environment
