"""An encoder-decoder on nn.Transformer learns to write a sequence of digits backwards.

python examples/reverse.py
"""

import argparse

import miniflow as flow
from miniflow import nn

DIGITS = 10
START = DIGITS  # the token that the decoder begins with


class Reverser(nn.Module):
    def __init__(self, length, width=32):
        super().__init__()
        self.tokens = nn.Embedding(DIGITS + 1, width)
        self.positions = nn.Parameter(flow.randn(length, width))
        self.transformer = nn.Transformer(
            width,
            nhead=4,
            num_encoder_layers=1,
            num_decoder_layers=1,
            dim_feedforward=2 * width,
            dropout=0.0,
            batch_first=True,
        )
        self.head = nn.Linear(width, DIGITS)

    def embed(self, ids):
        return self.tokens(ids) + self.positions[: ids.size(1)]

    def forward(self, source, written):
        """The logits of the digit after each prefix of `written`, the empty one included."""
        target = nn.functional.pad(written, (1, 0), value=START)
        mask = nn.Transformer.generate_square_subsequent_mask(target.size(1), target.device)
        source, target = self.embed(source), self.embed(target)
        return self.head(self.transformer(source, target, tgt_mask=mask, tgt_is_causal=True))

    @flow.no_grad()
    def decode(self, source):
        written = source[:, :0]
        for _ in range(source.size(1)):
            written = flow.cat([written, self(source, written)[:, -1:].argmax(-1)], dim=1)
        return written


def main(argv=None):
    parser = argparse.ArgumentParser(description="Learn to reverse sequences of digits.")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--length", type=int, default=12)
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    flow.manual_seed(0)
    model = Reverser(args.length).to(args.device)
    optimizer = flow.optim.Adam(model.parameters(), lr=5e-3)
    schedule = flow.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / args.steps)
    for step in range(1, args.steps + 1):
        source = flow.randint(DIGITS, (64, args.length), device=args.device)
        wanted = source.flip(1)
        loss = nn.functional.cross_entropy(model(source, wanted[:, :-1]).transpose(1, 2), wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.4f}")

    source = flow.randint(DIGITS, (200, args.length), device=args.device)
    written = model.eval().decode(source)
    accuracy = (written == source.flip(1)).all(1).float().mean().item()
    print(f"{source[0].tolist()} -> {written[0].tolist()}")
    print(f"{accuracy:.0%} of new sequences are reversed without a mistake")
    return accuracy


if __name__ == "__main__":
    main()
