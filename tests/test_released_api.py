"""A program that was written against a release keeps working: no public name, parameter or command
flag goes away.

fixtures/released-api.txt lists those of commit bef617f. At a release, run this file as a script to
list them again.
"""

import argparse
import ast
import functools
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import miniflow
from miniflow.cli.options import make_parser

RELEASED = Path(__file__).with_name("fixtures") / "released-api.txt"
# PyTorch has these modules too, and programs import from them directly.
DEEP_IMPORTS = ("miniflow.nn.modules.", "miniflow.nn.parameter", "miniflow.nn.utils.")
DEEP_IMPORTS += ("miniflow.optim.optimizer", "miniflow.utils.data.", "miniflow.autograd.function")
ENGINE_MODULES = ("hooks", "state", "tree", "fetcher", "pool", "shared", "worker")
OF_A_USERS_OP = ("__call__", "decompose", "differentiable_outputs", "infer", "name")
OF_A_USERS_OP += ("saved_inputs", "saved_outputs")
POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def namespaces(module):
    """The module, and those that it imports from itself by name."""
    yield module
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.ImportFrom) and node.module == module.__name__:
            for alias in node.names:
                yield from namespaces(importlib.import_module(f"{node.module}.{alias.name}"))


def public_modules():
    found = {module.__name__: module for module in namespaces(miniflow)}
    for _, name, _ in pkgutil.walk_packages(miniflow.__path__, "miniflow."):
        if name.startswith(DEEP_IMPORTS) and name.rpartition(".")[2] not in ENGINE_MODULES:
            found.setdefault(name, importlib.import_module(name))
    return found


def public_names(module):
    """Without `__all__`, they are what a module defines; if it only gathers, what it gathered."""
    members = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    members = {name: x for name, x in members.items() if not inspect.ismodule(x)}
    homes = {name: getattr(x, "__module__", None) or "" for name, x in members.items()}
    own = [name for name, home in homes.items() if home == module.__name__]
    gathered = [name for name, home in homes.items() if home.startswith("miniflow")]
    return getattr(module, "__all__", members if module is miniflow else own or gathered)


def members_of(kind, public):
    """Its own, and those of the bases that have no public name themselves."""
    for base in kind.__mro__:
        if base is not kind and (id(base) in public or not base.__module__.startswith("miniflow")):
            return
        for name, member in vars(base).items():
            is_special = name.startswith("__") and inspect.isfunction(member) and name != "__init__"
            is_engines = base.__module__ == "miniflow.core.op" and name not in OF_A_USERS_OP
            if (is_special or not name.startswith("_")) and not is_engines:
                yield name


def signature_of(thing):
    """Only what a call depends on: the parameters' names and kinds, and which have defaults."""
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isclass(thing)):
        return None
    try:
        signature = inspect.signature(thing)
    except ValueError:  # a class that is written in C
        return None
    return inspect.Signature(
        [
            p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else 0)
            for p in signature.parameters.values()
        ]
    )


def python_api():
    """Each public path, with what it names."""
    names = {
        f"{path}.{name}": getattr(module, name)
        for path, module in public_modules().items()
        for name in sorted(public_names(module))
    }
    public, listed = set(map(id, names.values())), set()
    yield from public_modules().items()
    for path, thing in names.items():
        yield path, thing
        if inspect.isclass(thing) and thing not in listed:
            listed.add(thing)
            for name in sorted(set(members_of(thing, public))):
                yield f"{path}.{name}", getattr(thing, name, None)


def command_flags(parser, command="miniflow"):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from command_flags(subparser, f"{command} {name}")
        else:
            for flag in action.option_strings or [action.dest.upper()]:
                yield f"{command} {flag}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def break_in(released, present):
    """Why some call that fits the first signature does not fit the second; None if all do."""
    old, new = (list(signature.parameters.values()) for signature in (released, present))
    kinds = {p.kind for p in new}
    old_places, new_places = ([p for p in each if p.kind in POSITIONAL] for each in (old, new))
    if len(old_places) > len(new_places) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        return "it takes fewer arguments by position"
    for before, now in zip(old_places, new_places):
        if before.kind is before.POSITIONAL_OR_KEYWORD and before.name != now.name:
            return f"{now.name} has taken the place of {before.name}"
    for p in old:
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            if p.kind not in kinds:
                return f"{p} is gone"
        elif p.kind is not p.POSITIONAL_ONLY and p.name not in present.parameters:
            return f"{p.name} is gone"
    always_given = {p.name for p in old if p.default is p.empty}
    always_given |= {q.name for p, q in zip(old_places, new_places) if p.default is p.empty}
    for p in new:
        is_required = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if is_required and p.name not in always_given:
            return f"{p.name} has no default"
    return None


def parsed(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None"))


def break_of(line):
    path, has_parameters, parameters = line.removesuffix(")").partition("(")
    try:
        thing = functools.reduce(getattr, path.split(".")[1:], miniflow)
    except AttributeError:
        return "it is gone"
    return break_in(parsed(parameters), signature_of(thing)) if has_parameters else None


def test_released_names_and_parameters_remain():
    lines = [line for line in RELEASED.read_text().splitlines() if line.startswith("miniflow.")]
    assert len(lines) > 1000 and public_modules()  # which also imports them
    assert {line: why for line in lines if (why := break_of(line))} == {}


def test_released_commands_and_flags_remain():
    flags = {line for line in RELEASED.read_text().splitlines() if line.startswith("miniflow ")}
    assert "miniflow train --steps" in flags
    assert flags - set(command_flags(make_parser())) == set()


@pytest.mark.parametrize(
    ("present", "breaks"),
    [
        ("x, dim=0, *, out=0", False),
        ("x, dim=0, keepdim=0, *, out=0, dtype=0", False),
        ("x, dim=0", True),
        ("x, axis=0, *, out=0", True),
        ("x, keepdim=0, dim=0, *, out=0", True),
        ("x, *, dim=0, out=0", True),
        ("x, dim, *, out=0", True),
        ("x, dim=0, *, out=0, dtype", True),
    ],
)
def test_a_break_is_told_from_an_addition(present, breaks):
    assert bool(break_in(parsed("x, dim=0, *, out=0"), parsed(present))) == breaks


def test_a_missing_name_is_a_break():
    assert break_of("miniflow.nn.Gone") and break_of("miniflow.Tensor.gone(self)")


if __name__ == "__main__":
    lines = [f"{path}{signature_of(thing) or ''}" for path, thing in python_api()]
    RELEASED.write_text("\n".join([*lines, *command_flags(make_parser()), ""]))
