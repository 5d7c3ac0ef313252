"""Multi-head attention with its projections."""

from __future__ import annotations

from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.nn import init
from miniflow.nn.composed.attention import Heads, Masks
from miniflow.nn.modules.linear import Linear
from miniflow.nn.modules.module import Module
from miniflow.nn.modules.utils import Device, Dtype, optional_parameter

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Module):
    """Multi-head attention, with learned projections of its inputs and of its output.

    Inputs are shaped (length, batch, width), or (batch, length, width) with `batch_first`, or
    (length, width) without a batch. In a bool mask, True hides a key from a query.

    >>> attention = nn.MultiheadAttention(16, num_heads=4, batch_first=True)
    >>> x = flow.randn(2, 5, 16)
    >>> output, weights = attention(x, x, x)
    >>> tuple(output.shape), tuple(weights.shape)
    ((2, 5, 16), (2, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        divides = min(embed_dim, num_heads) > 0 and embed_dim % num_heads == 0
        sizes = f"num_heads={num_heads} and embed_dim={embed_dim}"
        require(divides, f"MultiheadAttention: num_heads must divide embed_dim, got {sizes}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        packed = self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
        for name, wanted, shape in (
            ("in_proj_weight", packed, (3 * embed_dim, embed_dim)),
            ("q_proj_weight", not packed, (embed_dim, embed_dim)),
            ("k_proj_weight", not packed, (embed_dim, self.kdim)),
            ("v_proj_weight", not packed, (embed_dim, self.vdim)),
            ("in_proj_bias", bias, (3 * embed_dim,)),
            ("bias_k", add_bias_kv, (1, 1, embed_dim)),
            ("bias_v", add_bias_kv, (1, 1, embed_dim)),
        ):
            self.register_parameter(name, optional_parameter(wanted, shape, device, dtype))
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("_proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and the attention weights.

        With `need_weights=False` the weights are None, and attention runs as one fused op.
        `is_causal` promises that `attn_mask`, if there is one, is the causal mask.
        """
        heads = Heads(
            self.num_heads, self.batch_first, self.bias_k, self.bias_v, self.add_zero_attn
        )
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        projection = self.in_proj_weight if self._qkv_same_embed_dim else separate
        q, k, v = heads.project(query, key, value, projection, self.in_proj_bias)
        masks = Masks(attn_mask, key_padding_mask, bool(is_causal))
        dropout_p = self.dropout if self.training else 0.0
        y, weights = heads.attend(q, k, v, masks, dropout_p, need_weights, average_attn_weights)
        return self.out_proj(y), weights
