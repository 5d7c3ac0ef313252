"""Idioms from people's PyTorch files that take more than one line to show."""

import copy
import pickle
import threading

import numpy as np
import pytest

import miniflow as flow
from miniflow import nn
from miniflow.nn import functional as F
from miniflow.optim.optimizer import Optimizer, required


def test_a_mode_entered_by_hand_stays_on():
    with flow.enable_grad():
        flow.no_grad().__enter__()
        assert not flow.is_grad_enabled()


def test_threads_share_one_context_manager():
    context, entered, left, seen = flow.no_grad(), threading.Event(), threading.Event(), []

    def other():
        with context:
            entered.set()
            left.wait()
            seen.append(flow.is_grad_enabled())

    thread = threading.Thread(target=other)
    with context:
        thread.start()
        entered.wait()
    left.set()
    thread.join()
    assert flow.is_grad_enabled() and seen == [False]


def test_subclasses_of_tensors():
    class Frozen(nn.Parameter):
        def __new__(cls, data, tag):
            return super().__new__(cls, data, requires_grad=False)

    class Tagged(flow.Tensor):
        pass

    assert not Frozen(flow.ones(2), "tag").requires_grad
    assert type(x := Tagged([1, 2])) is Tagged and x.tolist() == [1.0, 2.0]


def test_copies_and_parameters_are_made_inside_a_graph():
    @flow.compile
    def function(x):
        return (
            copy.copy(x) + copy.deepcopy(x) + nn.Parameter(x, False) * flow.compiler.is_compiling()
        )

    assert [function(flow.tensor(value)).item() for value in (1.0, 2.0)] == [3.0, 6.0]
    assert not flow.compiler.is_compiling()


def test_a_gradient_penalty():
    x = flow.autograd.Variable(flow.tensor([3.0]), requires_grad=True)
    (slope,) = flow.autograd.grad(x**3, x, flow.ones(1), create_graph=True, only_inputs=True)
    slope.backward()
    assert x.grad.item() == 18 and isinstance(x, flow.autograd.Variable)
    del x.grad
    assert x.grad is None


def test_a_step_inside_backward():
    p, seen = nn.Parameter(flow.ones(1)), []
    with p.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.item())):
        (p * 2 + p).backward()
        p.backward()
    p.backward()
    assert seen == [3, 4]


def test_a_required_setting():
    p = nn.Parameter(flow.ones(1))
    assert Optimizer([{"params": p, "lr": 2}], {"lr": required}).param_groups[0]["lr"] == 2
    with pytest.raises(ValueError, match="lr"):
        Optimizer([p], {"lr": required})


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.int64])
def test_a_mapped_file_of_tokens(dtype):
    tokens = np.frombuffer(np.array([1, 65535], dtype).tobytes(), dtype)
    with pytest.warns(UserWarning, match="copied"):
        x = flow.from_numpy(tokens)
    assert x.dtype is flow.int64 and x.tolist() == [1, 65535]
    assert flow.as_tensor(tokens.copy()).equal(x)


def test_out_is_written_in_a_graph_and_never_resized():
    total = flow.zeros(2)
    step = flow.compile(lambda x: flow.add(total, x, out=total))
    for _ in range(3):
        step(flow.ones(2))
    with pytest.raises(RuntimeError, match="does not fit"):
        flow.ones(3, out=total)
    assert total.tolist() == [3, 3] and pickle.loads(pickle.dumps(flow.tanh)) is flow.tanh


def test_gumbel_softmax_draws_by_the_probabilities():
    flow.manual_seed(0)
    logits = flow.tensor([0.2, 0.8]).log().requires_grad_()
    draws = flow.jit.script(F.gumbel_softmax)(logits.expand(4000, 2), hard=True)
    assert draws.unique().tolist() == [0, 1] and abs(draws[:, 0].mean().item() - 0.2) < 0.02
    draws[:, 0].sum().backward()
    assert logits.grad[0] > 0 > logits.grad[1]


def test_categorical_draws_by_the_probabilities_in_both_modes():
    def draw(logits):
        return flow.distributions.Categorical(logits=logits).sample([4000])

    logits = flow.tensor([[0.2, 0, 0.8], [0.5, 0.5, 0]]).log()
    for function in (draw, flow.compile(draw, backend="inductor")):
        flow.manual_seed(0)
        shares = F.one_hot(function(logits), 3).float().mean(0)
        assert (shares - logits.exp()).abs().max() < 0.02 and shares[0, 1] == shares[1, 2] == 0


@pytest.mark.parametrize(
    ("name", "values"),
    [("probs", [-1, 2]), ("probs", [0, 0]), ("logits", [np.nan, 0]), ("logits", [-np.inf] * 2)],
)
def test_categorical_refuses_what_is_no_distribution(name, values):
    with pytest.raises(ValueError, match=name):
        flow.distributions.Categorical(**{name: flow.tensor(values, dtype=flow.float32)})


def test_a_class_is_a_whole_number():
    choice = flow.distributions.Categorical(flow.tensor([1.0, 3.0]))
    assert choice.log_prob(flow.tensor(1.0)).exp().item() == pytest.approx(0.75)
    for value in (0.5, np.nan):
        with pytest.raises(ValueError, match="whole number"):
            choice.log_prob(flow.tensor(value))


@pytest.mark.parametrize("transposed", [(False, True), (True, False), (True, True)])
def test_matmul_with_oneflows_options(transposed):
    a, b = np.random.default_rng(0).standard_normal((2, 2, 3, 3))
    left, right = (x.swapaxes(1, 2) if flag else x for x, flag in zip((a, b), transposed))
    product = flow.matmul(flow.tensor(a), flow.tensor(b), *transposed, alpha=0.5)
    np.testing.assert_allclose(product.numpy(), 0.5 * left @ right)


def test_fold_adds_where_patches_overlap():
    patches = nn.Unfold(2, padding=(0, 1))(flow.ones(1, 3, 2))
    assert nn.Fold((3, 2), 2, padding=(0, 1))(patches).tolist() == [[[2, 2], [4, 4], [2, 2]]]
    with pytest.raises(ValueError, match=r"channels \* 4, 2"):
        F.fold(patches, (3, 2), 2)


def test_a_layer_that_is_written_for_torchscript():
    class Layer(nn.Module):
        width: flow.jit.Final[int] = 2

        @flow.jit.ignore
        @flow.jit.ignore(drop=True)
        def forward(self, x):
            flow._assert(len(x) == self.width, "wrong width")
            with flow.backends.cuda.sdp_kernel(enable_math=False):
                return flow.jit.annotate(flow.Tensor, nn.ZeroPad1d((1, 0))(x))

    assert Layer()(flow.ones(2)).tolist() == [0, 1, 1]
    with pytest.raises(AssertionError, match="wrong width"):
        Layer()(flow.ones(3))


def test_settings_that_cannot_be_honoured_are_refused():
    with pytest.raises(ValueError, match="backend"):
        flow.compile(flow.tanh, backend=lambda graph, inputs: graph)
    (config := nn.Graph().config).enable_multi_tensor_update()
    with pytest.raises(ValueError, match="always on"):
        config.enable_multi_tensor_update(False)
