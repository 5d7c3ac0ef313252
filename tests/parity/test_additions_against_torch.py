"""What PyTorch's libraries rely on, beside PyTorch: files, tensors and smaller features."""

import argparse
import io

import numpy as np
import pytest
import torch
import transformers
from tiny_models import logits_of, tiny_model

import miniflow as flow
from miniflow.mock_torch.additions import algebra, spectra


def normal(fw, seed, *shape):
    return fw.tensor(np.random.default_rng(seed).normal(size=shape))


def same(function, tolerance=1e-10):
    for ours, theirs in zip(function(flow), function(torch), strict=True):
        assert str(ours.dtype).split(".")[1] == str(theirs.dtype).split(".")[1]
        found, expected = (np.array(x.tolist()) for x in (ours, theirs))
        np.testing.assert_allclose(found, expected, 0, tolerance, strict=True)


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("mmap", [False, True])
def test_files_of_torch_save_load(protocol, mmap, tmp_path):
    base, marked = torch.arange(24.0).view(2, 3, 4), torch.nn.Parameter(torch.ones(2))
    marked.note = base.note = "kept"
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64 complex64 complex128"
    tensors = [base, base[1].T, base[0, 0, 1].expand(5), base[:0], marked]
    tensors += [base.to(getattr(torch, name)) for name in names.split()]
    plain = {1: (None, b"\xff", b"", {2.5}), "size": base.shape, "wide": 2**80}
    torch.save([tensors, plain, torch.half], tmp_path / "all.pt", pickle_protocol=protocol)
    ours, our_plain, dtype = flow.load(tmp_path / "all.pt", mmap=mmap)
    assert our_plain == plain and dtype is flow.half and ours[0].note == ours[4].note == "kept"
    for x, y in zip(ours, tensors, strict=True):
        assert (x.tolist(), x.stride(), x.requires_grad) == (
            y.tolist(),
            y.stride(),
            y.requires_grad,
        )
        assert str(x.dtype).split(".")[1] == str(y.dtype).split(".")[1]
    ours[0].zero_()
    assert not ours[1].any() and not ours[2].any() and isinstance(ours[4], flow.nn.Parameter)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (lambda: saved(argparse.Namespace()), "names 'argparse.Namespace'"),
        (lambda: saved(torch.nn.ReLU()), "names 'torch.nn.modules.activation.ReLU'"),
        (lambda: saved(torch.eye(2).to_sparse()), "names 'torch._utils._rebuild_sparse_tensor'"),
        (lambda: saved(torch.tensor(1j).conj()), "lazy conjugate"),
        (lambda: saved(1, _use_new_zipfile_serialization=False), "before PyTorch 1.6"),
    ],
)
def test_other_files_of_torch_save_are_refused(file, message):
    with pytest.raises(flow.ArgumentError, match=message):
        flow.load(file(), weights_only=False)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_training_resumes_from_a_checkpoint_of_pytorch(name):
    def parts(fw):
        model = fw.nn.Sequential(fw.nn.Linear(3, 4, bias=False), fw.nn.BatchNorm1d(4)).double()
        options = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(fw.optim, name)(model.parameters(), lr=0.1, **options)
        return model, optimizer, fw.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])

    def train(fw, model, optimizer, scheduler):
        for step in range(3):
            optimizer.zero_grad()
            (model(normal(fw, step, 5, 3)) - normal(fw, 9, 5, 4)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return model.state_dict().values()

    train(torch, *(first := parts(torch)))
    contents = saved([part.state_dict() for part in first]).getvalue()

    def resumed(fw):
        for part, state in zip(second := parts(fw), fw.load(io.BytesIO(contents))):
            part.load_state_dict(state)
        return train(fw, *second)

    same(resumed)


def test_pytorchs_tensors_load_and_are_otherwise_named():
    theirs = torch.nn.Linear(3, 2).bfloat16()
    for assign in (False, True):
        ours = flow.nn.Linear(3, 2)
        ours.load_state_dict(dict(theirs.named_parameters()), assign=assign)
        assert ours.weight.tolist() == theirs.weight.tolist()
    x, t = flow.zeros(3, 2).copy_(theirs.weight.T), torch.ones(3, 2)
    assert x.T.tolist() == theirs.weight.tolist()
    misuses = [x.__add__, x.__rmul__, x.matmul, flow.exp, flow.sum, ours, flow.nn.LayerNorm(2)]
    misuses += [lambda t: flow.cat([x, t]), flow.nn.Embedding(2, 2), flow.nn.Parameter]
    for misuse in misuses:
        with pytest.raises(TypeError, match="torch's Tensor"):
            misuse(t)


@pytest.mark.parametrize("variant", ["packed", "separate", "static", "extended", "unbatched"])
def test_multi_head_attention_forward(variant):
    def attend(fw):
        query, memory = normal(fw, 0, 3, 2, 8), normal(fw, 1, 5, 2, 8)
        options = {"key_padding_mask": normal(fw, 2, 2, 5) > 1, "average_attn_weights": False}
        extra = [normal(fw, i, 1, 1, 8) if variant == "extended" else None for i in (3, 4)]
        if variant == "separate":
            options |= {f"{x}_proj_weight": normal(fw, ord(x), 8, 8) for x in "qkv"}
            options["use_separate_proj_weight"] = True
        elif variant == "static":
            options |= {f"static_{x}": normal(fw, ord(x), 4, 5, 4) for x in "kv"}
        elif variant == "unbatched":
            query, memory, options = query[:, 0], memory[:, 0], {"attn_mask": normal(fw, 5, 3, 5)}
        return fw.nn.functional.multi_head_attention_forward(
            query, memory, memory, 8, 2, normal(fw, 6, 24, 8), normal(fw, 7, 24), *extra,
            variant == "extended", 0.5, normal(fw, 8, 8, 8), None, training=False, **options,
        )  # fmt: skip

    same(attend)


def test_normal():
    def figures(fw):
        loc, scale = normal(fw, 0, 2, 1).requires_grad_(), normal(fw, 1, 3).abs().requires_grad_()
        d, x = fw.distributions.Normal(loc, scale), normal(fw, 2, 4, 2, 3)
        grads = fw.autograd.grad(d.log_prob(x).sum() + d.entropy().sum(), (loc, scale))
        rest = d.cdf(x), d.icdf(x.sigmoid()), d.variance, d.mean, d.rsample((5,)) * 0
        return d.log_prob(x), *grads, *rest, fw.distributions.Normal(loc, 2).entropy()

    same(figures)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("rule", ["", "avg_fn", "multi_avg_fn"])
def test_averaged_model(rule, use_buffers):
    def averaged(fw):
        swa, model = fw.optim.swa_utils, fw.nn.BatchNorm1d(3).double()
        options = {rule: getattr(swa, f"get_ema_{rule}")(0.75)} if rule else {}
        if use_buffers:
            model.num_batches_tracked = None  # PyTorch cannot average an integer by default
        average = swa.AveragedModel(model, use_buffers=use_buffers, **options)
        for step in range(4):
            model.weight.data = normal(fw, step, 3)
            model(normal(fw, step, 5, 3))
            average.update_parameters(model)
        state = [x.clone() for x in average.state_dict().values()]
        if not use_buffers:
            swa.update_bn([(normal(fw, i, 5, 3), None) for i in range(3)], average)
        return *state, average.eval()(normal(fw, 7, 5, 3))

    same(averaged, 1e-7)  # PyTorch takes the weight of a new value in float32


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(5, 7), (20, 3), (1, 30)])
def test_antialiased_resizing(mode, size):
    def resized(fw, x, **options):
        return fw.nn.functional.interpolate(x, size, mode=mode, antialias=True, **options)

    image = np.random.default_rng(0).integers(256, size=(1, 3, 13, 17), dtype=np.uint8)
    same(
        lambda fw: [resized(fw, normal(fw, 0, 2, 3, 13, 17), align_corners=x) for x in (None, True)]
    )
    same(lambda fw: [resized(fw, fw.tensor(image))], tolerance=1)  # PyTorch uses fixed point


