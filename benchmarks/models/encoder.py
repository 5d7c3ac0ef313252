"""A BERT-style encoder built from the stock layers, with post-norm blocks and padded rows."""

from typing import Any


def multiplications(sizes: tuple[int, ...]) -> int:
    """The multiplications in one forward pass, including attention over the padding."""
    layers, _, width, context, batch, vocab, hidden = sizes
    layer = width * (4 * width + 2 * hidden + 2 * context)
    return batch * context * (layers * layer + width * vocab)


def build(fw: Any, sizes: tuple[int, ...]) -> Any:
    nn, F = fw.nn, fw.nn.functional
    layers, heads, width, context, _, vocab, hidden = sizes
    shortest = context // 4

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(context, width)
            self.blocks = nn.ModuleList(
                nn.TransformerEncoderLayer(width, heads, hidden, 0.0, "gelu", batch_first=True)
                for _ in range(layers)
            )
            self.head = nn.Linear(width, vocab)

        def forward(self, ids: Any, targets: Any) -> Any:
            places = fw.arange(context, device=ids.device)
            # The lengths come from the data, so that no compiler can take them as constants.
            padding = places >= shortest + ids[:, :1] % (context - shortest + 1)
            x = self.tokens(ids) + self.positions(places)
            for block in self.blocks:
                x = block(x, src_key_padding_mask=padding)
            targets = targets.masked_fill(padding, -100)
            return F.cross_entropy(self.head(x).view(-1, vocab), targets.view(-1))

    return Model()
