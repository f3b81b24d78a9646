"""Time the reading of the same rows in every input format, and print one table.

Each round runs every format once, so that a busy minute slows all of them alike.
"""

from __future__ import annotations

import argparse
import gzip
import json
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from run import BINARY, ROOT, prepare, read_through

DENSE, SPARSE, VOCAB = 13, 26, 1_000_001
NAMES = ["id", "label", *(f"I{n + 1}" for n in range(DENSE)), *(f"C{n + 1}" for n in range(SPARSE))]


@dataclass(frozen=True)
class Row:
    """A row of the benchmark's data, as text."""

    ins_id: str
    label: str
    dense: list[str]
    ids: list[str]

    @classmethod
    def parse(cls, line: str) -> Row:
        tokens = line.split()
        return cls(tokens[1], tokens[3], tokens[5 : 5 + DENSE], tokens[6 + DENSE :: 2])


def cells(row: Row) -> list[str]:
    return [row.ins_id, row.label, *row.dense, *row.ids]


def named(row: Row) -> list[tuple[str, str]]:
    sparse = zip(NAMES[-SPARSE:], row.ids, strict=True)
    return [("id", row.ins_id), ("label", row.label), *(("dense", x) for x in row.dense), *sparse]


def libsvm(row: Row) -> str:
    dense = (f"{index}:{x}" for index, x in enumerate(row.dense, 1))
    ids = (f"{DENSE + 1 + int(id_)}:1" for id_ in row.ids)
    return " ".join([row.label, *dense, *ids, "#", row.ins_id])


def libffm(row: Row) -> str:
    dense = (f"{index}:{index}:{x}" for index, x in enumerate(row.dense))
    ids = (f"{index}:{id_}:1" for index, id_ in enumerate(row.ids, DENSE))
    return " ".join([row.label, *dense, *ids, "#", row.ins_id])


def json_line(row: Row) -> str:
    ids = (f'"{name}":{id_}' for name, id_ in zip(NAMES[-SPARSE:], row.ids, strict=True))
    dense = f'"dense":[{",".join(row.dense)}]'
    return "{" + ",".join([f'"id":{row.ins_id}', f'"label":{row.label}', dense, *ids]) + "}"


SPELLINGS: dict[str, Callable[[Row], str]] = {
    "csv": lambda row: ",".join(cells(row)),
    "quoted": lambda row: '"' + '","'.join(cells(row)) + '"',
    "tsv": lambda row: "\t".join(cells(row)),
    "slot-value": lambda row: " ".join(f"{name}:{value}" for name, value in named(row)),
    "value-slot": lambda row: " ".join(f"{value}:{name}" for name, value in named(row)),
    "libsvm": libsvm,
    "libffm": libffm,
    "jsonl": json_line,
}


def convert(source: Path, target: Path) -> None:
    """Write each file again in every format, unless that has been done."""
    if (target / "_SUCCESS").exists():
        return
    for part in sorted(source.iterdir()):
        text = part.read_bytes()
        rows = [Row.parse(line) for line in text.decode().splitlines()]
        files = {
            k: "".join(f"{spell(r)}\n" for r in rows).encode() for k, spell in SPELLINGS.items()
        }
        files |= {"gzip": gzip.compress(text, 6), "zstd": pa.compress(text, "zstd", asbytes=True)}
        for name, content in {**files, "parquet": b"", "arrow": b""}.items():
            (target / name).mkdir(parents=True, exist_ok=True)
            (target / name / part.name).write_bytes(content)
        options = pyarrow.csv.ReadOptions(column_names=NAMES)
        table = pyarrow.csv.read_csv(target / "csv" / part.name, read_options=options)
        pq.write_table(table, target / "parquet" / part.name)
        with pa.ipc.new_file(target / "arrow" / part.name, table.schema) as writer:
            writer.write_table(table.combine_chunks(), max_chunksize=1 << 16)
    items = "".join(f"{item},g{item % 20},b{item % 5000}\n" for item in range(VOCAB))
    (target / "items.csv").write_text("item,genre,brand\n" + items)
    (target / "_SUCCESS").touch()


