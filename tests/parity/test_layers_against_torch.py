"""Layers beside PyTorch's: names, initial values, and results from the same state dict."""

import inspect

import numpy as np
import pytest
import torch
from harness import assert_close, listed, to_numpy

import miniflow as flow

rng = np.random.default_rng(0)
CASES = []


def floats(*shape):
    return rng.standard_normal(shape)


def layer(source, *inputs, **options):
    """`source` builds the layer from `nn`. Arrays among the arguments become tensors."""
    CASES.append(pytest.param(source, inputs, options, id=f"{len(CASES)}-{source}"))


def layers(listing, *inputs):
    for source in listing.split():
        layer(f"nn.{source}", *inputs)


rows, signal, image = floats(5, 6), floats(3, 4, 11), floats(2, 4, 7, 8)
layers(
    """
    ReLU() ReLU6() LeakyReLU(0.2) ELU(0.5) CELU(0.5) SELU() GELU() GELU('tanh') SiLU() Mish()
    Sigmoid() Tanh() Softplus(2,1) Softsign() LogSigmoid() Hardtanh(-0.5,2) Hardswish()
    Hardsigmoid() PReLU() PReLU(6) GLU() Softmax(0) LogSoftmax(-1) Identity(1) Dropout(0)
    Unflatten(1,(2,3)) Linear(6,400) Linear(6,2,bias=False) LayerNorm(6) LayerNorm((5,6),1e-3)
    LayerNorm(6,bias=False) LayerNorm(6,elementwise_affine=False) RMSNorm(6) RMSNorm(6,1e-2)
    BatchNorm1d(6)
    """,
    rows,
)
layers(
    """
    Conv1d(4,60,3,2,1) Conv1d(4,4,4,padding='same',groups=4)
    Conv1d(4,2,3,padding=2,padding_mode='circular') BatchNorm1d(4,momentum=None) MaxPool1d(3,2,1)
    AvgPool1d(3,2,1,True) AdaptiveAvgPool1d(4) AdaptiveMaxPool1d(3) ZeroPad1d((1,-2))
    ConstantPad1d(2,3.5) ReflectionPad1d((3,1)) ReplicationPad1d(2) Fold((2,12),2)
    """,
    signal,
)
layers(
    """
    Conv2d(4,32,(3,2),(2,1),(1,2),(1,2),2) Conv2d(4,5,2,2,bias=False)
    Conv2d(4,2,3,padding=1,padding_mode='reflect') Conv2d(4,2,3,1,2,padding_mode='replicate')
    BatchNorm2d(4) BatchNorm2d(4,affine=False) BatchNorm2d(4,track_running_stats=False)
    GroupNorm(2,4) GroupNorm(4,4,affine=False) MaxPool2d(3,2,1) MaxPool2d(2,ceil_mode=True)
    MaxPool2d(2,return_indices=True) AvgPool2d(3,2,1,True,False) AvgPool2d(2,divisor_override=3)
    AdaptiveAvgPool2d(1) AdaptiveAvgPool2d((3,None)) AdaptiveMaxPool2d((2,3)) Flatten()
    ZeroPad2d((1,0,2,-1)) ConstantPad2d(1,-2.0) ReflectionPad2d(2) ReplicationPad2d((0,1,2,3))
    Unfold((3,2),(1,2),(1,0),2)
    """,
    image,
)
layer("nn.Fold((7,8),(3,2),(1,2),(1,0),2)", floats(18, 12))
layer("nn.Embedding(90,8,padding_idx=-1)", np.array([[0, 89], [3, 3]]))

chances, classes = rng.uniform(0.1, 0.9, (2, 5, 6)), np.array([0, 5, 2, 2, 1])
layers(
    """
    L1Loss() MSELoss(reduction='sum') HuberLoss(delta=0.5) SmoothL1Loss(beta=2)
    """,
    rows,
    floats(5, 6),
)
layer("nn.CosineSimilarity(0)", rows, floats(1, 6))
layer("nn.BCELoss(fw.ones(6))", *chances)
layer("nn.BCEWithLogitsLoss(pos_weight=fw.ones(6))", rows, chances[0])
layer("nn.KLDivLoss(reduction='batchmean')", rows, chances[0])
layer("nn.KLDivLoss(size_average=False)", rows, chances[0])
layer("nn.NLLLoss(fw.ones(6),ignore_index=2)", rows, classes)
layer("nn.CrossEntropyLoss(ignore_index=2,label_smoothing=0.1)", rows, classes)
layer("nn.CrossEntropyLoss(fw.ones(6),reduce=False)", rows, classes)

