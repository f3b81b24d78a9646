"""Train models that use every op, export them, and compare onnxruntime's scores with oxteam's.

Usage: check.py PATH/oxteam
"""

import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import xxhash

MANUAL = Path(__file__).resolve().parents[2] / "docs/models.md"
POOLS = ("sum", "mean", "sqrt", "max", "first", "last")
TOLERANCE = 1e-5
ONLY_FOR_TRAINING = {"send", "recv", "bpr", "candidate_softmax"}

SLOTS = """[
  { name = "click", type = "label" },
  { name = "class", type = "id", width = 1 },
  {name = "dense", type = "float", width = 3, offset = -2, scale = 0.5, log1p = true, default = 4},
  { name = "image", type = "float", shape = [2, 5, 4] },
  { name = "series", type = "float", width = "any", scale = 0.1 },
  { name = "user", type = "id", width = 1 },
  { name = "pair", type = "id", width = 2 },
  { name = "tags", type = "id" },
  { name = "words", type = "category", weighted = true, scale = 2 },
  { name = "city", type = "category", width = 1 },
]"""

EDGES = """
trainer.output = "out"
optimizer = { type = "sgd", learning_rate = 0.1 }
[dataset]
files = ["train"]
slots = [
  { name = "click", type = "label" },
  { name = "item", type = "id", width = 1 },
  { name = "x", type = "float" },
]
[model]
loss = "loss"
outputs = ["logit", "x", "logit", "item"]
tables = [{ name = "fixed", dim = 1, rows = 5 }]
layers = [
  { name = "logit", op = "embedding", inputs = ["item"], table = "fixed" },
  { name = "loss", op = "sigmoid_cross_entropy", inputs = ["logit", "click"] },
]
"""


def sequence_layers():
    biased = "heads = 2, distances = 2"
    return [
        ("times", "scale", "series", "scale = 50"),
        ("mask", "relu", "series", ""),
        ("placed", "position_embedding", "steps", "positions = 2"),
        ("counted_back", "position_embedding", "placed", "positions = 2, from_end = true"),
        ("timed", "gap_embedding", "counted_back times", ""),
        ("soft", "gelu", "timed", ""),
        ("earlier", "attention", "soft timed steps times", f"{biased}, causal = true"),
        ("all", "attention", "earlier soft timed", 'weights = "silu"'),
        ("shares", "sequence_softmax", "all mask", ""),
        ("units", "l2_normalize", "shares", ""),
        ("query", "linear", "dense", "units = 2"),
        ("found", "attention", "query earlier units times", biased),
        ("sequences", "silu", "found", ""),
    ]


def layers():
    """Each layer's name, op, inputs and keys."""
    pooled = [(p, "embedding", "tags pair", f'table = "growing", pool = "{p}"') for p in POOLS]
    pooled += [(f"series_{pool}", "pool", "steps", f'pool = "{pool}"') for pool in POOLS]
    parts = [name for name, *_ in pooled] + ["single", "text", "both", "small", "dense", "attended"]
    return [
        ("steps", "linear", "series", 'units = 2, activation = "tanh"'),
        *pooled,
        ("single", "embedding", "user", 'table = "growing"'),
        ("text", "embedding", "words city", 'table = "fixed", pool = "mean"'),
        ("both", "embedding", "pair", 'table = "growing", pool = "none"'),
        ("items", "embedding", "tags", 'table = "growing", pool = "none"'),
        ("gate", "linear", "items", 'units = 1, bias = false, activation = "sigmoid"'),
        ("gated", "mul", "items gate", ""),
        ("attended", "pool", "gated", ""),
        ("maps", "conv2d", "image", "filters = 3, kernel = 2, stride = 2, padding = 1"),
        ("small", "max_pool2d", "maps", "size = 2, stride = 1"),
        ("pairs", "dot_pairs", "both", "dim = 2"),
        ("summed", "fm", "both", "dim = 2"),
        ("normal", "layer_norm", "both", ""),
        ("usual", "data_norm", "dense", ""),
        ("batched", "batch_norm", "normal", "epsilon = 0.01"),
        ("crossed", "cross", "normal batched", ""),
        ("low_rank", "cross", "normal crossed", "rank = 2"),
        ("thinned", "dropout", "low_rank", "rate = 0.3"),
        ("beside", "expand", "single items", ""),
        ("matched", "mul", "beside items", ""),
        ("matches", "pool", "matched", ""),
        ("counts", "embedding", "user tags", 'table = "growing.counts"'),
        ("rates", "cvm", "counts", "dim = 2"),
        ("rate", "cvm", "counts", ""),
        ("rest", "cvm", "both", "dim = 3, use_cvm = false"),
        ("small_rate", "scale", "rate", "scale = 0.001"),
        *sequence_layers(),
        (
            "more",
            "concat",
            "sequences pairs summed usual thinned matches rates small_rate rest",
            "",
        ),
        ("features", "concat", " ".join([*parts, "more"]), ""),
        ("wide", "linear", "features", "units = 6"),
        ("hidden", "relu", "wide", ""),
        ("left", "slice", "hidden", "end = 3"),
        ("right", "slice", "wide", "start = 3"),
        ("bent", "tanh", "right", ""),
        ("logits", "add", "left bent", ""),
        ("total", "row_sum", "logits", ""),
        ("logit", "scale", "total", "scale = 0.5, bias = -0.25"),
        ("pred", "sigmoid", "logit", ""),
        ("classes", "softmax", "logits", ""),
        ("a", "sigmoid_cross_entropy", "logit click", ""),
        ("b", "softmax_cross_entropy", "logits class", ""),
        ("c", "mse", "left dense", ""),
        ("loss", "add", "a b c", ""),
    ]


