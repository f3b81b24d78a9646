"""Train the `sasrec` preset's model in PyTorch, and print the time of an epoch and its recall.

Only the computation is timed: each epoch's batches are made beforehand.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

DIM, HEADS, BLOCKS, LENGTH, BATCH = 64, 2, 2, 50, 128
DROPOUT, TEMPERATURE, RATE = 0.3, 0.1, 0.002


class Batch(NamedTuple):
    """Histories without padding, and where their items are in the padded rows."""

    items: Tensor
    real: Tensor
    candidates: Tensor
    log_q: Tensor
    targets: Tensor


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(DIM) for _ in range(2))
        self.project, self.mix = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM)
        self.hidden, self.output = nn.Linear(DIM, 2 * DIM), nn.Linear(2 * DIM, DIM)

    def forward(self, x: Tensor, shape: torch.Size, places: Tensor | None) -> Tensor:
        """With `places`, `x` has only the real items, and is padded just for attention."""
        all_three = self.project(self.norms[0](x))
        if places is not None:
            all_three = x.new_zeros(shape.numel(), 3 * DIM).index_copy(0, places, all_three)
        q, k, v = all_three.view(*shape, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        attended = heads.transpose(1, 2).reshape(-1, DIM)
        attended = attended if places is None else attended.index_select(0, places)
        x = x + functional.dropout(self.mix(attended), DROPOUT, self.training)
        hidden = functional.gelu(self.hidden(self.norms[1](x)))
        return x + functional.dropout(self.output(hidden), DROPOUT, self.training)


class Sasrec(nn.Module):  # type: ignore[misc]
    def __init__(self, items: int, packed: bool) -> None:
        super().__init__()
        self.packed = packed
        self.items, self.places, self.gaps = (nn.Embedding(n, DIM) for n in (items, LENGTH, 2))
        for table in (self.items, self.places, self.gaps):
            nn.init.uniform_(table.weight, -0.03, 0.03)
        self.first, self.last = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))

    def queries(self, items: Tensor, real: Tensor) -> Tensor:
        places, width = real.flatten().nonzero()[:, 0], real.shape[1]
        if not self.packed:
            items = items.new_zeros(real.numel()).index_copy(0, places, items)
        positions = (places if self.packed else torch.arange(real.numel())) % width
        x = self.items(items) + self.places(positions) + self.gaps((positions > 0).long())
        x = functional.dropout(self.first(x), DROPOUT, self.training)
        for block in self.blocks:
            x = block(x, real.shape, places if self.packed else None)
        return functional.normalize(self.last(x if self.packed else x.index_select(0, places)))

    def forward(self, batch: Batch) -> Tensor:
        queries = self.queries(batch.items, batch.real) / TEMPERATURE
        vectors = self.items(batch.candidates) if len(batch.candidates) else self.items.weight
        scores = torch.addmm(-batch.log_q, queries, functional.normalize(vectors).T)
        return functional.cross_entropy(scores, batch.targets)


def pack(histories: list[Tensor]) -> tuple[Tensor, Tensor]:
    lengths = torch.tensor([len(history) for history in histories])
    return torch.cat(histories), torch.arange(int(lengths.max())) < lengths[:, None]


def make_batch(stretches: list[Tensor], shares: Tensor, negatives: int | None) -> Batch:
    (items, real), targets = (
        pack([it[:-1] for it in stretches]),
        torch.cat([it[1:] for it in stretches]),
    )
    if negatives is None:
        return Batch(items, real, torch.zeros(0), torch.zeros(1), targets)
    drawn = torch.cat([targets, torch.randint(len(shares), (negatives,))])
    candidates, places = drawn.unique(return_inverse=True)
    absent = (1 - shares[candidates]) ** len(targets) * (1 - 1 / len(shares)) ** negatives
    return Batch(items, real, candidates, (1 - absent).log().float(), places[: len(targets)])


def train(model: Sasrec, optimizer: torch.optim.Adam, batches: list[Batch]) -> None:
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def recall(model: Sasrec, users: list[Tensor]) -> float:
    hits = 0
    model.eval().requires_grad_(False)
    for first in range(0, len(users), 512):
        some = users[first : first + 512]
        items, real = pack([it[:-1][-LENGTH:] for it in some])
        vectors = model.queries(items, real)[real.sum(1).cumsum(0) - 1]
        for own, scores in zip(
            some, vectors @ functional.normalize(model.items.weight).T, strict=True
        ):
            hits += int(own[-1] in scores.index_fill(0, own[:-1], -torch.inf).topk(10).indices)
    return hits / len(users)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="a user and their items in order on each line")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--negatives", type=int)
    parser.add_argument("--padded", action="store_true", help="pad in all layers, as is usual")
    parser.add_argument("--hogwild", action="store_true", help="two processes, not two threads")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1 if args.hogwild else 2)
    lines = args.log.read_text().splitlines()
    users = [torch.tensor([int(item) - 1 for item in line.split()[1:]]) for line in lines]
    counts = torch.cat([it[:-1] for it in users]).bincount(
        minlength=int(torch.cat(users).max()) + 1
    )
    shares, model = (
        counts.clamp(min=1).double() / counts.sum(),
        Sasrec(len(counts), not args.padded),
    )
    ends = ((it, end) for it in users for end in range(len(it) - 1, 1, -LENGTH))
    stretches = [it[max(0, end - LENGTH - 1) : end] for it, end in ends]
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    train(model, optimizer, [make_batch(stretches[:BATCH], shares, args.negatives)])
    model.share_memory()
    for state in (it for own in optimizer.state.values() for it in own.values()):
        state.share_memory_()
    optimizer.zero_grad()
    seconds = []
    for _ in range(args.epochs):
        order = torch.randperm(len(stretches)).split(BATCH)
        batches = [make_batch([stretches[i] for i in it], shares, args.negatives) for it in order]
        started = time.perf_counter()
        if args.hogwild:
            fork = multiprocessing.get_context("fork").Process
            workers = [fork(target=train, args=(model, optimizer, batches[n::2])) for n in (0, 1)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
                assert worker.exitcode == 0
        else:
            train(model, optimizer, batches)
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"seconds": statistics.median(seconds), "recall": recall(model, users)}))


if __name__ == "__main__":
    main()