query, memory = floats(5, 3, 16), floats(7, 3, 16)
padding = np.arange(7) >= np.array([[7], [4], [1]])
future = np.triu(np.ones((5, 5), bool), 1)
attention = "nn.MultiheadAttention(16,4{})".format
for weights in False, True:
    cross, options = (query, memory, memory), {"need_weights": weights}
    layer(attention(""), query, query, query, attn_mask=future, is_causal=True, **options)
    layer(attention(""), *cross, padding, attn_mask=floats(12, 5, 7) > 9, **options)
    layer(attention(",bias=False"), *cross, floats(3, 7), attn_mask=floats(12, 5, 7), **options)
    layer(attention(",add_bias_kv=True,add_zero_attn=True"), *cross, padding, **options)
    layer(attention(",kdim=3,vdim=5"), query, floats(7, 3, 3), floats(7, 3, 5), **options)
    layer(attention(",batch_first=True"), *(x.swapaxes(0, 1) for x in cross), padding, **options)
    layer(attention(""), *(x[:, 0] for x in cross), padding[1], **options)
layer(attention(""), *cross, average_attn_weights=False)
layer("nn.TransformerEncoderLayer(16,4,32,0)", memory, None, padding)
layer("nn.TransformerEncoderLayer(16,2,32,0,'gelu',batch_first=True,norm_first=True)", memory)
layer("nn.TransformerDecoderLayer(16,4,32,0,nn.SiLU(),norm_first=True,bias=False)", query, memory)
layer(
    "nn.Transformer(16,4,2,2,32,0)",
    memory,
    query,
    tgt_mask=future,
    src_key_padding_mask=padding,
    memory_key_padding_mask=padding,
)


def build(fw, source):
    fw.manual_seed(0)
    return eval(source, {"fw": fw, "nn": fw.nn}).double()


def outcome(fw, module, inputs, options):
    """A training call, then one in eval mode: results, gradients and the state afterwards."""
    tensors = {}  # an array that is given twice is one tensor

    def tensor(x):
        if isinstance(x, np.ndarray):
            return tensors.setdefault(id(x), fw.tensor(x, requires_grad=x.dtype.kind == "f"))
        return x

    args, kwargs = list(map(tensor, inputs)), {name: tensor(x) for name, x in options.items()}
    results = [*listed(module(*args, **kwargs)), *listed(module.eval()(*args, **kwargs))]
    results = [y for y in results if y is not None]
    sum(y.sin().sum() for y in results if y.requires_grad).backward()
    gradients = [x.grad for x in (*tensors.values(), *module.parameters()) if x.requires_grad]
    return [*results, *gradients, *module.state_dict().values()]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("source", "inputs", "options"), CASES)
def test_layer(source, inputs, options):
    ours, theirs = build(flow, source), build(torch, source)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_modules())) == list(dict(theirs.named_modules()))
    for (name, x), reference in zip(ours.state_dict().items(), theirs.state_dict().values()):
        x, reference = to_numpy(x), to_numpy(reference)
        if (np.ptp(reference) == 0 and not name.endswith("bias")) or not reference.any():
            np.testing.assert_array_equal(x, reference, name)
        elif x.size >= 256:
            assert x.std() == pytest.approx(reference.std(), rel=0.12), name

    for value in theirs.state_dict().values():
        if value.is_floating_point():
            value += 0.2 * torch.rand_like(value)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    results, expected = (
        outcome(*pair, inputs, options) for pair in ((flow, ours), (torch, theirs))
    )
    # PyTorch rounds Hardsigmoid's slope of 1/6 to float32, whatever the dtype.
    dtype, roundings = ("float32", 0.01) if "Hardsigmoid" in source else ("float64", 100)
    for position, (y, reference) in enumerate(zip(results, expected, strict=True)):
        assert_close(y, to_numpy(reference), dtype, roundings, what=f"result {position}")


LEFT_OUT = ("out", "min_value", "max_value")  # the last two are deprecated names in Hardtanh


def shared_names():
    for ours, theirs in (flow.nn, torch.nn), (flow.nn.functional, torch.nn.functional):
        yield from ((ours, theirs, name) for name in dir(ours) if not name.startswith("_"))
    yield from ((flow.nn.init, torch.nn.init, name) for name in flow.nn.init.__all__)


def test_arguments_have_the_same_names_order_and_defaults():
    differences = []
    for ours, theirs, name in shared_names():
        try:
            expected = inspect.signature(getattr(theirs, name)).parameters.values()
        except (AttributeError, TypeError, ValueError):  # ours alone, or written in C++
            continue
        if any(p.kind is p.VAR_POSITIONAL for p in expected):
            continue
        expected = [p for p in expected if p.name not in LEFT_OUT]
        given = inspect.signature(getattr(ours, name)).parameters.values()
        listings = [
            [(p.name, None if callable(p.default) else p.default) for p in parameters]
            for parameters in (given, expected)
        ]
        if listings[0][: len(expected)] != listings[1]:
            differences.append((name, *listings))
    assert not differences, "\n".join(map(str, differences))
