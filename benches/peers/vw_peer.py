"""Time Vowpal Wabbit's native driver on the `lr` workload, from text and without a cache."""

from __future__ import annotations

import argparse
import shlex
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pylibvw
from report import Stopwatch, auc, emit

# 2^20 weights hold every id without collisions; --adaptive alone is plain Adagrad.
TRAINING = "--loss_function logistic -b 20 --adaptive -l 0.05 --holdout_off"


def score_test_split(model: Path, data: Path) -> float:
    """AUC of a saved model on the test split."""
    scores = model.with_name("scores")
    options = ["-t", "--quiet", "-i", str(model), "-d", str(data / "test.vw"), "-p", str(scores)]
    scorer = pylibvw.vw(options)
    scorer.run_parser()
    scorer.finish()
    return auc(np.load(data / "test.npz")["label"], np.loadtxt(scores, usecols=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory written by make_data.py")
    parser.add_argument("--options", default=TRAINING, help="default: %(default)s")
    args = parser.parse_args()
    train = args.data / "train.vw"
    if not train.is_file():
        parser.error(f"{train} is missing")
    with train.open("rb") as lines:  # Also brings the file into the page cache.
        examples = sum(1 for _ in lines)

    # Unlike Workspace, the low-level class does not start reading in its constructor.
    learner = pylibvw.vw([*shlex.split(args.options), "--quiet", "--no_stdin", "-d", str(train)])
    stopwatch = Stopwatch()
    learner.run_parser()  # One thread parses while another learns.
    cost = stopwatch.read()
    if (learned := learner.get_weighted_examples()) != examples:
        raise SystemExit(f"learned from {learned} of {examples} examples")

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        learner.save(str(model))
        learner.finish()
        test_auc = score_test_split(model, args.data)
    emit(f"vw-{version('vowpalwabbit')}", "lr", examples, cost, test_auc, options=args.options)


if __name__ == "__main__":
    main()