def test_channels_last():
    def strides(fw):
        x = normal(fw, 0, 2, 3, 4, 5)
        last = x.contiguous(memory_format=fw.channels_last)
        layer = fw.nn.Conv2d(3, 2, 3).to(memory_format=fw.channels_last)
        others = [
            last.clone(),
            last.to(fw.float32),
            fw.ones_like(x, memory_format=fw.channels_last),
        ]
        answers = [y.is_contiguous(memory_format=fw.channels_last) for y in (x, last, x[0])]
        return last, fw.tensor([y.stride() for y in (layer.weight, *others)]), fw.tensor(answers)

    same(strides)


@pytest.mark.parametrize("flags", range(8))
def test_solve_triangular(flags):
    def solved(fw):
        solve = (algebra if fw is flow else torch.linalg).solve_triangular
        a = (normal(fw, 0, 2, 5, 5) + 4 * fw.eye(5)).requires_grad_()
        options = {
            x: bool(flags >> i & 1) for i, x in enumerate(["upper", "left", "unitriangular"])
        }
        x = solve(a, normal(fw, 1, 5, 5), **options)
        return x, *fw.autograd.grad(x.sum(), a)

    same(solved)


@pytest.mark.parametrize("options", [{}, {"center": False, "normalized": True, "onesided": False}])
def test_stft(options):
    def spectrum(fw):
        source = spectra if fw is flow else torch
        window = source.hann_window(11, periodic=not options, dtype=fw.float64)
        return [
            source.stft(normal(fw, 0, 2, 50), 16, 5, 11, window, return_complex=True, **options)
        ]

    same(spectrum)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_from_pretrained_reads_pytorch_model_bin(family, shards, tmp_path):
    """Unlike a safetensors file, it has every name of a tied weight."""
    ours = tiny_model(family)
    ours.save_pretrained(tmp_path)
    loader = (
        transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    )
    state = list(loader.from_pretrained(tmp_path).state_dict().items())
    for i in range(shards):
        suffix = f"-0000{i + 1}-of-00002" * (shards > 1)
        torch.save(dict(state[i::shards]), tmp_path / f"pytorch_model{suffix}.bin")
    (tmp_path / "model.safetensors").unlink()
    loaded = flow.models.from_pretrained(tmp_path)
    np.testing.assert_allclose(logits_of(loaded), logits_of(ours), rtol=1e-5, atol=1e-5)
