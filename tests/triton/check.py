"""Ask `oxteam serve` through NVIDIA's tritonclient, and compare its scores with `oxteam predict`'s.

Usage: check.py PATH/oxteam
"""

import csv
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tritonclient.http as http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

OXTEAM = str(Path(sys.argv[1]).resolve())
CONFIG = """
trainer.output = "out"
follow = { idle_seconds = 0, gate = { metric = "auc", min = 0.6 } }
model.preset = "deepfm"
[dataset]
files = ["logs"]
format = "csv"
batch_size = 32
slots = [
  { name = "click", type = "label" },
  { name = "user", type = "category", width = 1 },
  { name = "city", type = "category", width = 1, column = "town name", default = "none" },
  { name = "item", type = "id", width = 1 },
  { name = "tags", type = "category", separator = "|" },
  { name = "price", type = "float", log1p = true, default = 3, missing = ["-1"] },
  { name = "hour", type = "category", column = "ts", time = "hour" },
  { name = "user_item", type = "category", cross = ["user", "item"] },
]
"""
COLUMNS = ["user", "town name", "item", "tags", "price", "ts"]
TOKEN = {"Authorization": "Bearer secret"}


def make_rows(count, rng):
    return [
        {
            "user": str(rng.randrange(30)),
            "town name": rng.choice(["Zürich", "a,b", 'say "hi"', ""]),
            "item": rng.choice([rng.randrange(20), 2**63 + rng.randrange(4)]),
            "tags": "|".join(f"t{rng.randrange(9)}" for _ in range(rng.randrange(4))),
            "price": rng.choice([-1, round(rng.uniform(0, 50), 2)]),
            "ts": 1_700_000_000 + rng.randrange(86_400),
        }
        for _ in range(count)
    ]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["click", *COLUMNS])
        writer.writeheader()
        writer.writerows({"click": row["item"] % 2, **row} for row in rows)


def predict(folder, rows):
    write(folder / "asked.csv", rows)
    printed = subprocess.check_output([OXTEAM, "predict", "out/published", "asked.csv"], cwd=folder)
    return np.array(printed.split(), np.float32).reshape(-1, 1)


def arrays_of(rows):
    types = {"item": np.uint64, "price": np.float32, "ts": np.int64}
    return {
        name: np.array([[row[name]] for row in rows], types.get(name, object)) for name in COLUMNS
    }


def infer(client, arrays, binary=True, **more):
    inputs = []
    for name, array in arrays.items():
        inputs.append(http.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    return client.infer("model", inputs, headers=dict(TOKEN), **more)


def check(client, folder, rng):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("model")
    assert not client.is_model_ready("other") and not client.is_model_ready("model", "1")
    assert "binary_tensor_data" in client.get_server_metadata(TOKEN)["extensions"]
    metadata = client.get_model_metadata("model", headers=TOKEN)
    assert [it["name"] for it in metadata["inputs"]] == COLUMNS, metadata
    assert client.get_model_config("model", headers=TOKEN)["output"][0]["name"] == "pred"

    def same(result, expected):
        np.testing.assert_array_equal(result.as_numpy("pred"), expected, strict=True)

    for count in (1, 500):
        rows = make_rows(count, rng)
        arrays, expected = arrays_of(rows), predict(folder, rows)
        for binary in (True, False):
            same(infer(client, arrays, binary), expected)
            outputs = [http.InferRequestedOutput("pred", binary_data=binary)]
            result = infer(client, arrays, not binary, outputs=outputs, request_id="r1")
            same(result, expected)
            assert [result.get_response()[key] for key in ("id", "model_version")] == ["r1", "3"]
        for how in ("gzip", "deflate"):
            both = {"request_compression_algorithm": how, "response_compression_algorithm": how}
            same(infer(client, arrays, model_version="3", **both), expected)
        texts = {name: array.astype(str).astype(object) for name, array in arrays.items()}
        texts["price"] = np.array([[str(row["price"])] for row in rows], object)
        same(infer(client, texts), expected)
        lists = [(row["tags"].split("|") + [""] * 3)[:3] for row in rows]
        others = {"tags": np.array(lists, object), "user": arrays["user"].astype(np.int32)}
        same(infer(client, arrays | others | {"ts": arrays["ts"].astype(np.float64)}), expected)

    # One user and 500 items.
    shared = {name: rows[0][name] for name in ("user", "town name", "tags", "ts")}
    few = {name: array[:1] if name in shared else array for name, array in arrays.items()}
    same(infer(client, few), predict(folder, [row | shared for row in rows]))

    del arrays["item"]
    try:
        infer(client, arrays)
    except InferenceServerException as error:
        assert error.status() == "400" and "lacks the input(s) item" in error.message()
    else:
        raise AssertionError("a request without an input was answered")


def main():
    rng = random.Random(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "run.toml").write_text(CONFIG)
        (folder / "token").write_text("secret")
        for period in range(3):
            write(folder / f"logs/{period}/rows.csv", make_rows(3000, rng))
            (folder / f"logs/{period}/_SUCCESS").touch()
        subprocess.run([OXTEAM, "train", "run.toml", "--follow"], cwd=folder, check=True)
        command = [OXTEAM, "serve", "out/published", "--port", "0", "--token-file", "token"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
            try:
                found = (re.search(r"listening on http://(\S+)", line) for line in server.stderr)
                with http.InferenceServerClient(next(filter(None, found))[1]) as client:
                    check(client, folder, rng)
            finally:
                server.terminate()
        assert server.returncode == 0
    print("tritonclient gets the scores of `predict`")


if __name__ == "__main__":
    main()
