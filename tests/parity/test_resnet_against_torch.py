"""examples/resnet.py against the same network in PyTorch, pretrained and with random weights.

With no network, the pretrained weights come from the Hugging Face cache (set HF_HUB_OFFLINE=1), or
from the model.safetensors in the folder that RESNET50_WEIGHTS names.
"""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import to_numpy
from safetensors.torch import load_file

import miniflow as flow

SOURCE = (Path(__file__).parents[2] / "examples" / "resnet.py").read_text()
IMAGES = np.random.default_rng(0).standard_normal((3, 3, 40, 72), dtype=np.float32)
LABELS = [3, 999, 410]


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", False)


@functools.cache
def example(fw):
    names = {"__name__": "resnet"}
    source = SOURCE.replace("import miniflow as", f"import {fw.__name__} as")
    exec(source.replace("from miniflow import", f"from {fw.__name__} import"), names)
    return names


def pretrained_source():
    return os.environ.get("RESNET50_WEIGHTS") or example(flow)["PRETRAINED"]


@functools.cache
def weights(kind):
    if kind == "pretrained":
        return load_file(example(flow)["weights_file"](pretrained_source()))
    torch.manual_seed(0)
    model = example(torch)["ResNet50"]()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # weak branches, as training leaves them
            torch.nn.init.uniform_(module.weight, *((0.1, 0.3) if "bn3" in name else (0.5, 1.5)))
            torch.nn.init.uniform_(module.bias, -0.2, 0.2)
            module.momentum = None
    model(torch.randn(IMAGES.shape))  # statistics that fit, or the logits would ignore the images
    return model.state_dict()


def network(fw, kind, dtype, device="cpu"):
    model, state = example(fw)["ResNet50"](), weights(kind)
    model.load_state_dict(state if fw is torch else {k: v.numpy() for k, v in state.items()})
    dtype = getattr(fw, dtype)
    return model.to(device, dtype), fw.tensor(IMAGES).to(device, dtype)


def training_step(fw, kind, dtype, device="cpu", mode="eager"):
    """By name: the logits, each parameter's gradient, and each buffer afterwards."""
    model, images = network(fw, kind, dtype, device)
    parameters = dict(model.named_parameters())

    def step(images, labels):
        logits = model(images)
        loss = fw.nn.functional.cross_entropy(logits, labels)
        gradients = fw.autograd.grad(loss, list(parameters.values()))
        return {"logits": logits, **dict(zip(parameters, gradients))}

    run = step if mode == "eager" else flow.nn.Graph.trace(step)
    results = run(images, fw.tensor(LABELS).to(device)) | dict(model.named_buffers())
    return {name: to_numpy(value) for name, value in results.items()}


@functools.cache
def their_logits(kind):
    model, images = network(torch, kind, "float32")
    return to_numpy(model.eval()(images))


@pytest.mark.parametrize("kind", ["pretrained", "random"])
@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_logits(device, mode, kind):
    model, images = network(flow, kind, "float32", device)
    model.eval()
    with flow.no_grad():
        logits = (model if mode == "eager" else flow.compile(model))(images)
    np.testing.assert_allclose(to_numpy(logits), their_logits(kind), rtol=0, atol=1e-4)


@functools.cache
def their_step(kind):
    return training_step(torch, kind, "float64")


@pytest.mark.parametrize(
    ("kind", "dtype", "mode"),
    [
        ("pretrained", "float64", "lazy"),
        ("pretrained", "float32", "eager"),
        ("random", "float64", "eager"),
        ("random", "float32", "lazy"),
    ],
)
def test_a_training_step(device, mode, dtype, kind):
    """float64 shows that the gradients are the same. In float32, rounding moves a few values across
    a ReLU's kink, and that puts PyTorch's own gradients about 1% from its float64 ones."""
    ours, theirs = training_step(flow, kind, dtype, device, mode), their_step(kind)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        is_gradient = name.endswith(("weight", "bias"))
        tolerance = 1e-10 if dtype == "float64" else 0.05 if is_gradient else 1e-4
        assert np.linalg.norm(ours[name] - expected) <= tolerance * np.linalg.norm(expected), name


def test_the_program_reads_pretrained_weights_from_a_folder(device, tmp_path):
    image = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(256, size=(80, 100, 3), dtype=np.uint8)
    image.fromarray(pixels).save(path := tmp_path / "noise.png")
    folder = Path(example(flow)["weights_file"](pretrained_source())).parent
    found = example(flow)["main"](
        [str(path), f"--weights={folder}", "--size=64", "--device", device]
    )
    model, picture = (
        network(torch, "pretrained", "float32")[0],
        example(torch)["read_image"](path, 64),
    )
    assert found == model.eval()(picture[None]).argmax(1).tolist()
