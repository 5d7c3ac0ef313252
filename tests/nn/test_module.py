"""The Module protocol and the containers."""

import copy
import gc
import pickle
import weakref
from collections import OrderedDict

import numpy as np
import pytest
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(5, 3)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.tokens.weight
        self.register_buffer("scale", flow.ones(3))
        self.register_buffer("count", flow.tensor(7))
        self.register_buffer("cache", flow.zeros(2), persistent=False)
        self.plain = flow.ones(1)

    def forward(self, ids):
        return self.head(self.tokens(ids) * self.scale)


def names(pairs):
    return [name for name, _ in pairs]


def snapshot(module):
    return {key: to_numpy(value) for key, value in module.state_dict().items()}


def test_members_are_listed_once_and_saved_under_every_name():
    model = Tied()
    assert names(model.named_parameters()) == ["tokens.weight"]
    assert len(list(model.named_parameters(remove_duplicate=False))) == 2
    assert names(model.named_buffers()) == ["scale", "count", "cache"]
    assert names(model.named_modules(prefix="m")) == ["m", "m.tokens", "m.head"]
    assert list(model.state_dict()) == ["scale", "count", "tokens.weight", "head.weight"]
    assert model.get_parameter("head.weight") is model.tokens.weight
    assert model.get_buffer("scale") is model.scale
    assert model.get_submodule("") is model


def test_tied_gradients_add(device):
    tied = Tied().to(device)
    apart = copy.deepcopy(tied)
    apart.head.weight = nn.Parameter(apart.head.weight.detach().clone())
    for model in tied, apart:
        model(flow.tensor([1, 1, 4], device=device)).square().sum().backward()
    assert_close(tied.head.weight.grad, to_numpy(apart.head.weight.grad + apart.tokens.weight.grad))


def test_to_keeps_parameter_objects_and_spares_integers(device):
    model = Tied()
    weight = model.head.weight
    model(flow.tensor([1])).sum().backward()
    assert model.to(device, flow.float64) is model
    assert model.tokens.weight is model.head.weight is weight
    for x in weight, weight.grad, model.scale, model.cache:
        assert (x.dtype, x.device.type) == (flow.float64, device)
    assert weight.is_leaf and weight.requires_grad
    assert (model.count.dtype, model.count.device.type) == (flow.int64, device)
    assert (model.plain.dtype, model.plain.device.type) == (flow.float32, "cpu")
    assert "cache" not in model.half().state_dict()
    with pytest.raises(TypeError, match="floating"):
        model.to(flow.int32)


def test_deepcopy_keeps_ties_and_shares_nothing(device):
    model = Tied().to(device).eval()
    model.head.weight.no_decay, model.head.marked = True, [1]
    model.tokens.requires_grad_(False)
    before, clone = snapshot(model), copy.deepcopy(model)
    assert clone.head.weight is clone.tokens.weight is clone.head._parameters["weight"]
    assert type(clone.head.weight) is nn.Parameter and not clone.head.weight.requires_grad
    assert clone.head.weight.no_decay and clone.head.marked == [1] and not clone.training
    np.testing.assert_equal(snapshot(clone), before)
    for value in clone.state_dict().values():
        value.zero_()
    clone.head.weight = None
    np.testing.assert_equal(snapshot(model), before)


def test_a_shallow_copy_shares_tensors():
    layer = nn.Linear(2, 2)
    clone = copy.copy(layer)
    clone.bias = None
    assert clone.weight is layer.weight and layer.bias is not None


def test_parameters_pickle_and_modules_do_not():
    layer = nn.Linear(2, 2)
    loaded = pickle.loads(pickle.dumps(layer.weight))
    assert type(loaded) is nn.Parameter and loaded.requires_grad
    assert loaded.tolist() == layer.weight.tolist()
    with pytest.raises(TypeError, match=r"whole Module.*state_dict"):
        pickle.dumps(layer)


def test_a_dropped_model_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        model = Tied()
        model.load_state_dict(model.state_dict())
        weight = weakref.ref(model.head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_members_can_be_replaced_removed_and_change_kind():
    model = Tied()
    model.tokens.weight = nn.Parameter(model.tokens.weight[:2])
    assert model.tokens.weight.is_leaf and model.tokens.weight.shape == (2, 3)
    model.head, model.cache, model.plain = None, flow.ones(4), nn.Parameter(flow.ones(1))
    model.extra = nn.Buffer(flow.ones(1), persistent=False)
    del model.scale
    assert not hasattr(model, "scale")
    assert list(model.state_dict()) == ["plain", "count", "tokens.weight"]
    assert names(model.named_buffers()) == ["count", "cache", "extra"]
    assert names(model.named_children()) == ["tokens"]


def test_editing_the_member_dicts_edits_the_attributes():
    layer = nn.Linear(2, 2)
    layer._parameters["weight"] = replacement = flow.ones(2, 2)
    assert layer.weight is replacement
    layer._parameters.pop("bias")
    assert not hasattr(layer, "bias")
    layer._modules = {"child": (child := nn.ReLU())}
    assert layer.child is child


def test_a_wrapper_can_forward_attributes():
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.inner, name)

    assert copy.deepcopy(Wrapper(nn.Linear(2, 3))).out_features == 3


