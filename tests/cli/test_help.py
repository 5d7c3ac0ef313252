"""`--help` explains every flag, and the presets that it gives are the ones that a run uses."""

import argparse
import re

import pytest

from miniflow.cli import recipe
from miniflow.cli.options import make_parser


def commands():
    (action,) = (x for x in make_parser()._actions if isinstance(x, argparse._SubParsersAction))
    return action.choices


@pytest.mark.parametrize("command", commands())
def test_every_flag_has_help(command):
    parser = commands()[command]
    meanings = {x.dest: re.sub(r"\(default.*", "", x.help or "") for x in parser._actions}
    assert [flag for flag, meaning in meanings.items() if len(meaning.split()) < 3] == []
    assert parser.description in parser.format_help()


def presets_in_the_help():
    table = commands()["train"].format_help().partition("\npresets")[2].split("\n\n")[0]
    names, *rows = (re.split(r"  +", line.strip()) for line in table.splitlines()[1:])
    return {name: {row[0]: row[i] for row in rows} for i, name in enumerate(names, 1)}


@pytest.mark.parametrize("preset", recipe.PRESETS)
def test_the_help_gives_the_settings_that_a_preset_trains_with(preset, monkeypatch):
    monkeypatch.setitem(recipe.PRESETS[preset], "layers", 17)
    used = recipe.new_recipe(make_parser().parse_args(["train", "--preset", preset]), "cpu")
    shown = presets_in_the_help()[preset]
    assert shown["--layers"] == "17" and {"--steps", "--lr"} <= shown.keys()
    assert shown == {flag: str(getattr(used, flag[2:].replace("-", "_"))) for flag in shown}
