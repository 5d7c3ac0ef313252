"""What a traced function reads from Python, and assigns to it, behaves as in eager mode."""

import collections
import copy
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow.core.pytree import tree_leaves
from miniflow.lazy.function import LazyFunction

nn = flow.nn
FACTOR = 1


def module(forward, **attributes):
    made = type("Made", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


class Cache:
    window = 9

    def __init__(self):
        self.keys, self.unread = [], 0

    def update(self, x):
        self.keys[:] = [flow.cat([*self.keys, x])[-self.window :]]
        return self.keys[0]


def list_argument(wrap, new):
    def step(x, cache):
        cache.append(x * 2)
        return sum(cache), cache

    step, cache = wrap(step), []
    return [step(new(), cache)[0] for _ in range(2)], step(new(), cache)[1] is cache, cache


def dict_argument(wrap, new):
    step, state = wrap(lambda x, state: state.update(h=state["h"] + x)), {"h": new()}
    return [step(new(), state) for _ in range(3)], state


@dataclasses.dataclass
class State:
    h: object


def dataclasses_passed_and_held(wrap, new):
    def forward(self, x, state):
        state.h, self.state = state.h + x, State(self.state.h * x)
        return state, self.state.h

    step, state = wrap(module(forward, state=State(new()))), State(new())
    return [(y is state, y.h, h) for y, h in (step(new(), state) for _ in range(3))]


def gradients_from_outside(wrap, new):
    model = module(None, weight=nn.Parameter(new()))
    clip, results = wrap(lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1)), []
    for _ in range(3):
        model.weight.grad = new()
        results += [clip(), model.weight.grad]
    return results


def object_made_inside_and_passed_back(wrap, new):
    def step(x, cache=None):
        cache = cache or Cache()
        return cache.update(x).sum(), cache

    step = wrap(step)
    caches = [step(new())[1] for _ in range(2)]
    return [step(new(), cache)[0] for cache in caches], [cache.keys for cache in caches]


def object_in_a_module(wrap, new):
    cache = Cache()
    step, results = wrap(module(lambda self, x: self.cache.update(x) * 1, cache=cache)), []
    for i in range(6):
        cache.unread += 1
        results.append(step(new()))
        if i == 0:
            cache.window = 2
    return results


def recurrent_state(wrap, new):
    def forward(self, x):
        self.state = (self.state[0] + x, [self.state[1][0] * x])
        return self.state[0] + self.state[1][0]

    start = (new(), [new()])
    step = wrap(module(forward, state=start))
    return [(step(new()), step.state) for _ in range(4)], start


def auxiliary_loss(wrap, new):
    def forward(self, x):
        self.losses = {"balance": (self.weight * x).square().sum()}
        return self.weight + x

    step = wrap(module(forward, weight=nn.Parameter(new())))
    for _ in range(4):
        (step(new()).sum() + step.losses["balance"]).backward()
    return step.weight.grad


def first_call_flag(wrap, new):
    def forward(self, x):
        if not self.ready:
            self.ready, _ = True, self.mean.copy_(x)
        return x - self.mean

    step = wrap(module(forward, ready=False, mean=new()))
    return [step(new()) for _ in range(4)]


def variables(wrap, new):
    global FACTOR
    FACTOR, offset, config = 1, new(), types.SimpleNamespace(power=1)
    step = wrap(lambda x: x**config.power * FACTOR + offset)
    results = [step(new())]
    FACTOR = 2
    results.append(step(new()))
    offset = new()
    results.append(step(new()))
    config.power = 2
    return results, step(new()), step(new())


def hook_that_keeps_an_activation(wrap, new):
    inner, kept = nn.Tanh(), {}
    inner.register_forward_hook(lambda _, args, y: kept.update(y=y))
    step = wrap(nn.Sequential(inner))
    return [(step(new()), kept["y"]) for _ in range(4)]


def optimizer_step_alone(wrap, new):
    weight = nn.Parameter(new())
    step = wrap(flow.optim.Adam([weight], lr=0.1).step)
    for _ in range(4):
        weight.grad = new()
        step()
    return weight


def scheduler_inside(wrap, new):
    weight = nn.Parameter(new())
    optimizer = flow.optim.SGD([weight], lr=0.1)
    scheduler = flow.optim.lr_scheduler.StepLR(optimizer, 2)

    @wrap
    def step(x):
        (weight * x).sum().backward()
        optimizer.step()
        scheduler.step()

    return [step(new()) for _ in range(4)], weight