@dataclass(frozen=True)
class Case:
    """One line of the table."""

    title: str
    folder: Path
    settings: list[str] = field(default_factory=list)
    binary: Path = BINARY

    def seconds(self, rows: int) -> float:
        config = ROOT / "configs/bench-load.toml"
        read_through(self.folder)
        settings = [f"files={json.dumps([str(self.folder)])}", "in_memory=false", *self.settings]
        command = [str(self.binary), "infer", str(config), "--json", "--quiet"]
        command += [f"--set=dataset.{setting}" for setting in settings]
        report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        if report["rows_used"] != rows:
            raise SystemExit(f"{self.title}: {rows} rows in, and {report}")
        return float(report["seconds"])


def list_cases(source: Path, target: Path, baseline: Path | None) -> list[Case]:
    table = ["header=false", "format=csv"]
    parquet = ["format=parquet", "ins_id=id", "slots[1].column=I1", "interleave=2"]
    categories = "slots[2].type=category"
    one_slot_of_ids = 'slots[2]={ name = "ids", type = "id" }'
    joined = [
        f"joins=[{{ files = [{json.dumps(str(target / 'items.csv'))}], on = 'C3', key = 'item' }}]",
        "slots=[{name='label', type='float'}, {name='dense', type='float', width=13},"
        " {name='C1..C26', type='id'}, {name='genre', type='category'},"
        " {name='brand', type='category'}, {name='pair', type='category', cross=['C1', 'genre']}]",
    ]
    cases = [
        Case("MultiSlot", source),
        Case("MultiSlot, gzip", target / "gzip", ["interleave=2"]),
        Case("MultiSlot, zstd", target / "zstd", ["interleave=2"]),
        Case("CSV", target / "csv", table),
        Case("CSV, ids as categories", target / "csv", [*table, categories]),
        Case("CSV, two joined slots and a cross", target / "csv", [*table, *joined]),
        Case("CSV, every cell quoted", target / "quoted", table),
        Case("TSV", target / "tsv", ["header=false", "format=tsv"]),
        Case("`slot:value`", target / "slot-value", ["format=slot:value", "ins_id=id"]),
        Case("`value:slot`", target / "value-slot", ["format=value:slot", "ins_id=id"]),
        Case("libsvm", target / "libsvm", ["format=libsvm", "ins_id=comment", one_slot_of_ids]),
        Case("libffm", target / "libffm", ["format=libffm", "ins_id=comment"]),
        Case("JSON Lines", target / "jsonl", ["format=jsonl", "ins_id=id"]),
        Case("Parquet, Snappy", target / "parquet", parquet),
        Case("Parquet, ids as categories", target / "parquet", [*parquet, categories]),
        Case("Arrow", target / "arrow", [*parquet, "format=arrow"]),
    ]
    usual = ("MultiSlot", "CSV", "CSV, ids as categories", "`slot:value`", "Parquet, Snappy")
    return cases + [
        replace(case, title=f"{case.title}, by the baseline", binary=baseline)
        for case in cases
        if baseline and case.title in usual
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another oxteam binary to time beside it")
    args = prepare(parser, rounds=9)
    source, target = args.work / "data/train", args.work / "formats"
    convert(source, target)
    rows = sum(part.read_bytes().count(b"\n") for part in source.iterdir())

    cases, times = list_cases(source, target, args.baseline), defaultdict(list)
    for _ in range(args.rounds):
        for case in cases:
            times[case.title].append(case.seconds(rows))
    print("| Format | MB on disk | MB/s | Rows/s | Rows/s relative to MultiSlot |")
    print("|---|--:|--:|--:|--:|")
    for case in cases:
        seconds = statistics.median(times[case.title])
        size = sum(part.stat().st_size for part in case.folder.iterdir()) / 1e6
        pairs = zip(times["MultiSlot"], times[case.title], strict=True)
        share = statistics.median(first / own for first, own in pairs)
        figures = f"{size:.0f} | {size / seconds:,.0f} | {round(rows / seconds, -3):,.0f}"
        print(f"| {case.title} | {figures} | {share:.2f} |")


if __name__ == "__main__":
    main()
