"""Time PaddlePaddle's static-graph dataset trainer (MultiTrainer with Hogwild workers)."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Paddle reads these when it is imported. Each Hogwild worker gets one core.
for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
# Paddle 3 runs datasets on its legacy program format.
os.environ.setdefault("FLAGS_enable_pir_api", "0")
# The MKL in Paddle's wheel ignores AVX2 on AMD unless told, which costs 2.6x in matrix products.
if {"AuthenticAMD", "avx2"} <= set(Path("/proc/cpuinfo").read_text().split()):
    os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")

import numpy as np
import paddle
from paddle import static
from report import Stopwatch, auc, emit
from workloads import BATCH, DENSE, EPSILON, MODELS, SLOTS, VOCAB, Model

MEMORY_FEEDS = {"memory": "MultiSlotInMemoryDataFeed", "slot-record": "SlotRecordInMemoryDataFeed"}


@dataclass(frozen=True)
class Graph:
    """The programs and the variables that the workloads refer to."""

    train: Any
    infer: Any
    ins_id: Any
    inputs: list[Any]
    prediction: Any
    last_hidden: Any


def unary_op(kind: str, x: Any, **attributes: object) -> Any:
    """Append an operator directly: Paddle 3's sigmoid wrapper rejects legacy programs."""
    out = x.block.create_var(name=paddle.utils.unique_name.generate(kind), dtype=x.dtype)
    x.block.append_op(type=kind, inputs={"X": x}, outputs={"Out": out}, attrs=attributes)
    return out


def build(model: Model, executor: Any) -> Graph:
    """Build the programs and initialise their parameters."""
    ins_id = static.data("ins_id", [-1, 1], "int64")
    label = static.data("label", [-1, 1], "float32")
    dense = static.data("dense", [-1, DENSE], "float32")
    slots = [static.data(f"slot{i}", [-1, 1], "int64") for i in range(SLOTS)]

    table = paddle.nn.Embedding(VOCAB, model.dim, sparse=True)
    layers = [paddle.nn.Linear(*shape) for shape in model.layer_shapes]
    # One lookup for all slots is faster than the customary lookup per slot.
    embedded = paddle.reshape(table(paddle.concat(slots, axis=1)), [-1, SLOTS * model.dim])
    hidden = paddle.concat([embedded, dense], axis=1) if model.hidden else dense
    for layer in layers[:-1]:
        hidden = paddle.nn.functional.relu(layer(hidden))
    logit = layers[-1](hidden)
    if not model.hidden:
        logit = logit + unary_op("reduce_sum", embedded, dim=[1], keep_dim=True)
    prediction = unary_op("sigmoid", logit)
    train = static.default_main_program()
    infer = train.clone(for_test=True)

    loss = paddle.nn.functional.binary_cross_entropy_with_logits(logit, label)
    paddle.optimizer.Adagrad(
        model.learning_rate, EPSILON, initial_accumulator_value=model.initial_accumulator
    ).minimize(loss)

    executor.run(static.default_startup_program())
    rows, matrices = model.initial_weights()
    for layer, values in zip([table, *layers], [rows, *matrices]):
        static.global_scope().find_var(layer.weight.name).get_tensor().set(values, executor.place)
    return Graph(train, infer, ins_id, [label, dense, *slots], prediction, hidden)


def open_dataset(graph: Graph, files: list[Path], kind: str, threads: int) -> Any:
    """Describe the input; nothing is read yet."""
    common = {"batch_size": BATCH, "thread_num": threads, "pipe_command": "cat"}
    if kind == "queue":
        dataset = paddle.distributed.QueueDataset()
        dataset.init(use_var=[graph.ins_id, *graph.inputs], **common)
    else:
        dataset = paddle.distributed.InMemoryDataset()
        dataset.init(use_var=graph.inputs, data_feed_type=MEMORY_FEEDS[kind], **common)
        dataset.update_settings(parse_ins_id=True)
    dataset.set_filelist([str(file) for file in files])
    return dataset


def enable_dump(program: Any, graph: Graph, kind: str, directory: str) -> None:
    """Dump the prediction and the last hidden layer of every row to two part files."""
    # QueueDataset keeps no ins_id of its own, so there it is dumped as a field.
    fields = [graph.ins_id] * (kind == "queue") + [graph.prediction, graph.last_hidden]
    program._fleet_opt = {
        "dump_fields": [field.name for field in fields],
        "dump_fields_path": directory,
        "dump_file_num": 2,
        "mpi_rank": 0,
        "mpi_size": 1,
        "stat_var_names": [],
    }


def score_test_split(graph: Graph, executor: Any, data: Path) -> float:
    """AUC of the current parameters on the test split."""
    test = np.load(data / "test.npz")
    ids = test["ids"].astype(np.int64)
    feed = {"dense": test["dense"]} | {f"slot{i}": ids[:, [i]] for i in range(SLOTS)}
    (scores,) = executor.run(graph.infer, feed, [graph.prediction])
    return auc(test["label"], scores)


def count_lines(files: list[Path]) -> int:
    total = 0
    for file in files:
        with file.open("rb") as lines:
            total += sum(1 for _ in lines)
    return total


def megabytes(files: list[Path]) -> float:
    return sum(file.stat().st_size for file in files) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="directory written by make_data.py")
    parser.add_argument("--workload", choices=[*MODELS, "dump", "load"], required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--dataset", choices=["queue", *MEMORY_FEEDS], default="slot-record")
    parser.add_argument("--dump", action="store_true", help="also dump while training")
    args = parser.parse_args()
    files = sorted(args.data.resolve().glob("train/part-*"))
    if len(files) < args.threads:
        parser.error(f"{args.data / 'train'} must hold at least one part file per thread")
    kind = args.dataset
    if args.workload == "load" and kind == "queue":
        parser.error("load needs an in-memory dataset")
    training = args.workload in MODELS
    dumping = args.workload == "dump" or (args.dump and training)

    paddle.enable_static()
    executor = static.Executor(paddle.CPUPlace())
    graph = build(MODELS[args.workload if training else "dnn-small"], executor)
    program = graph.train if training else graph.infer
    dataset = open_dataset(graph, files, kind, args.threads)
    examples = count_lines(files)  # Also brings the files into the page cache.
    details: dict[str, object] = {"threads": args.threads, "dataset": kind}

    # Paddle drops a trainer description into the working directory on every run.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if dumping:
            enable_dump(program, graph, kind, scratch)
        stopwatch = Stopwatch()
        if kind in MEMORY_FEEDS:
            dataset.load_into_memory()
            details["load_seconds"] = round(stopwatch.read().seconds, 3)
        if training:
            executor.train_from_dataset(program, dataset)
        elif dumping:
            executor.infer_from_dataset(program, dataset)
        cost = stopwatch.read()
        if dumping:
            parts = sorted(Path(scratch).glob("part-*"))
            if (lines := count_lines(parts)) != examples:
                raise SystemExit(f"dumped {lines} lines for {examples} examples")
            details |= {"dump_files": len(parts), "dump_mb": round(megabytes(parts), 1)}

    details["input_mb_per_s"] = round(megabytes(files) / cost.seconds, 1)
    test_auc = score_test_split(graph, executor, args.data) if training else None
    emit(f"paddle-{paddle.__version__}", args.workload, examples, cost, test_auc, **details)


if __name__ == "__main__":
    main()
