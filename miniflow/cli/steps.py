"""One update and one validation batch, in eager mode and as graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import miniflow as flow
from miniflow import Tensor, nn, optim
from miniflow.cli.recipe import Recipe
from miniflow.models import Decoder
from miniflow.nn import functional as F
from miniflow.nn.parallel import DistributedDataParallel

Step = Callable[..., Tensor]


class MuonAndAdamW(optim.Optimizer):
    """Two optimizers as one, with one norm to clip by, one rate and one state to save."""

    def __init__(self, muon: optim.Muon, adamw: optim.AdamW) -> None:
        # A graph makes each optimizer's rate live, so two optimizers cannot share a group.
        super().__init__([dict(group) for group in muon.param_groups + adamw.param_groups], {})
        self.parts = muon, adamw
        muon.state = adamw.state = self.state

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
    # Scaled to the size of AdamW's updates, Muon's can share its rate.
    hidden = group((p for p in matrices if p in in_blocks), 0.1)
    return MuonAndAdamW(optim.Muon([hidden], recipe.lr, adjust_lr_fn="match_rms_adamw"), adamw)


def check_state(optimizer: optim.Optimizer, step: int) -> None:
    """An optimizer takes state with parts missing, and would start those again or fail later."""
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
        self.model, self.mixed = model, precision == "bfloat16"

    def forward(self, inputs: Tensor, *others: Tensor) -> Tensor:
        with flow.autocast(inputs.device.type, dtype=flow.bfloat16, enabled=self.mixed):
            return self.compute(inputs, *others)

    def compute(self, inputs: Tensor, *others: Tensor) -> Tensor:
        (targets,) = others
        return F.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())


class PackedLoss(Loss):
    """The weighted loss of one row of conversations. Only the picked tokens get logits."""

    def compute(self, inputs: Tensor, *others: Tensor) -> Tensor:
        positions, owners, picks, targets, weight = others
        of_keys = owners[:, None, None, :]
        mask = (of_keys == of_keys.mT) | (of_keys == 0)
        logits = self.model(inputs, mask, positions, logits_to_keep=picks[0])
        return F.cross_entropy(logits[0], targets[0], reduction="sum") * weight[0]


def make_loss(model: nn.Module, recipe: Recipe) -> Loss:
    return (PackedLoss if recipe.chat else Loss)(model, recipe.precision)


class TrainingGraph(nn.Graph):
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
    model: nn.Module, optimizer: optim.Optimizer, recipe: Recipe, is_shared: bool
) -> tuple[Step, Step]:
    """A function that makes one update, and one that only measures. Both return the loss."""
    loss, passes = make_loss(model, recipe), recipe.accumulate
    # The buffers are constant tables.
    trained = DistributedDataParallel(loss, broadcast_buffers=False) if is_shared else loss
    if recipe.mode == "lazy":
        graph = TrainingGraph(trained, optimizer, passes)
        # Each validation batch of conversations has a shape of its own, and no trace would pay.
        measure = loss if recipe.chat else ValidationGraph(loss)
        return graph if passes == 1 else lambda *batch: graph(*batch).mean(), measure

    def update(*batch: Tensor) -> Tensor:
        shares: list[Tensor] = []
        for part in zip(*(x.chunk(passes) for x in batch)):
            keeps_gradients = is_shared and len(shares) + 1 < passes
            with trained.no_sync() if keeps_gradients else contextlib.nullcontext():
                share = trained(*part) / passes
            share.backward()
            shares.append(share.detach())
        optimizer.clip_grad()
        optimizer.step()
        optimizer.zero_grad()
        return sum(shares[1:], shares[0])

    return update, loss
