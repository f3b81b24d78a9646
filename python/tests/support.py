"""Generated rows, a config for them, and ways to look at a run."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import oxteam

# Only a hang takes this long.
DEADLINE = 120
COMMAND = Path(sys.executable).with_name("oxteam")


def make_clicks(rows, seed=0):
    """Every column but `id` and `click` has nulls."""
    random = np.random.default_rng(seed)
    item, price = random.integers(40, size=rows), random.random(rows)

    def gaps():
        return random.random(rows) < 0.05

    tags = [None if n % 17 == 0 else [f"t{n % 5}", f"t{n % 3}"][: n % 3] for n in range(rows)]
    seconds = 1_700_000_000 + 600 * np.arange(rows)
    return pa.table(
        {
            "id": [f"r{n}" for n in range(rows)],
            "click": (random.random(rows) < 0.1 + 0.8 * (item % 2)).astype(np.int64),
            "item": pa.array([f"item number {it}" for it in item], mask=gaps()),
            "shop": pa.array(random.integers(9, size=rows), mask=gaps()),
            "price": pa.array(price, mask=gaps()),
            "tags": pa.array(tags, pa.list_(pa.string())),
            "at": pa.array(seconds * 1_000_000, pa.timestamp("us"), mask=gaps()),
        }
    )


def make_log(users=60, events=12):
    """Each user takes the items of a ring in turn."""
    user, step = np.divmod(np.arange(users * events), events)
    items = [f"i{it}" for it in (user + step) % 30]
    return pa.table({"user": [f"u{it}" for it in user], "item": items, "ts": 1_700_000_000 + step})


def make_config(output="out", **dataset):
    """A run that repeats bit for bit."""
    return {
        "trainer": {"worker": "sync", "batches_per_step": 2, "epochs": 2, "output": output},
        "dataset": {
            "format": "parquet",
            "batch_size": 64,
            "readers": 2,
            "ins_id": "id",
            "slots": [
                {"name": "click", "type": "label"},
                {"name": "item", "type": "category"},
                {"name": "shop", "type": "category"},
                {"name": "price", "type": "float", "default": 0.5},
                {"name": "tags", "type": "category"},
                {"name": "hour", "type": "category", "column": "at", "time": "hour"},
            ],
            **dataset,
        },
        "model": {"preset": "dnn", "settings": {"hidden": [8], "dim": 4}},
    }


def weights(output="out"):
    return Path(output, "model", "weights.safetensors").read_bytes()


def weights_from(data, config=None, **arguments):
    config = config or make_config()
    oxteam.train(config, data, overwrite=True, **arguments)
    return weights(config["trainer"]["output"])


def command(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, timeout=DEADLINE)