def class_attributes_slots_and_defaults(wrap, new):
    class Config:
        factor = 1

    @dataclasses.dataclass(slots=True)
    class Slotted:
        factor: int
        total: object

    slotted, table = Slotted(1, new()), collections.UserDict(factor=1)

    @wrap
    def step(x, table=table):
        slotted.total = slotted.total + x * Config.factor * slotted.factor * table["factor"]

    for change in (
        lambda: None,
        lambda: setattr(Config, "factor", 2),
        lambda: setattr(slotted, "factor", 3),
        lambda: table.update(factor=5),
    ):
        change(), step(new()), step(new())
    return slotted.total


def sets_deques_and_arrays(wrap, new):
    flags, recent, array = set(), collections.deque([1], 1), np.ones(2, np.float32)
    step = wrap(lambda x: x * x.new_tensor(array) * recent[0] + len(flags))
    changes = (lambda: None, lambda: flags.add(1), lambda: recent.append(2), lambda: array.fill(3))
    return [(change(), step(new()), step(new())) for change in changes]


def random_numbers_from_python(wrap, new):
    random.seed(0), np.random.seed(0)
    rng = np.random.default_rng(0)
    draws = (lambda x: x * random.random(), lambda x: x * np.random.rand())
    steps = map(wrap, (*draws, lambda x: x * rng.uniform()))
    return [step(new()) for step in steps for _ in range(2)]


def state_that_only_other_code_uses(wrap, new):
    random.seed(0)
    step = wrap(module(lambda self, x: x if self.rng else x * random.random(), rng=random.Random()))
    step.seen = set()
    return [(step(new()), random.random(), step.seen.add(step.rng.random())) for _ in range(3)]


def deep_copy(wrap, new):
    step = wrap(lambda x: copy.deepcopy(x).mul_(2) + x)
    return [step(new()) for _ in range(2)]


TRACES = {
    class_attributes_slots_and_defaults: 4,
    sets_deques_and_arrays: 4,
    random_numbers_from_python: 6,
    state_that_only_other_code_uses: 1,
    deep_copy: 1,
    list_argument: 3,
    dict_argument: 1,
    dataclasses_passed_and_held: 1,
    gradients_from_outside: 1,
    object_made_inside_and_passed_back: 3,
    object_in_a_module: 2,
    recurrent_state: 1,
    auxiliary_loss: 2,
    first_call_flag: 2,
    variables: 4,
    hook_that_keeps_an_activation: 2,
    optimizer_step_alone: 1,
    scheduler_inside: 4,
}


@pytest.mark.parametrize("dynamic", [False, None])
@pytest.mark.parametrize("story", TRACES)
def test_as_in_eager_mode(story, dynamic, device, monkeypatch):
    traces, compile_once = [], LazyFunction._compile
    monkeypatch.setattr(LazyFunction, "_compile", lambda *a: traces.append(1) or compile_once(*a))

    def run(wrap):
        flow.manual_seed(0)
        return tree_leaves(story(wrap, lambda: flow.randn(2, device=device)))

    lazy, eager = run(flow.compile(dynamic=dynamic, fullgraph=True)), run(lambda function: function)
    for actual, expected in zip(lazy, eager, strict=True):
        if isinstance(expected, flow.Tensor):
            assert_close(actual, to_numpy(expected), roundings=10)
        else:
            assert actual == expected
    assert dynamic is None or len(traces) == TRACES[story]


def test_counts_go_on_as_in_eager_mode():
    count, counts = 0, {"calls": 0}

    def forward(self, x):
        nonlocal count
        count += 1
        counts["calls"] += 1
        self.calls += 1
        self.again = self.again + 1
        return x

    step = flow.compile(module(forward, calls=0, again=0))
    for size in (1, 2, 1, 2, 2):
        step(flow.ones(size))
    assert count == counts["calls"] == step.calls == step.again == 5


def test_a_log_that_is_never_read_is_like_print():
    log, read = [], []
    logging = flow.compile(lambda x: log.append(len(x)) or x)
    reading = flow.compile(lambda x: read.append(len(x)) or x * len(read))
    with pytest.warns(UserWarning, match="appends to log only while it is traced"):
        found = [(logging(flow.ones(1)).item(), reading(flow.ones(1)).item()) for _ in range(3)]
    assert (log, read, found) == ([1], [1, 1, 1], [(1, 1), (1, 2), (1, 3)])