def test_bad_members_are_refused():
    model = Tied()
    with pytest.raises(TypeError, match="Parameter or None"):
        model.head.weight = flow.ones(5, 3)
    with pytest.raises(TypeError, match="Module or None"):
        model.head = 3
    with pytest.raises(TypeError, match="Tensor or None"):
        model.scale = 1.0
    for name in "a.b", "", "plain", "forward":
        with pytest.raises(KeyError):
            model.register_buffer(name, flow.ones(1))
    with pytest.raises(AttributeError, match=r"before Module.__init__"):
        object.__new__(Tied).child = model
    with pytest.raises(NotImplementedError, match="forward"):
        nn.Module()()


def test_a_missing_attribute_names_its_cause():
    class Careless(nn.Module):
        def __init__(self):
            pass

    class Broken(nn.Module):
        width = property(lambda self: self.misspelled)

    for use in (lambda m: m(), lambda m: m.state_dict(), lambda m: setattr(m, "a", nn.ReLU())):
        with pytest.raises(AttributeError, match=r"Careless.__init__ must call super\(\)"):
            use(Careless())
    with pytest.raises(AttributeError, match="the property of that name raised"):
        _ = Broken().width


def test_apply_visits_children_first_and_train_reaches_all():
    model, seen = nn.Sequential(Tied()), []
    model.eval().apply(lambda module: seen.append((type(module), module.training)))
    assert seen == [(kind, False) for kind in (nn.Embedding, nn.Linear, Tied, nn.Sequential)]


def test_zero_grad():
    layer = nn.Linear(2, 1)
    layer(flow.ones(2)).backward()
    layer.zero_grad(set_to_none=False)
    assert layer.weight.grad.tolist() == [[0, 0]]
    layer.zero_grad()
    assert layer.weight.grad is None


def test_loading_copies_into_the_same_memory(device):
    model, values = Tied().to(device), snapshot(Tied())
    live = model.state_dict()["head.weight"]
    assert not any(model.load_state_dict(values))
    assert_close(live, values["head.weight"])
    assert model.head.weight is model.tokens.weight and live.dtype is flow.float32


def test_loading_with_assign_takes_the_tensors():
    model, values = Tied(), Tied().double().state_dict()
    model.load_state_dict(values, assign=True)
    assert model.head.weight.data_ptr() == values["head.weight"].data_ptr()
    assert model.head.weight is not model.tokens.weight and model.head.weight.requires_grad
    assert model.scale is values["scale"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda values: values.pop("head.weight"), 'Missing key.*"head.weight"'),
        (lambda values: values.update({"head.bias": flow.ones(5)}), 'Unexpected.*"head.bias"'),
        (lambda values: values.update({"tail.x": flow.ones(5)}), 'Unexpected.*"tail.x"'),
        (lambda values: values.update(model={}), "pass only the model's entry.*strict=False"),
        (lambda values: values.update(cache=flow.ones(2)), 'Unexpected.*"cache"'),
        (lambda values: values.update({"head.weight": flow.ones(3)}), r"\(5, 3\), .* has \(3,\)"),
        (lambda values: values.update({"head.weight": "text"}), "head.weight must be a tensor"),
    ],
)
def test_a_failed_load_changes_nothing(edit, message):
    model, values = Tied(), Tied().state_dict()
    before = snapshot(model)
    edit(values)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(values)
    np.testing.assert_equal(snapshot(model), before)


def test_a_lenient_load_reports_the_keys():
    layer = nn.Linear(1, 1)
    keys = layer.load_state_dict({"bias": flow.tensor([3.0]), "other": 1}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["weight"], ["other"])
    assert layer.bias.item() == 3


def test_state_dict_hooks_rename_and_excuse_keys():
    def save(module, values, prefix, metadata):
        values[prefix + "w"] = values.pop(prefix + "weight")
        del values[prefix + "bias"]

    def load(values, prefix, *rest):
        values[prefix + "weight"] = values.pop(prefix + "w")

    source, target = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    source[0].register_state_dict_post_hook(save)
    target[0]._register_load_state_dict_pre_hook(load)
    target.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.remove("0.bias"))
    target.load_state_dict(values := source.state_dict())
    assert list(values) == ["0.w"]
    assert target[0].weight.tolist() == source[0].weight.tolist()


