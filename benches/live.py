"""Time `oxteam serve` beside Python servers, and the way from a finished period to its scores."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from formats import Row
from run import BINARY, ROOT

SECONDS, ROUNDS, SIZES = 3, 3, (1, 500)
TABLE_IDS, PERIOD_ROWS, PERIODS = 10_000_000, (10_000, 100_000), 6
GROWING = 'model.tables=[{ name = "emb", dim = 8, init_range = 0.01 }]'
Request = tuple[str, dict[str, str], bytes]


def request_of(rows: list[Row]) -> Request:
    """One row as plain JSON, and more as binary tensors."""
    if len(rows) == 1:
        ids = {f"C{n + 1}": int(id) for n, id in enumerate(rows[0].ids)}
        return "/predict", {}, json.dumps({"dense": [*map(float, rows[0].dense)], **ids}).encode()
    columns = np.array([row.ids for row in rows], np.int64).T
    arrays = {f"C{n + 1}": column[:, None] for n, column in enumerate(columns)}
    arrays["dense"] = np.array([row.dense for row in rows], np.float32)
    inputs = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": "FP32" if name == "dense" else "INT64",
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in arrays.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = head + b"".join(array.tobytes() for array in arrays.values())
    return "/v2/models/model/infer", {"Inference-Header-Content-Length": str(len(head))}, body


def ask(url: str, request: Request) -> bytes:
    path, headers, body = request
    with urllib.request.urlopen(urllib.request.Request(url + path, body, headers)) as answer:
        return bytes(answer.read())


def cells(runs: list[tuple[float, float]]) -> str:
    rate, p99 = (statistics.median(column) for column in zip(*runs))
    return f"{rate:,.0f} | {p99:.2f}"


class Bench:
    def __init__(self, binary: Path, data: Path, folder: Path) -> None:
        self.binary, self.folder = str(binary), folder
        self.train, self.test = (
            [line for part in sorted((data / name).iterdir()) for line in part.open()]
            for name in ("train", "test")
        )
        rows, self.first = [Row.parse(line) for line in self.test], {}
        for size in SIZES:
            requests = [request_of(rows[at : at + size]) for at in range(0, len(rows), size)]
            self.first[size] = requests[0]
            with (folder / f"{size}.requests").open("wb") as file:
                for path, headers, body in requests:
                    fields = headers | {"Host": "localhost", "Content-Length": str(len(body))}
                    lines = [f"POST {path} HTTP/1.1", *map(": ".join, fields.items()), "", ""]
                    whole = "\r\n".join(lines).encode() + body
                    file.write(b"%d\n" % len(whole) + whole)

    def add_period(self, name: str, lines: list[str]) -> float:
        """Returns the time at which it was finished."""
        (self.folder / name).mkdir(parents=True)
        (self.folder / name / "rows").write_text("".join(lines))
        os.sync()
        (self.folder / name / "_SUCCESS").touch()
        return time.perf_counter()

    def follow(self, logs: str, output: str, *keys: str) -> list[str]:
        keys += (f"dataset.files={logs}", f"trainer.output={output}", "dataset.slots[2].width=1")
        config = str(ROOT / "configs/bench-dnn-small.toml")
        return [self.binary, "train", config, "--follow", "-q", *(f"--set={key}" for key in keys)]

    def run(self, words: list[str]) -> str:
        return subprocess.check_output(words, cwd=self.folder, text=True)

    @contextlib.contextmanager
    def started(self, words: list[str]) -> Iterator[None]:
        env = os.environ | {"MODEL": "model.onnx", "PYTHONDONTWRITEBYTECODE": "1"}
        quiet = subprocess.DEVNULL
        with subprocess.Popen(words, cwd=self.folder, env=env, stdout=quiet, stderr=quiet) as child:
            try:
                yield
            finally:
                child.terminate()

    @contextlib.contextmanager
    def server(self, words: list[str]) -> Iterator[str]:
        """Gives its URL, once it answers."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        with self.started([*words, "--port", str(port)]):
            for _ in range(600):
                with contextlib.suppress(OSError):
                    ask(f"http://127.0.0.1:{port}", self.first[1])
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"

    def load(self, url: str, size: int, connections: int) -> tuple[float, float]:
        """The requests per second, and their 99th percentile in milliseconds."""
        flags = ["-t1", f"-c{connections}", f"-d{SECONDS}s", f"-s{ROOT}/benches/requests.lua"]
        rate, p99, failed = self.run(["wrk", *flags, url, "--", f"{size}.requests"]).split()[-3:]
        assert failed == "0", f"{failed} requests have failed"
        return float(rate), float(p99)

    def row_types(self) -> None:
        self.add_period("all/0", self.train)
        (self.folder / "test").write_text("".join(self.test))
        clicked = np.array([float(Row.parse(line).label) > 0 for line in self.test])
        print("| Rows | MB | AUC |\n|---|--:|--:|")
        for rows in ("f32", "f16", "int8"):
            keys = [
                "dataset.readers=1",
                "follow.idle_seconds=0",
                f"follow.publish.precision={rows}",
            ]
            self.run(self.follow("all", rows, *keys))
            lines = self.run([self.binary, "predict", f"{rows}/published", "test"]).splitlines()
            ranks = np.argsort(np.argsort([float(line.split()[1]) for line in lines]))
            auc = (ranks[clicked].mean() - (clicked.sum() - 1) / 2) / (~clicked).sum()
            size = sum(it.stat().st_size for it in self.folder.glob(f"{rows}/published/*/*"))
            print(f"| {rows} | {size / 1e6:.1f} | {auc:.6f} |", flush=True)

    def beside_python(self) -> None:
        self.run([self.binary, "export", "f32/published"])
        uvicorn = [sys.executable, "-m", "uvicorn", f"--app-dir={ROOT}/benches/peers"]
        uvicorn += ["--log-level=error", "--lifespan=off", "--workers=2"]
        commands = {
            "oxteam": [self.binary, "serve", "f32/published"],
            "FastAPI": [*uvicorn, "onnx_server:framework"],
            "bare ASGI": [*uvicorn, "onnx_server:bare"],
        }
        print("\n| Rows | Connections | Server | Requests/s | p99, ms |\n|--:|--:|---|--:|--:|")
        with contextlib.ExitStack() as stack:
            urls = {name: stack.enter_context(self.server(it)) for name, it in commands.items()}
            scores = [np.frombuffer(ask(it, self.first[500])[-2000:], "f") for it in urls.values()]
            np.testing.assert_allclose(scores[1:], [scores[0]] * 2, rtol=0, atol=1e-5)
            for size, connections in ((1, 1), (1, 32), (500, 1), (500, 32)):
                runs = [
                    [self.load(url, size, connections) for url in urls.values()]
                    for _ in range(ROUNDS)
                ]
                for name, own in zip(urls, zip(*runs)):
                    print(f"| {size} | {connections} | {name} | {cells(list(own))} |", flush=True)

    def periods(self) -> None:
        """The first period's ids are all new, and fill the table."""
        start = " ".join(self.train[0].split()[:18])
        ids = np.arange(2_000_000, 2_000_000 + TABLE_IDS // 26 * 26 + 26).reshape(-1, 26)
        filler = [f"{start} 1 {' 1 '.join(map(str, row))}\n" for row in ids.tolist()]
        self.add_period("logs/0", filler + self.train[:300_000])
        keys = [GROWING, "follow.poll_seconds=0.05", "follow.publish.keep=99"]
        keys += ['follow.gate={ metric = "auc", min = 0.6 }']
        self.run(self.follow("logs", "out", *keys, "follow.idle_seconds=0"))
        print("\n| Rows of a period | Seconds until it is live | Delta, MB |\n|--:|--:|--:|")
        serve, used, version = [self.binary, "serve", "out/published"], 300_000, 1
        with self.started(self.follow("logs", "out", *keys)), self.server(serve) as url:
            time.sleep(10)
            for rows in PERIOD_ROWS:
                times = []
                for _ in range(PERIODS):
                    ended = self.add_period(f"logs/{version}", self.train[used : used + rows])
                    used, version = used + rows, version + 1
                    while json.loads(ask(url, self.first[1]))["version"] < version:
                        assert time.perf_counter() < ended + 60, "the period has not gone live"
                        time.sleep(0.005)
                    times.append(time.perf_counter() - ended)
                    time.sleep(1)
                files = self.folder.glob(f"out/published/version-{version:06}.delta/*")
                size = sum(it.stat().st_size for it in files) / 1e6
                seconds = f"{statistics.median(times):.2f} (at most {max(times):.2f})"
                print(f"| {rows:,} | {seconds} | {size:.1f} |", flush=True)

    def during_updates(self) -> None:
        """The large periods' versions arrive again during each measurement."""
        versions, copy = sorted((self.folder / "out/published").iterdir()), self.folder / "copy"

        def add(some: list[Path], pause: float) -> None:
            for version in some:
                shutil.copytree(version, copy / ".new", copy_function=os.link)
                (copy / ".new").rename(copy / version.name)
                time.sleep(pause)

        print("\n| Rows | Updates | Requests/s | p99, ms |\n|--:|---|--:|--:|")
        for size in SIZES:
            quiet, busy = [], []
            for _ in range(ROUNDS):
                shutil.rmtree(copy, ignore_errors=True)
                add(versions[:-PERIODS], 0)
                with self.server([self.binary, "serve", "copy"]) as url:
                    quiet.append(self.load(url, size, 1))
                    arguments = (versions[-PERIODS:], SECONDS / (PERIODS + 1))
                    adder = threading.Thread(target=add, args=arguments)
                    adder.start()
                    busy.append(self.load(url, size, 1))
                    adder.join()
                    assert json.loads(ask(url, self.first[1]))["version"] == len(versions)
            print(f"| {size} | none | {cells(quiet)} |\n| {size} | {PERIODS} | {cells(busy)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="the folder of setup.sh")
    parser.add_argument("--only", choices=["peers", "periods"], help="one half of the benchmark")
    parser.add_argument("--binary", type=Path, default=BINARY)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.binary.resolve(), args.work / "data", Path(folder))
        if args.only != "periods":
            bench.row_types()
            bench.beside_python()
        if args.only != "peers":
            bench.periods()
            bench.during_updates()


if __name__ == "__main__":
    main()
