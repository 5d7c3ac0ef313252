"""Seeded programs that differ in how they reach a number in Python's state, and how it changes.

A program keeps its number in a place, hides the place inside holders, finds the outermost holder
from a root, and reads the number at some moment of the call. Each gives eager mode's results.
"""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import importlib
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
import weakref
from array import array
from pathlib import Path

import numpy as np
import pytest
from graphs import counts

import miniflow as flow
from miniflow import nn
from miniflow.runtime.cuda import disk_cache

# Each place is (the object, how to read its number, how to write it).


def by_attribute(make, read=lambda x: x.w):
    return lambda: (make(), read, lambda x, value: setattr(x, "w", value))


def by_item(make, key, read=None):
    return lambda: (make(), read or (lambda x: x[key]), lambda x, v: x.__setitem__(key, v))


class Plain:
    def __init__(self, w=1.0):
        self.w = w

    def __float__(self):
        return self.w


@dataclasses.dataclass
class Record:
    w: object = 1.0


class Slotted:
    __slots__ = ("w",)

    def __init__(self, w=1.0):
        self.w = w


class Renaming:
    """Like the configs of transformers."""

    def __init__(self):
        self.w = 1.0

    def __getattribute__(self, name):
        return super().__getattribute__("w" if name == "alias" else name)


