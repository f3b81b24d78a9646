"""Time an epoch of `sasrec` beside PyTorch, and `recommend` beside FAISS's flat index."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import faiss
import numpy as np

from run import BINARY, ROOT

EPOCHS, NEGATIVES, ROUNDS = 4, 2048, 3
EVENTS, USERS, TOP = 2_000_000, 10_000, 10
# Without these, glibc gives PyTorch fresh pages for each large tensor, which is much slower.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}

CONFIG = """
trainer = {{ output = "out", overwrite = true, epochs = {epochs} }}
eval.last_item = {tests}
model.preset = "{preset}"
[dataset]
files = ["log.csv"]
format = "csv"
batch_size = {rows}
readers = 2
shuffle = "local"
slots = [{{ name = "item", type = "category", width = 1 }}]
history = {{ task = "{task}", user = "user", item = "item", time = "ts"{more} }}
"""


def write_log(path: Path, histories: list[list[str]]) -> None:
    lines = (
        f"{user},{it},{at}\n" for user, own in enumerate(histories) for at, it in enumerate(own)
    )
    path.write_text("user,item,ts\n" + "".join(lines))


def epochs(binary: Path, torch: Path, log: Path, folder: Path) -> None:
    write_log(folder / "log.csv", [line.split()[1:] for line in log.read_text().splitlines()])
    peer = [str(torch), "-B", str(ROOT / "benches/peers/sasrec_peer.py"), str(log)]
    print(f"| Candidates | Trainer | Seconds an epoch | Over oxteam's | Recall@10 after {EPOCHS} |")
    print("|---|---|--:|--:|--:|")
    for negatives in (NEGATIVES, None):
        more = f", negatives = {negatives}" if negatives else ""
        keys = {"preset": "sasrec", "task": "sequence", "rows": 128, "tests": "true"}
        (folder / "run.toml").write_text(CONFIG.format(epochs=EPOCHS, more=more, **keys))
        words = [str(binary), "train", "run.toml", "--json", "--quiet"]
        report = json.loads(subprocess.check_output(words, cwd=folder))
        own = {"seconds": report["seconds"] / EPOCHS, "recall": report["test"]["recall@10"]}
        results = {"oxteam": own}
        for flags in (["--hogwild"], [], ["--hogwild", "--padded"]):
            words = [*peer, f"--epochs={EPOCHS}", *flags]
            words += [f"--negatives={negatives}"] if negatives else []
            printed = subprocess.check_output(words, env=os.environ | KEEP_MEMORY)
            results[" ".join(["PyTorch", *flags])] = json.loads(printed)
        for name, it in results.items():
            figures = (
                f"{it['seconds']:.2f} | {it['seconds'] / own['seconds']:.1f} | {it['recall']:.4f}"
            )
            print(f"| {negatives or 'all'} | {name} | {figures} |", flush=True)


def search(binary: Path, folder: Path, catalogue: int, approximate: bool) -> None:
    """Each user takes their items from one of a thousand groups, in a log of 2M events."""

    def run(words: str) -> subprocess.CompletedProcess[str]:
        command = [str(binary), *words.split()]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)

    rng = np.random.default_rng(0)
    repeats = max(2, EVENTS // catalogue)
    groups = rng.permuted(np.tile(np.arange(catalogue).reshape(1000, -1), repeats), axis=1)
    histories = rng.permutation(groups.reshape(-1, 20)).astype(str).tolist()
    write_log(folder / "log.csv", histories)
    write_log(folder / "users.csv", histories[:USERS])
    keys = {"preset": "sasrec", "task": "sequence", "rows": 64, "tests": "false"}
    (folder / "run.toml").write_text(CONFIG.format(epochs=2, more=", negatives = 0", **keys))
    run("train run.toml --quiet")
    run("export out/model --format npy")
    users = run("predict out/model users.csv --outputs user_vector").stdout.splitlines()
    queries, items = np.loadtxt(users, np.float32)[:, 1:].copy(), np.load(folder / "items.npy")
    texts, index = np.loadtxt(folder / "items.txt", np.int64), faiss.IndexFlatIP(items.shape[1])
    index.add(items)
    seconds: dict[str, list[float]] = {"oxteam": [], "FAISS": []}
    for _ in range(ROUNDS):
        started = time.perf_counter()
        lines = run(f"recommend out/model users.csv --top {TOP} --repeats").stdout.splitlines()
        between = time.perf_counter()
        theirs = texts[index.search(queries, TOP)[1]]
        seconds["oxteam"].append(between - started)
        seconds["FAISS"].append(time.perf_counter() - between)
    ours = np.loadtxt(lines)[:, 1].astype(np.int64).reshape(-1, TOP)
    same = (ours[:, :, None] == theirs[:, None, :]).any(axis=2).mean()
    own, peer = (statistics.median(it) for it in seconds.values())
    print(f"{USERS} users, {len(items)} items: recommend {own:.1f} s, FAISS {peer:.1f} s")
    print(f"that is {peer / own:.2f} times as fast, with {same:.2%} of the same items", flush=True)
    if approximate:
        approximate_search(run, len(histories))
        faiss_recall(items, queries, index.search(queries, TOP)[1])


def approximate_search(run: Callable[[str], subprocess.CompletedProcess[str]], users: int) -> None:
    """Time the whole command for all of the log's users."""
    for flag in ("", "--approximate=16", "--approximate", "--approximate=256"):
        started = time.perf_counter()
        log = run(f"recommend out/model log.csv --top {TOP} {flag}").stderr
        seconds, recall = time.perf_counter() - started, re.findall("found ([0-9.]+%)", log)
        print(f"{users} users, {flag or 'exact'}: {seconds:.1f} s", *recall, flush=True)


def faiss_recall(items: np.ndarray, queries: np.ndarray, exact: np.ndarray) -> None:
    """What FAISS's inverted file finds, with as many clusters as oxteam's."""
    kind = f"IVF{2 * math.isqrt(len(items))},Flat"
    index = faiss.index_factory(items.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
    index.train(items)
    index.add(items)
    for probes in (16, 64, 256):
        index.nprobe = probes
        found = index.search(queries, TOP)[1]
        recall = (exact[:, :, None] == found[:, None, :]).any(axis=2).mean()
        print(f"FAISS {kind}, {probes} probes: {recall:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder that setup.sh has made")
    parser.add_argument("--log", type=Path, help="time epochs on Beauty.txt, and not the search")
    parser.add_argument("--items", type=int, default=1_000_000, help="a multiple of 100,000")
    parser.add_argument("--approximate", action="store_true", help="also time that search")
    parser.add_argument("--binary", type=Path, default=BINARY)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.log:
            epochs(args.binary.resolve(), args.work / "torch/bin/python", args.log, Path(folder))
        else:
            search(args.binary.resolve(), Path(folder), args.items, args.approximate)


if __name__ == "__main__":
    main()
