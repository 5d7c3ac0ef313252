"""A transformer classifies sequences of different lengths, batched with padding masks.

The task: is a sequence's last digit the same as its first?

    python examples/classify.py
"""

import argparse
import random

import miniflow as flow
from miniflow import nn
from miniflow.utils.data import DataLoader

PAD, DIGITS, LONGEST = 0, range(1, 5), 12


def make_examples(count, rng):
    """Pairs of a sequence and its label. Half of the sequences end with their first digit."""
    examples = []
    for i in range(count):
        first, *middle = rng.choices(DIGITS, k=rng.randint(1, LONGEST - 1))
        last = first if i % 2 else rng.choice([digit for digit in DIGITS if digit != first])
        examples.append(([first, *middle, last], i % 2))
    return examples


def collate(examples):
    """Pad a batch to its longest sequence."""
    sequences, labels = zip(*examples)
    length = max(map(len, sequences))
    padded = [sequence + [PAD] * (length - len(sequence)) for sequence in sequences]
    return flow.tensor(padded), flow.tensor(labels)


class Classifier(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.tokens = nn.Embedding(len(DIGITS) + 1, width, padding_idx=PAD)
        self.from_start = nn.Embedding(LONGEST + 1, width)
        self.from_end = nn.Embedding(LONGEST + 1, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.05, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(width, 2)

    def forward(self, ids):
        padding = ids == PAD
        lengths = (~padding).sum(1, keepdim=True)
        places = (~padding).cumsum(1)
        x = self.tokens(ids) + self.from_start(places) + self.from_end(lengths - places)
        x = self.encoder(x, src_key_padding_mask=padding)
        return self.head(x.masked_fill(padding[..., None], 0).sum(1) / lengths)


def main(argv=None):
    parser = argparse.ArgumentParser(description="Classify padded sequences.")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--device", default="cuda" if flow.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    flow.manual_seed(0)
    rng = random.Random(0)
    loader = DataLoader(make_examples(2048, rng), batch_size=64, shuffle=True, collate_fn=collate)
    test_ids, test_labels = (x.to(args.device) for x in collate(make_examples(500, rng)))
    model = Classifier().to(args.device)
    optimizer = flow.optim.AdamW(model.parameters(), lr=3e-3)
    criterion = nn.CrossEntropyLoss()
    for epoch in range(1, args.epochs + 1):
        model.train()
        for ids, labels in loader:
            loss = criterion(model(ids.to(args.device)), labels.to(args.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with flow.no_grad():
            accuracy = (model.eval()(test_ids).argmax(1) == test_labels).float().mean().item()
        print(f"epoch {epoch}: loss {loss:.3f}, test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