def config(outputs, fixed_rows):
    def line(name, op, inputs, keys):
        rest = f", {keys}" if keys else ""
        return f'{{ name = "{name}", op = "{op}", inputs = {inputs.split()}{rest} }},'

    body = "\n".join(line(*layer) for layer in layers())
    return f"""
trainer.output = "out"
optimizer = {{ type = "adam", learning_rate = 0.01 }}
dataset = {{ files = ["train"], batch_size = 16, slots = {SLOTS} }}
[model]
loss = "loss"
outputs = {outputs}
layers = [{body}]
tables = [
  {{ name = "growing", dim = 3, init_range = 0.5, clicks = "click", min_count = 2 }},
  {{ name = "fixed", dim = 4, rows = {fixed_rows}, init_range = 0.5 }},
]
"""


def make_row(rng, ids):
    """Half of the ids are above 2^63."""

    def some_id():
        return rng.choice([0, 2**64 - 1]) ^ rng.randrange(ids)

    def floats(count):
        return [round(rng.uniform(-9, 9), 3) for _ in range(count)]

    return {
        "click": [rng.randrange(2)],
        "class": [rng.randrange(3)],
        "dense": [*floats(2), rng.choice([float("nan"), 1.5])],
        "image": [x / 9 for x in floats(40)],
        "series": floats(rng.randrange(4)),
        "user": [some_id()],
        "pair": [some_id(), some_id()],
        "tags": [some_id() for _ in range(rng.randrange(5))],
        "words": [f"w{rng.randrange(ids)}:{rng.random():.2f}" for _ in range(rng.randrange(3))],
        "city": [f"c{rng.randrange(ids)}"],
    }


def category_id(namespace, text):
    return xxhash.xxh3_64_intdigest(text.encode(), xxhash.xxh3_64_intdigest(namespace.encode()))


def feed(session, rows):
    """The inputs as docs/serving.md describes them."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    pairs = [[word.split(":") for word in words] for words in columns["words"]]
    columns["words"] = [[category_id("words", text) for text, _ in row] for row in pairs]
    columns["words.weights"] = [[float(weight) for _, weight in row] for row in pairs]
    columns["city"] = [[category_id("city", text)] for [text] in columns["city"]]
    inputs = {}
    for wanted in session.get_inputs():
        column = columns[wanted.name.removesuffix("@lengths")]
        longest = max(1, *map(len, column))
        padded = [row + [0] * (longest - len(row)) for row in column]
        if wanted.name.endswith("@lengths"):
            inputs[wanted.name] = np.array([len(row) for row in column], np.int64)
        elif wanted.type == "tensor(int64)":
            inputs[wanted.name] = np.array(padded, np.uint64).view(np.int64)
        else:
            inputs[wanted.name] = np.array(padded, np.float32)
    if "image" in inputs:
        inputs["image"] = inputs["image"].reshape(-1, 2, 5, 4)
    return inputs


def run_in(folder, binary, *words):
    return subprocess.run([binary, *words], cwd=folder, check=True, stdout=subprocess.PIPE)


def check_edges(binary):
    """Outputs that are listed twice or are slots, and ids that a fixed table lacks."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "train").write_text("1 1 1 3 1 0.5\n1 0 1 4 1 2\n")
        (folder / "run.toml").write_text(EDGES)
        run_in(folder, binary, "train", "run.toml", "--quiet")
        run_in(folder, binary, "export", "out/model", "--format", "onnx")
        onnx.checker.check_model(str(folder / "model.onnx"), full_check=True)
        session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
    assert [output.name for output in session.get_outputs()] == ["logit", "x@output", "item@output"]

    def outputs(item):
        inputs = {"item": np.array([[item]], np.int64), "x": np.array([[2]], np.float32)}
        return [out.item() for out in session.run(None, inputs)]

    assert outputs(4)[1:] == [2, 4]
    onnxruntime.set_default_logger_severity(4)
    for item in (5, -1, -5):
        with np.testing.assert_raises_regex(Exception, "out of data bounds"):
            outputs(item)


