"""The optimizer, the loss, and the training and validation steps, in eager and in lazy mode."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import miniflow as flow
from miniflow import Tensor, amp, nn, optim
from miniflow.cli.recipe import Recipe
from miniflow.models import Decoder
from miniflow.nn import functional as F
from miniflow.nn.parallel import DistributedDataParallel

Step = Callable[..., Tensor]


class MuonAndAdamW(optim.Optimizer):
    """Muon and AdamW as one optimizer, with one clipping norm, learning rate and saved state."""

    def __init__(self, muon: optim.Muon, adamw: optim.AdamW) -> None:
        # While a graph is traced, it swaps the rate in each optimizer's groups for a live number.
        # Two optimizers therefore cannot share a group, and this one takes copies.
        super().__init__([dict(group) for group in muon.param_groups + adamw.param_groups], {})
        self.parts = muon, adamw
        muon.state = adamw.state = self.state

    def _create_state(self) -> None:
        """Create the state ahead of the first step, so that a graph can undo an overflowed step."""
        for part in self.parts:
            part._create_state()

    def step(self, closure: Any = None) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = self.param_groups[0]["lr"]
            part.step()


def make_optimizer(model: Decoder, recipe: Recipe) -> optim.Optimizer:
    def group(parameters: Iterable[Tensor], decay: float) -> dict[str, Any]:
        clip = {"clip_grad_max_norm": 1.0, "clip_grad_norm_type": 2.0}
        return {"params": list(parameters), "weight_decay": decay, **clip}

    trained = [p for p in model.parameters() if p.requires_grad]
    in_blocks = set(model.blocks.parameters()) if recipe.optimizer == "muon" else set()
    matrices = [p for p in trained if p.ndim > 1]
    groups = [
        group((p for p in matrices if p not in in_blocks), 0.1),
        group((p for p in trained if p.ndim <= 1), 0.0),
    ]
    adamw = optim.AdamW(groups, lr=recipe.lr, betas=(0.9, 0.99))
    if recipe.optimizer == "adamw":
        return adamw
    # Muon's updates are scaled to the size of AdamW's, so that the two can share a learning rate.
    hidden = group((p for p in matrices if p in in_blocks), 0.1)
    return MuonAndAdamW(optim.Muon([hidden], recipe.lr, adjust_lr_fn="match_rms_adamw"), adamw)


def check_state(optimizer: optim.Optimizer, step: int, may_skip: bool) -> None:
    """Check that an optimizer's loaded state is complete, and belongs to this step.

    `load_state_dict` accepts a partial state, which the optimizer would reset or fail on later.
    `may_skip` is for float16, where any step so far may have overflowed and been skipped.
    """
    if may_skip:
        first = next(p for group in optimizer.param_groups for p in group["params"])
        step = min(step, int(optimizer.state[first].get("step", 0)))
    for group in optimizer.param_groups if step else ():
        names = ["momentum_buffer"] if "ns_steps" in group else ["exp_avg", "exp_avg_sq"]
        for p in group["params"]:
            state = optimizer.state[p]
            if state["step"].item() != step or any(state[x].shape != p.shape for x in names):
                raise ValueError("the optimizer's state does not fit the weights and the step")


class Loss(nn.Module):
    """The mean loss of a batch."""

    def __init__(self, model: nn.Module, precision: str) -> None:
        super().__init__()
        self.model, self.dtype = model, getattr(flow, precision)

    def forward(self, inputs: Tensor, *others: Tensor) -> Tensor:
        with flow.autocast(inputs.device.type, self.dtype, enabled=self.dtype is not flow.float32):
            return self.compute(inputs, *others)

    def compute(self, inputs: Tensor, *others: Tensor) -> Tensor:
        (targets,) = others
        return F.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())


class PackedLoss(Loss):
    """The weighted loss of one packed row. Logits are computed only where there is a target."""

    def compute(self, inputs: Tensor, *others: Tensor) -> Tensor:
        positions, owners, picks, targets, weight = others
        of_keys = owners[:, None, None, :]
        mask = (of_keys == of_keys.mT) | (of_keys == 0)
        logits = self.model(inputs, mask, positions, logits_to_keep=picks[0])
        return F.cross_entropy(logits[0], targets[0], reduction="sum") * weight[0]


def make_loss(model: nn.Module, recipe: Recipe) -> Loss:
    return (PackedLoss if recipe.chat else Loss)(model, recipe.precision)


class TrainingGraph(nn.Graph):
    # Every new shape is traced at once. Eager steps round differently, and a resumed run would
    # take them at other steps than an unbroken run, so it would not end with the same bits.
    @nn.Graph.with_dynamic_input_shape(size=32)
    def __init__(self, loss: nn.Module, optimizer: optim.Optimizer, accumulate: int) -> None:
        super().__init__()
        self.loss = loss
        self.add_optimizer(optimizer)
        self.config.set_gradient_accumulation_steps(accumulate)

    def build(self, *batch: Tensor) -> Tensor:
        loss = self.loss(*batch)
        loss.backward()
        return loss


class ValidationGraph(nn.Graph):
    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def build(self, *batch: Tensor) -> Tensor:
        return self.loss(*batch)


def make_steps(
    model: nn.Module,
    optimizer: optim.Optimizer,
    scaler: amp.GradScaler | None,
    recipe: Recipe,
    is_shared: bool,
) -> tuple[Step, Step]:
    """A function that trains on a batch, and one that evaluates it. Both return the loss."""
    loss, passes = make_loss(model, recipe), recipe.accumulate
    # The model's buffers are constant tables, so the ranks need not broadcast them.
    trained = DistributedDataParallel(loss, broadcast_buffers=False) if is_shared else loss
    if recipe.mode == "lazy":
        graph = TrainingGraph(trained, optimizer, passes)
        graph.set_grad_scaler(scaler)
        # Each validation batch of conversations has a shape of its own, so tracing would not pay.
        measure = loss if recipe.chat else ValidationGraph(loss)
        return graph if passes == 1 else lambda *batch: graph(*batch).mean(), measure

    def update(*batch: Tensor) -> Tensor:
        shares: list[Tensor] = []
        for part in zip(*(x.chunk(passes) for x in batch)):
            keeps_gradients = is_shared and len(shares) + 1 < passes
            with trained.no_sync() if keeps_gradients else contextlib.nullcontext():
                share = trained(*part) / passes
            (scaler.scale(share) if scaler else share).backward()
            shares.append(share.detach())
        if scaler:
            scaler.step(optimizer)  # which clips too
            scaler.update()
        else:
            optimizer.clip_grad()
            optimizer.step()
        optimizer.zero_grad()
        return sum(shares[1:], shares[0])

    return update, loss
