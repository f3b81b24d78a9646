"""Time a second core and more rows, and print their table."""

from __future__ import annotations

import argparse
import os
import statistics

from run import median, prepare, run_oxteam


def main() -> None:
    args = prepare(argparse.ArgumentParser(description=__doc__), rounds=3)
    work = args.work

    print("| Workload | Two cores, beside one | Two workers, beside one |", end=" ")
    print("Test AUC of one, and of two | Time for ten times the rows |", end=" ")
    print("Test AUC for those | Peak MB, and for ten times |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    for workload in ("lr", "dnn-small"):
        rounds, ratios = [], []
        for _ in range(args.rounds):
            pinned, one, two = (
                run_oxteam(work / "data", workload, {"dataset.readers": count}, launcher)
                for count, launcher in [(1, one_core), (1, []), (2, [])]
            )
            long, rate = run_oxteam(work / "data-large", workload), two.rows_per_s
            rounds.append((one, two, long))
            ratios.append([rate / it.rows_per_s for it in (pinned, one, long)])
        cores, workers, longer = map(statistics.median, zip(*ratios, strict=True))
        one, two, long = (median(list(samples)) for samples in zip(*rounds, strict=True))
        cells = f"{cores:.2f} | {workers:.2f} | {one.auc:.4f}, {two.auc:.4f} | {10 * longer:.2f}"
        peaks = f"{two.peak_mb:.0f}, {long.peak_mb:.0f}"
        print(f"| `{workload}` | {cells} | {long.auc:.4f} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