def test_a_function_made_a_graph_sees_its_variables():
    factor = 1
    graph = nn.Graph.trace(lambda x: x * factor)
    for factor in (2, 3):
        assert graph(flow.ones(1)).item() == factor


def test_a_changed_list_with_two_names_is_refused():
    cache = []
    with pytest.raises(flow.TracingError, match="one way only"):
        flow.compile(lambda given: given.insert(0, 1) or len(cache), fullgraph=True)(cache)
    assert not cache


def test_the_default_dtype_is_seen():
    third = flow.compile(lambda: flow.ones(1) / 3)
    assert third().dtype is flow.float32
    flow.set_default_dtype(flow.float64)
    try:
        assert third().item() == 1 / 3
    finally:
        flow.set_default_dtype(flow.float32)


def test_seeding_inside_a_graph_happens_at_every_call(device):
    def draws(x):
        first = flow.rand_like(x)
        with flow.random.fork_rng():
            flow.manual_seed(5)
            seeded = flow.rand_like(x)
        own = flow.rand(3, device=device, generator=flow.Generator())
        return flow.stack([first, seeded, own, flow.rand_like(x)])

    def run(function):
        flow.manual_seed(1)
        return [function(flow.ones(3, device=device)).tolist() for _ in range(3)]

    assert run(flow.nn.Graph.trace(draws)) == run(draws)
    with pytest.raises(flow.TracingError, match="get_state would give the same answer"):
        flow.nn.Graph.trace(lambda x: x + flow.get_rng_state())(flow.ones(2))


def test_state_at_the_end_of_a_long_chain_of_functions_is_watched():
    """A large library's functions name one another in chains longer than Python's stack."""
    names = {"__name__": "library", "FACTOR": 2}
    links = "".join(f"def f{i}(): return f{i + 1}\n" for i in range(2000))
    exec(f"{links}def f2000(): return FACTOR", names)
    first = names["f0"]

    @flow.compile
    def step(x):
        found = first
        while callable(found):
            found = found()
        return x * found

    assert step(flow.ones(())).item() == 2
    names["FACTOR"] = 3
    assert step(flow.ones(())).item() == 3


def test_state_at_the_end_of_a_long_chain_of_objects_is_watched():
    first = last = types.SimpleNamespace(next=None, factor=2)
    for _ in range(2000):
        first = types.SimpleNamespace(next=first)

    @flow.compile
    def step(x):
        node = first
        while node.next:
            node = node.next
        return x * node.factor

    assert step(flow.ones(())).item() == 2
    last.factor = 3
    assert step(flow.ones(())).item() == 3


@pytest.mark.parametrize("kind", [property, staticmethod, classmethod])
def test_what_any_kind_of_method_reads_is_watched(kind):
    factor = 2
    holder = type("Holder", (), {"member": kind(lambda *owner: factor)})()

    def read():  # the name appears only after the object has been met
        return holder.member if kind is property else holder.member()

    step = flow.compile(lambda x: holder and x * read())
    assert step(flow.ones(())).item() == 2
    factor = 3
    assert step(flow.ones(())).item() == 3


@pytest.mark.parametrize("way", ["setter", "__set__", "__setattr__", "partialmethod"])
def test_what_an_assignment_reads_on_its_way_is_watched(way):
    factor = 2

    def store(owner, x):
        vars(owner)["stored"] = x * factor

    descriptor = type("Descriptor", (), {"__set__": lambda self, owner, x: store(owner, x)})
    members = {
        "setter": {"member": property(fset=store)},
        "__set__": {"member": descriptor()},
        "__setattr__": {"__setattr__": lambda owner, name, x: store(owner, x)},
        "partialmethod": {"member": property(fset=lambda owner, x: owner.put(x))},
    }[way]
    if way == "partialmethod":
        members["put"] = functools.partialmethod(store)
    holder = type("Holder", (), members)()

    @flow.compile
    def step(x):
        holder.member = x
        return holder.stored + 0

    assert [step(flow.ones(())).item() for _ in range(3)] == [2, 2, 2]
    factor = 3
    assert step(flow.ones(())).item() == 3


def test_a_dict_that_makes_its_values_as_they_are_read_is_left_alone():
    class Factories(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

        def values(self):
            raise AssertionError("this would make every one")

    layers = Factories(relu=flow.nn.ReLU)
    run = flow.compile(lambda x: layers["relu"](x))
    assert [run(flow.tensor([x])).item() for x in (-1.0, 2.0)] == [0, 2]
    assert layers.get("relu") is flow.nn.ReLU