def test_extra_state():
    class Noted(nn.Module):
        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    source, target = Noted(), Noted()
    source.note = {"epoch": 3}
    target.load_state_dict(source.state_dict())
    assert target.note == {"epoch": 3}


def test_forward_hooks_change_arguments_and_results_until_removed():
    layer = nn.Identity()
    handles = [
        layer.register_forward_pre_hook(lambda module, args: args[0] + "a"),
        layer.register_forward_pre_hook(
            lambda module, args, kwargs: ((), {"input": args[0] + "b"}), with_kwargs=True
        ),
        layer.register_forward_hook(lambda module, args, y: y + "d"),
        layer.register_forward_hook(lambda module, args, y: y + "c", prepend=True),
        layer.register_forward_hook(lambda module, args, y: None),
    ]
    clone = copy.deepcopy(layer)
    assert layer("") == "abcd"
    for handle in handles:
        handle.remove()
    assert (layer(""), clone("")) == ("", "abcd")


def test_a_forward_hook_can_ask_to_run_after_an_error():
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda *_: seen.append("usual"))
    layer.register_forward_hook(lambda *_: seen.append("always"), always_call=True)
    with pytest.raises(RuntimeError):
        layer(flow.ones(1, 3))
    assert seen == ["always"]


def test_backward_hooks_see_and_change_gradients(device):
    class Both(nn.Module):
        def forward(self, a, factor, b):
            return a * factor, a * b

    def after(module, grad_input, grad_output):
        seen.extend([None if g is None else g.item() for g in grad_input + grad_output])
        return grad_input[0], None, -grad_input[2]

    layer, seen = Both(), []
    layer.register_full_backward_pre_hook(lambda module, grads: (10 * grads[0], grads[1]))
    layer.register_full_backward_hook(after)
    a, b = (flow.tensor(x, device=device, requires_grad=True) for x in (2.0, 3.0))
    sum(layer(a, 5, b)).backward()
    assert seen == [53, None, 2, 10, 1]
    assert (a.grad.item(), b.grad.item()) == (53, -2)


def test_a_backward_hook_runs_when_no_input_needs_a_gradient():
    layer, seen = nn.Linear(2, 1), []
    layer.register_full_backward_hook(lambda module, *grads: seen.extend(grads))
    (3 * layer(flow.ones(2))).backward()
    assert seen[0] == (None,) and seen[1][0].tolist() == [3]


def test_sequential():
    a, b, c = nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1)
    chain = nn.Sequential(OrderedDict(first=a, second=b)).append(c)
    x = flow.randn(4, 2)
    assert chain(x).tolist() == c(b(a(x))).tolist()
    assert chain.first is chain[0] is chain[-3] is a
    assert names(chain[1:].named_children()) == ["second", "2"]
    with pytest.raises(IndexError):
        chain[3]


def test_module_list_keeps_its_numbering():
    a, b, c = (nn.Linear(1, 1, bias=False) for _ in range(3))
    layers = nn.ModuleList([a])
    layers += [c]
    layers.insert(1, b)
    assert list(layers) == list(reversed(layers))[::-1] == [a, b, c]
    assert layers.pop(0) is a
    assert list(layers.state_dict()) == ["0.weight", "1.weight"]
    assert type(layers[1:] + layers) is nn.ModuleList and not hasattr(layers, "2")
    with pytest.raises(TypeError, match="Module"):
        layers.append(flow.relu)


def test_dicts_and_parameter_containers():
    model = nn.ModuleDict({"list": nn.ParameterList([flow.ones(2)]), "gone": nn.ReLU()})
    model["dict"] = nn.ParameterDict({"a": nn.Parameter(flow.ones(1))})
    del model["gone"]
    assert list(model) == ["list", "dict"] and "gone" not in model
    assert names(model.named_parameters()) == ["list.0", "dict.a"]
    assert type(model.list[0]) is nn.Parameter and model.dict.a is model["dict"]["a"]


def test_repr():
    model = nn.Sequential(nn.ModuleList([nn.Linear(2, 3), nn.Linear(2, 3), nn.ReLU(True)]))
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): ModuleList(",
        "    (0-1): 2 x Linear(in_features=2, out_features=3, bias=True)",
        "    (2): ReLU(inplace=True)",
        "  )",
        ")",
    ]


def test_what_is_left_out_is_refused_by_name():
    with pytest.raises(AttributeError, match=r"LSTM.*not supported"):
        nn.LSTM(2, 2)
    with pytest.raises(NotImplementedError, match="sparse"):
        nn.Embedding(2, 2, sparse=True)
