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

from miniflow.lazy.passes import dead_code, safe_writes
from miniflow.lazy.pipeline import PASSES, PATTERNS, SWITCHES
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
    pictures: dict[str, tuple[Picture, Picture]]  # of the phases that changed


def render(recording: Recording) -> str:
    history = recording.history
    schedule = executor.schedule(recording.program, recording.disabled)
    kernels = generated_kernels(recording.program, history.final, schedule)
    changes = [change for change in history.changes if change.added or change.removed]
    ran, changed = {each.name for each in history.changes}, {each.name for each in changes}
    phases = itertools.groupby(map(history.phase, history.final))
    return _template().render(
        recording=recording,
        history=history,
        schedule=schedule,
        sections=[Section(c, _title(c, recording), _pictures(c, recording)) for c in changes],
        idle=[name for name in SWITCHES if name in ran - changed - recording.disabled],
        final=_pictures(Change("final", [], history.final), recording),
        fusion=sort_ops(recording),
        kernels=kernels,
        launches=sum(len(plan.steps) for plan in schedule.plans if plan),
        blocks=arena.block_uses(history, schedule),
        in_use=bytes_in_use(schedule.blocks.distinct(), len(schedule.plans)).tolist(),
        spans=[(phase, len(list(ops))) for phase, ops in phases],
        cards=Cards(recording, schedule, kernels),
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
    """What a stage does, from the docstring of the file that does it."""
    code = PATTERNS[stage][0] if stage in PATTERNS else _PASSES[stage]
    return (inspect.getdoc(inspect.getmodule(code)) or "").partition("\n\n")[0]


def _highlighted(code: str, language: str) -> Markup:
    """Pygments escapes the code."""
    return Markup(pygments.highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True)))


@functools.cache
def _template() -> jinja2.Template:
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
    return environment.get_template("page.html")
