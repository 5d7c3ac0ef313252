"""Optimizers and schedulers, step by step beside PyTorch's."""

import numpy as np
import pytest
import torch

import miniflow as flow

OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"betas": (0.8, 0.9), "maximize": True}),
    ("Adadelta", {"weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Muon", {}),
    ("Muon", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
]


def movement(fw, name, options):
    rng = np.random.default_rng(0)
    starts = [rng.standard_normal(shape) for shape in [(24, 9), (8, 30)]]
    params = [fw.tensor(x, requires_grad=True) for x in starts]
    optimizer = getattr(fw.optim, name)(params, lr=0.05, **options)
    for step in range(8):
        for p in params:
            p.grad = fw.tensor(rng.standard_normal(tuple(p.shape)))
        if step == 2:
            params[0].grad = None
        fw.nn.utils.clip_grad_norm_(params, 20.0)
        optimizer.step()
    return np.concatenate([(p.detach().numpy() - x).ravel() for p, x in zip(params, starts)])


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_optimizers(name, options):
    ours, theirs = movement(flow, name, options), movement(torch, name, options)
    # Muon's five steps round to bfloat16, in other places than PyTorch's do.
    tolerance = 2**-5 if name == "Muon" else 1e-12
    assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


SCHEDULERS = [
    lambda s, o: s.LambdaLR(o, [lambda t: 0.9**t, lambda t: t]),
    lambda s, o: s.MultiplicativeLR(o, lambda t: 0.9),
    lambda s, o: s.StepLR(o, 4),
    lambda s, o: s.MultiStepLR(o, [0, 5, 5, 20], 0.5),
    lambda s, o: s.ExponentialLR(o, 0.9),
    lambda s, o: s.ConstantLR(o),
    lambda s, o: s.LinearLR(o, 1.0, 0.0, 12),
    lambda s, o: s.PolynomialLR(o, 12, 2.0),
    lambda s, o: s.CosineAnnealingLR(o, 7, 0.01),
    lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.01),
    lambda s, o: s.OneCycleLR(o, [1.0, 2.0], 30),
    lambda s, o: s.OneCycleLR(o, 1.0, 30, three_phase=True, anneal_strategy="linear"),
    lambda s, o: s.ChainedScheduler([s.LinearLR(o), s.ExponentialLR(o, 0.9)]),
    lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1), s.CosineAnnealingLR(o, 25)], [5]),
    lambda s, o: s.SequentialLR(o, [s.StepLR(o, 2), s.ConstantLR(o), s.LinearLR(o)], [4, 12]),
    lambda s, o: s.ReduceLROnPlateau(o, patience=2, cooldown=1, factor=0.5, min_lr=[0.05, 0]),
    lambda s, o: s.ReduceLROnPlateau(o, "max", patience=1, threshold=0.2, threshold_mode="abs"),
]


def history(fw, make):
    groups = [{"params": fw.zeros(1, requires_grad=True), "lr": lr} for lr in (0.1, 0.5)]
    optimizer, rows = fw.optim.Adam(groups), []
    scheduler = make(fw.optim.lr_scheduler, optimizer)
    for step, metric in enumerate(np.random.default_rng(0).random(30)):
        rows.append([x for g in optimizer.param_groups for x in (g["lr"], g["betas"][0])])
        if step == 2:
            optimizer.param_groups[0]["lr"] *= 0.7
        optimizer.step()
        scheduler.step(*[metric] * hasattr(scheduler, "patience"))
    return rows


@pytest.mark.parametrize("make", SCHEDULERS)
def test_schedulers(make):
    np.testing.assert_allclose(history(flow, make), history(torch, make), rtol=1e-9, atol=1e-14)


def resumed(optimizer):
    for group in optimizer.param_groups:
        group["initial_lr"] = group["lr"]
    return optimizer


def after_warm_up(s, o, scheduler, **options):
    return s.SequentialLR(o, [s.ConstantLR(o, 0.5, 9), scheduler()], [2], **options)


# The rows of docs/differences.md, with the first rates here and in PyTorch, from a rate of 0.5.
DIFFERENCES = [
    (
        lambda s, o: after_warm_up(s, o, lambda: s.MultiplicativeLR(o, lambda t: 0.1)),
        [0.25, 0.25, 0.5],
        [0.25, 0.25, 0.025],
    ),
    (
        lambda s, o: after_warm_up(s, o, lambda: s.OneCycleLR(o, 25.0, 30)),
        [0.25, 0.25, 1],
        [0.5, 0.5, 1],
    ),
    (
        lambda s, o: s.SequentialLR(o, [s.ExponentialLR(o, 0.5), s.StepLR(o, 9)], [9], 1),
        [0.125, 0.0625],
        [0.5, 0.25],
    ),
    (lambda s, o: s.ConstantLR(resumed(o), 0.5, 5, last_epoch=4), [0.5], [1]),
    (lambda s, o: s.CosineAnnealingWarmRestarts(resumed(o), 2, 2, last_epoch=3), [0.25], [0.5]),
    (lambda s, o: s.ConstantLR(o, 0.5, total_iters=0), [0.5, 0.5], [0.25, 0.25]),
]


@pytest.mark.parametrize(("make", "ours", "theirs"), DIFFERENCES)
def test_the_documented_differences_of_schedulers(make, ours, theirs):
    for fw, expected in ((flow, ours), (torch, theirs)):
        rates = [row[2] for row in history(fw, make)[: len(expected)]]
        np.testing.assert_allclose(rates, expected, atol=1e-12)