class AttributeDict(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


def keywords(w):
    return w


def with_w(thing):
    thing.w = 1.0
    return thing


def a_class():
    return type("Settings", (), {"w": 1.0})


def inherited():
    base = a_class()
    return type("Child", (base,), {})(), lambda x: x.w, lambda x, v: setattr(base, "w", v)


def in_a_closure():
    w = 1.0

    def write(_, value):
        nonlocal w
        w = value

    return lambda: w, lambda read: read(), write


def in_globals(source):
    def make():
        exec(source, names := {"__name__": "elsewhere", "W": 1.0})
        return names["read"], lambda read: read(), lambda _, value: names.update(W=value)

    return make


def imported():
    module = sys.modules["settings_of_a_test"] = with_w(types.ModuleType("settings_of_a_test"))

    def read(_):
        from settings_of_a_test import w

        return w

    return Plain(), read, lambda _, value: setattr(module, "w", value)


def as_a_key():
    def write(table, value):
        table.clear()
        table[value] = None

    return {1.0: None}, lambda x: next(iter(x)), write


def as_an_order():
    table = collections.OrderedDict.fromkeys([1.0, 2.0, 3.0])
    return table, lambda x: next(iter(x)), lambda x, value: x.move_to_end(value, last=False)


def as_a_length():
    return [0], len, lambda x, value: x.__setitem__(slice(None), [0] * int(value))


def in_a_set():
    return {1.0}, sum, lambda x, value: (x.clear(), x.add(value))


def as_a_rate():
    optimizer = flow.optim.SGD([nn.Parameter(flow.ones(1))], lr=1.0)
    factor = [1.0]
    scheduler = flow.optim.lr_scheduler.LambdaLR(optimizer, lambda _: factor[0])

    def write(_, value):
        factor[0] = value
        optimizer.step(), scheduler.step()

    return scheduler, lambda x: x.get_last_lr()[0], write


def in_a_context():
    return contextvars.ContextVar("w"), lambda x: x.get(1.0), lambda x, value: x.set(value)


def in_the_environment():
    os.environ.pop("W_OF_A_TEST", None)

    def write(_, value):
        os.environ["W_OF_A_TEST"] = str(value)

    return Plain(), lambda _: float(os.getenv("W_OF_A_TEST", "1")), write


def as_a_class():
    kinds = {value: type("Kind", (), {"w": value}) for value in (1.0, 2.0, 3.0)}
    return kinds[1.0](), lambda x: x.w, lambda x, value: setattr(x, "__class__", kinds[value])


def as_a_method():
    kind = type("Kind", (), {"get": lambda self: 1.0})
    return kind(), lambda x: x.get(), lambda x, value: setattr(kind, "get", lambda self: value)


def as_a_default():
    def read(w=1.0):
        return w

    return read, lambda f: f(), lambda f, value: setattr(f, "__defaults__", (value,))


NAME = "w"
PLACES = {
    "attribute": by_attribute(Plain),
    "__float__": by_attribute(Plain, float),
    "__init__": by_attribute(Plain, lambda x: type("Copy", (Plain,), {})(x.w).w),
    "computed name": by_attribute(Plain, lambda x: getattr(x, f"{NAME}")),
    "attrgetter": by_attribute(Plain, operator.attrgetter("w")),
    "format": by_attribute(Plain, lambda x: float("{0.w}".format(x))),  # noqa: UP030, UP032
    "vars": by_attribute(lambda: argparse.Namespace(w=1.0), lambda x: keywords(**vars(x))),
    "copy": by_attribute(Plain, lambda x: copy.copy(x).w),
    "deepcopy": by_attribute(Slotted, lambda x: copy.deepcopy(x).w),
    "asdict": by_attribute(Record, lambda x: sum(dataclasses.asdict(x).values())),
    "replace": by_attribute(Record, lambda x: dataclasses.replace(x).w),
    "absent at first": by_attribute(lambda: type("Bare", (), {})(), lambda x: getattr(x, "w", 1.0)),
    "slots": by_attribute(Slotted),
    "namespace": by_attribute(lambda: types.SimpleNamespace(w=1.0)),
    "renamed": by_attribute(Renaming, lambda x: x.alias),
    "attribute dict": by_attribute(lambda: AttributeDict(w=1.0)),
    "of a class": by_attribute(a_class),
    "of a function": by_attribute(lambda: with_w(lambda: None)),
    "of a Python module": by_attribute(lambda: with_w(types.ModuleType("settings"))),
    "of a layer": by_attribute(lambda: with_w(nn.ReLU())),
    "of a parameter": by_attribute(lambda: with_w(nn.Parameter(flow.ones(1)))),
    "new on a tensor": by_attribute(lambda: flow.ones(1), lambda x: getattr(x, "w", 1.0)),
    "of a thread": by_attribute(lambda: with_w(threading.local())),
    "dict": by_item(lambda: {"w": 1.0}, "w"),
    "dict.get": by_item(dict, "w", lambda x: x.get("w", 1.0)),
    "list": by_item(lambda: [1.0], 0),
    "deque": by_item(lambda: collections.deque([1.0]), 0),
    "UserDict": by_item(lambda: collections.UserDict(w=1.0), "w"),
    "ChainMap": by_item(lambda: collections.ChainMap({}, {"w": 1.0}), "w"),
    "ndarray": by_item(lambda: np.ones(2), 0, lambda x: float(x[0])),
    "strided ndarray": by_item(lambda: np.ones(4)[::2], 1, lambda x: float(x[1])),
    "array": by_item(lambda: array("d", [1.0]), 0),
    "global": in_globals("def read(): return W"),
    "globals()": in_globals("def read(): return globals()['w'.upper()]"),
    "global in a comprehension": in_globals("def read(): return sum(W for _ in [0])"),
    **{
        place.__name__: place
        for place in (
            inherited, in_a_closure, imported, as_a_key, as_an_order, as_a_length, in_a_set,
            as_a_rate, in_a_context, in_the_environment, as_a_class, as_a_method, as_a_default,
        )
    },
}  # fmt: skip


def by_weak_reference(x):
    return weakref.ref(KEPT.setdefault(id(x), Plain(x))), lambda holder: holder().w


def as_a_key_object(x):
    return {Plain(x): 0}, lambda holder: next(iter(holder)).w


KEPT = {}
HOLDERS = [
    lambda x: ([0, x], lambda holder: holder[1]),
    lambda x: ((x,), lambda holder: holder[0]),
    lambda x: ({"k": x}, lambda holder: holder["k"]),
    lambda x: ({"k": x}.values(), lambda holder: next(iter(holder))),
    lambda x: (types.MappingProxyType({"k": x}), lambda holder: holder["k"]),
    lambda x: (collections.deque([x]), lambda holder: holder[0]),
    lambda x: (Plain(x), lambda holder: holder.w),
    lambda x: (Slotted(x), lambda holder: holder.w),
    lambda x: (Record(x), lambda holder: holder.w),
    lambda x: (lambda: x, lambda holder: holder()),
    lambda x: (lambda x=x: x, lambda holder: holder()),
    lambda x: (functools.partial(keywords, w=x), lambda holder: holder()),
    lambda x: (functools.lru_cache(2)(lambda: x), lambda holder: holder()),
    lambda x: ([x].__getitem__, lambda holder: holder(0)),
    lambda x: (Plain(x).__float__, lambda holder: holder()),
    lambda x: (type("Holder", (), {"x": property(lambda self: x)})(), lambda holder: holder.x),
    lambda x: (frozenset([Plain(x)]), lambda holder: next(iter(holder)).w),
    lambda x: (flow.no_grad()(lambda: x), lambda holder: holder()),
    by_weak_reference,
    as_a_key_object,
]


# Each moment makes a module of a function that gives the number.


def module(forward):
    made = type("Made", (nn.Module,), {"forward": forward})()
    made.weight = nn.Parameter(flow.tensor([1.0, 2.0]))
    return made


def in_forward(number):
    return module(lambda self, x: x * self.weight * number())


def in_a_branch(number):
    return module(lambda self, x: x * self.weight if number() > 1.5 else x - self.weight)


def in_a_custom_backward(number):
    class Reverse(flow.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -number() * gradient)

    return module(lambda self, x: Reverse.apply(x * self.weight))


def in_a_tensor_hook(number):
    def forward(self, x):
        (y := x * self.weight).register_hook(lambda gradient: gradient * number())
        return y + 1

    return module(forward)


def in_a_parameter_hook(number):
    made = module(lambda self, x: x * self.weight)
    made.weight.register_hook(lambda gradient: gradient * number())
    return made


def in_a_forward_hook(number):
    made = module(lambda self, x: x * self.weight)
    made.register_forward_hook(lambda _, args, y: y * number())
    return made


def in_a_generator(number):
    def factors():
        yield number()

    return module(lambda self, x: x * self.weight * sum(factors()))


def in_a_library_s_registry(number):
    scale = functools.singledispatch(lambda x: None)
    scale.register(flow.Tensor, lambda x: x * number())
    return module(lambda self, x: scale(x * self.weight))


MOMENTS = [
    in_forward, in_a_branch, in_a_custom_backward, in_a_tensor_hook, in_a_parameter_hook,
    in_a_forward_hook, in_a_generator, in_a_library_s_registry,
]  # fmt: skip


def eagerly(model):
    def step(x):
        (y := model(x)).sum().backward()
        gradient, model.weight.grad = model.weight.grad, None
        return y, gradient

    return step, None


def compiled(model, **options):
    twin = flow.compile(model, **options)
    return eagerly(twin)[0], twin


def as_a_graph(model):
    graph = nn.Graph.trace(eagerly(model)[0])
    return graph, graph


WAYS = [compiled, functools.partial(compiled, dynamic=False, fullgraph=True), as_a_graph]


def run(place, seed, way):
    rng = random.Random(f"{place} {seed}")
    thing, read, write = PLACES[place]()
    root, openers = thing, []
    for _ in range(rng.randrange(3)):
        root, opener = rng.choice(HOLDERS)(root)
        openers.insert(0, opener)

    def number():
        return read(functools.reduce(lambda holder, opener: opener(holder), openers, root))

    step, lazy = way(rng.choice(MOMENTS)(number))
    results = []
    for value in [*[None] * 4, *(rng.choice([None, 1.0, 2.0, 3.0]) for _ in range(6)), 3.0, 2.0]:
        if value:
            write(thing, value)
        results.append([y.tolist() for y in step(flow.tensor([1.0, -3.0]))])
    return results, lazy


@pytest.mark.filterwarnings("error", "ignore:.* at every call")
@pytest.mark.parametrize("place", PLACES)
def test_lazy_equals_eager(place, monkeypatch):
    monkeypatch.setenv("W_OF_A_TEST", "1")
    for seed in range(int(os.environ.get("MINIFLOW_TEST_SEEDS", 6))):
        actual, lazy = run(place, seed, WAYS[seed % 3])
        assert actual == run(place, seed, eagerly)[0], seed
        traces, eager_calls = counts(lazy)
        assert 0 < traces + eager_calls < len(actual), f"{seed}: nothing was replayed"


def opened(path):
    with open(path) as file:
        return len(file.read())


UNWATCHABLE = {
    "over 4096 items": (lambda: [1.0] * 5000, lambda x: x[0]),
    "a ndarray": (lambda: np.ones(5000), lambda x: float(x[0])),
    r"time\(\)": (lambda: None, lambda _: min(time.time(), 1)),
    r"open\(\)": (lambda: os.devnull, opened),
    r"Path.open|Path.read": (lambda: Path(os.devnull), lambda path: len(path.read_bytes())),
}


@pytest.mark.parametrize("name", UNWATCHABLE)
def test_what_cannot_be_watched_is_named_once(name):
    make, read = UNWATCHABLE[name]
    holder = Plain(make())
    step = flow.compile(lambda x: x * read(holder.w), dynamic=False)
    with pytest.warns(UserWarning, match=f"cannot watch.*({name})") as found:
        for size in (1, 2, 1):
            step(flow.ones(size))
    assert len(found) == 1 and found[0].filename == __file__


def test_what_the_code_never_uses_costs_no_trace_and_no_warning():
    class Trainer:
        def __init__(self):
            self.steps, self.data, self.batches, self.w = 0, [0] * 5000, iter(range(9)), 2.0

        def loss(self, x):
            return x * getattr(self, NAME)

    trainer = Trainer()
    loss = flow.compile(trainer.loss)
    with warnings.catch_warnings(action="error"):
        for _ in trainer.batches:
            trainer.steps += 1
            assert loss(flow.ones(())).item() == 2
    assert counts(loss) == (1, 0) and "__getattribute__" not in vars(Trainer)


def test_an_iterator_advances_at_every_call():
    numbers = iter(range(9))
    step = flow.compile(lambda x: x * next(numbers))
    assert [step(flow.ones(())).item() for _ in range(4)] == [0, 1, 2, 3]


def test_an_object_that_a_cached_function_makes_during_the_trace_is_watched():
    settings = functools.cache(Plain)
    step = flow.compile(lambda x: x * settings().w)
    assert step(flow.ones(())).item() == 1
    settings().w = 2.0
    assert step(flow.ones(())).item() == 2
    settings.cache_clear()
    assert step(flow.ones(())).item() == 1


def test_a_profiler_of_python_goes_on_through_a_trace():
    events = []
    sys.setprofile(hook := lambda frame, *_: events.append(frame.f_code.co_name))
    try:
        flow.compile(lambda x: x * keywords(2))(flow.ones(1))
        after = sys.getprofile()
    finally:
        sys.setprofile(None)
    assert after is hook and "keywords" in events


def test_an_object_that_is_replaced_by_a_copy_of_itself_costs_no_trace():
    holder = Plain(Plain([2.0]))

    @flow.compile
    def step(x):
        holder.w = Plain(list(holder.w.w))
        return x * holder.w.w[0]

    assert [step(flow.ones(())).item() for _ in range(3)] == [2] * 3 and counts(step) == (1, 0)
    holder.w.w[0] = 3.0
    assert step(flow.ones(())).item() == 3


@pytest.mark.parametrize("reads_a_value", [False, True])
def test_a_module_that_is_first_imported_during_a_trace(reads_a_value, tmp_path, monkeypatch):
    (tmp_path / "late").mkdir()
    (tmp_path / "late/__init__.py").write_text("REGISTRY = {}")
    (tmp_path / "late/part.py").write_text(
        "import late, miniflow\n"
        "ONE, W = miniflow.ones(()), 2\n"
        "def scale(x): return x * ONE * W\n"
        "late.REGISTRY['scale'] = scale(ONE).item()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    late = importlib.import_module("late")

    @flow.compile
    def step(x):
        registry = late.REGISTRY
        from late.part import scale

        y = scale(x) + len(registry)
        return y + 0 * y.item() if reads_a_value else y

    try:
        assert [step(flow.ones(())).item() for _ in range(2)] == [3, 3]
        assert counts(step) == ((0, 2) if reads_a_value else (1, 0))
        late.part.W = 4
        assert step(flow.ones(())).item() == 5 and late.REGISTRY == {"scale": 2}
    finally:
        del sys.modules["late"], sys.modules["late.part"]


@pytest.mark.filterwarnings("error")
def test_the_engine_s_own_files_and_variables_are_no_state(monkeypatch):
    """On a GPU, a trace may compile a kernel through the cache on disk."""
    monkeypatch.delenv("MINIFLOW_CACHE_DIR", raising=False)
    read, path_of = disk_cache.read_cached, disk_cache.cached_path
    step = flow.compile(lambda x: read(path_of("nothing")) or x + 1)
    step(flow.ones(1))
    monkeypatch.setenv("W_OF_A_TEST", "2")
    assert step(flow.ones(1)).item() == 2 and counts(step) == (1, 0)
