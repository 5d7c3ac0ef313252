"""LoRA: a frozen linear layer plus a trained product of two thin matrices (Hu et al., 2021)."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import miniflow as flow
from miniflow import Tensor, nn
from miniflow.models.configs import check_positive
from miniflow.models.families import Stored, family_of, stored_tensors
from miniflow.nn import functional as F

if TYPE_CHECKING:
    from miniflow.models.decoder import Decoder


class Adapted(nn.Module):
    """A linear layer with a LoRA adapter: base(x) + alpha / rank * x @ down.T @ up.T.

    One of our layers can stack several of the checkpoint's layers, such as q, k and v. Each of
    these parts then has its own adapter, as in peft. The adapters' matrices are stacked too, so
    that two matrix products compute all the parts.
    """

    belongs: Tensor  # [rows, parts, 1]: whether each row of the weight belongs to each part

    def __init__(self, base: nn.Linear, parts: list[Stored], rank: int, alpha: float) -> None:
        super().__init__()
        self.base, self.parts, self.rank, self.alpha = base, parts, rank, alpha
        (rows, columns), device = base.weight.shape, base.weight.device
        # The adapter is at least float32, because small updates would be rounded away in 16 bits.
        place: dict[str, Any] = {"dtype": _wide(base.weight), "device": device}
        self.down = nn.Parameter(flow.empty(len(parts) * rank, columns, **place))
        self.up = nn.Parameter(flow.zeros(rows, rank, **place))
        nn.init.uniform_(self.down, -1 / math.sqrt(columns), 1 / math.sqrt(columns))
        belongs = flow.zeros(rows, len(parts), 1, dtype=flow.bool, device=device)
        for i, part in enumerate(parts):
            belongs[part.rows, i] = True
        self.register_buffer("belongs", belongs, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        thin = F.linear(x, self.down.to(x.dtype))
        return self.base(x) + F.linear(thin, self.block_diagonal().to(thin.dtype))

    def block_diagonal(self) -> Tensor:
        """The scaled `up` as a block-diagonal matrix, so each part reads only its own adapter."""
        return flow.where(self.belongs, self.up[:, None] * (self.alpha / self.rank), 0).flatten(1)

    @flow.no_grad()
    def merged_weight(self) -> Tensor:
        """The base layer's weight with the adapter added in."""
        weight = self.base.weight
        with flow.autocast(weight.device.type, enabled=False):
            change = self.block_diagonal().to(_wide(weight)) @ self.down.to(_wide(weight))
        return (weight + change).to(weight.dtype)


def _wide(x: Tensor) -> flow.dtype:
    return flow.promote_types(x.dtype, flow.float32)


def adapters_of(model: nn.Module) -> dict[str, Adapted]:
    return {name: x for name, x in model.named_modules() if isinstance(x, Adapted)}


def add_adapters(model: Decoder, rank: int, alpha: float) -> None:
    if type(rank) is not int or not 0 < rank <= model.config.width:
        width = model.config.width
        raise ValueError(f"LoRA's rank must be from 1 to the model's width ({width}), got {rank!r}")
    check_positive("LoRA's alpha", alpha)
    if adapters_of(model):
        raise ValueError("this model has LoRA adapters already: call merge_lora() first")
    layers: dict[str, list[Stored]] = {}
    for stored in stored_tensors(model.config, family_of(model.config).prefix):
        if stored.ours.startswith("blocks.") and len(stored.shape) == 2:
            layers.setdefault(stored.ours.removesuffix(".weight"), []).append(stored)
    model.requires_grad_(False)
    for name, parts in layers.items():
        base: Any = model.get_submodule(name)
        _replace(model, name, Adapted(base, parts, rank, alpha).train(base.training))


def merge_adapters(model: nn.Module) -> None:
    if not (adapters := adapters_of(model)):
        raise ValueError("this model has no LoRA adapters to merge")
    for name, layer in adapters.items():
        layer.base.weight.detach().copy_(layer.merged_weight())
        _replace(model, name, layer.base)
    model.requires_grad_(True)


def _replace(model: nn.Module, name: str, layer: nn.Module) -> None:
    parent, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(parent), attribute, layer)


def merged_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict that the model would have after merging."""
    state = dict(model.state_dict())
    for name, layer in adapters_of(model).items():
        del state[f"{name}.down"], state[f"{name}.up"]
        for key in layer.base.state_dict():
            state[f"{name}.{key}"] = state.pop(f"{name}.base.{key}")
        state[f"{name}.weight"] = layer.merged_weight().cpu()
    return state


def peft_tensors(adapters: list[Adapted]) -> dict[str, Tensor]:
    tensors = {}
    for layer in adapters:
        for part, down in zip(layer.parts, layer.down.detach().split(layer.rank)):
            name = "base_model.model." + part.theirs.removesuffix(".weight")
            tensors[f"{name}.lora_A.weight"] = down
            tensors[f"{name}.lora_B.weight"] = layer.up.detach()[part.rows]
    return tensors


def peft_settings(adapters: list[Adapted], base_model: str | None) -> dict[str, Any]:
    parts = [part for layer in adapters for part in layer.parts]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": adapters[0].rank,
        "lora_alpha": adapters[0].alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({part.theirs.split(".")[-2] for part in parts}),
        "fan_in_fan_out": parts[0].transposed,
        "inference_mode": True,
    }
