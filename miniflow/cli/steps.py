"""One update and one validation batch, in eager mode and as graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import miniflow as flow
from miniflow import Tensor, nn, optim
from miniflow.cli.recipe import Recipe
from miniflow.nn import functional as F
from miniflow.nn.parallel import DistributedDataParallel

Step = Callable[[Tensor, Tensor], Tensor]


def make_optimizer(model: nn.Module, lr: float) -> optim.AdamW:
    clip = {"clip_grad_max_norm": 1.0, "clip_grad_norm_type": 2.0}
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1, **clip},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0, **clip},
    ]
    return optim.AdamW(groups, lr=lr, betas=(0.9, 0.99))


class Loss(nn.Module):
    """The mean loss of a batch."""

    def __init__(self, model: nn.Module, precision: str) -> None:
        super().__init__()
        self.model, self.mixed = model, precision == "bfloat16"

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with flow.autocast(inputs.device.type, dtype=flow.bfloat16, enabled=self.mixed):
            return F.cross_entropy(self.model(inputs).flatten(0, 1), targets.flatten())


class TrainingGraph(nn.Graph):
    def __init__(self, loss: nn.Module, optimizer: optim.Optimizer, accumulate: int) -> None:
        super().__init__()
        self.loss = loss
        self.add_optimizer(optimizer)
        self.config.set_gradient_accumulation_steps(accumulate)

    def build(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss = self.loss(inputs, targets)
        loss.backward()
        return loss


class ValidationGraph(nn.Graph):
    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = loss

    def build(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(inputs, targets)


def make_steps(
    model: nn.Module, optimizer: optim.Optimizer, recipe: Recipe, is_shared: bool
) -> tuple[Step, Step]:
    """A function that makes one update, and one that only measures. Both return the loss."""
    loss, passes = Loss(model, recipe.precision), recipe.accumulate
    # The buffers are constant tables.
    trained = DistributedDataParallel(loss, broadcast_buffers=False) if is_shared else loss
    if recipe.mode == "lazy":
        graph = TrainingGraph(trained, optimizer, passes)
        return graph if passes == 1 else lambda x, y: graph(x, y).mean(), ValidationGraph(loss)

    def update(inputs: Tensor, targets: Tensor) -> Tensor:
        shares: list[Tensor] = []
        for x, y in zip(inputs.chunk(passes), targets.chunk(passes)):
            keeps_gradients = is_shared and len(shares) + 1 < passes
            with trained.no_sync() if keeps_gradients else contextlib.nullcontext():
                share = trained(x, y) / passes
            share.backward()
            shares.append(share.detach())
        optimizer.clip_grad()
        optimizer.step()
        optimizer.zero_grad()
        return sum(shares[1:], shares[0])

    return update, loss