def check_towers(binary, preset):
    """The user's tower in onnxruntime, with the items' vectors in NumPy, scores as oxteam."""
    rng = random.Random(2)
    logs = {f"u{user}": rng.sample(range(30), rng.randint(2, 7)) for user in range(40)}
    lines = (f"{user},i{it},{at * at}" for user, its in logs.items() for at, it in enumerate(its))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "log.csv").write_text("\n".join(["user,item,ts", *lines]))

        def run(words):
            return run_in(folder, binary, *words.split()).stdout.decode()

        columns = "--user user --item item --time ts"
        (folder / "run.toml").write_text(run(f"init log.csv --model {preset} {columns}"))
        run("train run.toml --quiet --set trainer.epochs=2")
        run("export out/model --format npy")
        vectors, texts = np.load(folder / "items.npy"), (folder / "items.txt").read_text().split()
        expected = [line.split("\t") for line in run("recommend out/model log.csv").splitlines()]
        towers = {}
        for tower in ("user_vector", "item_vectors"):
            run(f"export out/model --outputs {tower} --output {tower}.onnx")
            onnx.checker.check_model(str(folder / f"{tower}.onnx"), full_check=True)
            towers[tower] = onnxruntime.InferenceSession(str(folder / f"{tower}.onnx"))

    def ids(rows):
        longest = max(map(len, rows))
        padded = [
            [category_id("item", it) for it in row] + [0] * (longest - len(row)) for row in rows
        ]
        return np.array(padded, np.uint64).view(np.int64), np.array(list(map(len, rows)))

    def output(tower, inputs):
        return towers[tower].run(
            None, {it.name: inputs[it.name] for it in towers[tower].get_inputs()}
        )[0]

    items, count = ids([texts])
    found = output("item_vectors", {"item.candidates": items, "item.candidates@lengths": count})
    np.testing.assert_allclose(found[0], vectors, rtol=0, atol=TOLERANCE)
    items, counts = ids([[f"i{it}" for it in its] for its in logs.values()])
    seconds = np.tile(np.arange(items.shape[1], dtype=np.float32) ** 2, (len(logs), 1))
    inputs = {
        "item.history": items,
        "item.history@lengths": counts,
        "item.history.seconds": seconds,
    }
    scores = dict(zip(logs, output("user_vector", inputs) @ vectors.T, strict=True))
    assert len(expected) == 10 * len(logs)
    for user, item, score in expected:
        assert abs(scores[user][texts.index(item)] - float(score)) < TOLERANCE


def check(binary, outputs, fixed_rows, files):
    rng = random.Random(1)
    # Scoring meets ids that training has not.
    data = {"train": [make_row(rng, 20) for _ in range(200)]}
    data["test"] = [make_row(rng, 30) for _ in range(60)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, rows in data.items():
            slots = ([f"{len(v)} {' '.join(map(str, v))}" for v in row.values()] for row in rows)
            (folder / name).write_text("".join(" ".join(row) + "\n" for row in slots))
        (folder / "run.toml").write_text(config(outputs, fixed_rows))

        def run(*words):
            return run_in(folder, binary, *words)

        run("train", "run.toml", "--quiet")
        run("export", "out/model", "--format", "onnx")
        assert sorted(path.name for path in folder.glob("model.*")) == files
        expected = np.loadtxt(
            run("predict", "out/model", "test").stdout.decode().splitlines(), ndmin=2
        )
        onnx.checker.check_model(str(folder / "model.onnx"), full_check=True)
        session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
    assert [output.name for output in session.get_outputs()] == outputs
    assert ("click" in feed(session, data["test"])) == ("loss" in outputs)
    worst = 0.0
    for part in [slice(None), *(slice(row, row + 1) for row in range(20))]:
        rows = data["test"][part]
        found = np.hstack(
            [out.reshape(len(rows), -1) for out in session.run(None, feed(session, rows))]
        )
        np.testing.assert_allclose(found, expected[part], rtol=0, atol=TOLERANCE)
        worst = max(worst, np.abs(found - expected[part]).max())
    print(f"{outputs}: {expected.size} values, which differ by {worst:.1e} at most")


def main():
    binary = str(Path(sys.argv[1]).resolve())
    table = MANUAL.read_text().split("| Op |")[1].split("\n\n")[0]
    documented = set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) - ONLY_FOR_TRAINING
    untested = {op for _, op, *_ in layers()} ^ documented
    assert not untested, f"{untested} must be both in layers() and in {MANUAL.name}"
    check(binary, ["pred", "classes", "features", "maps", "both", "loss"], 11, ["model.onnx"])
    check(binary, ["pred"], 17_000_000, ["model.onnx", "model.onnx.data"])
    check_edges(binary)
    for preset in ("sasrec", "hstu", "two-tower"):
        check_towers(binary, preset)


if __name__ == "__main__":
    main()
