#!/usr/bin/env python3
"""Checks that each crate's top-level modules, its layers, use each other in one direction only.

    python3 .ci/layers.py [--order] [engine/src/lib.rs ...]

Blank lines cut the `mod` lines of a crate's root file into groups. A module may use the modules of
earlier groups, and those of its own group as long as that makes no cycle. It must name them:
`crate::schema::Schema`, and not the root's `crate::Schema`, which would hide the layer. Unit tests
may use anything.
"""

import argparse
import graphlib
import itertools
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

NOT_CODE = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \b[bc]?r(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])'""",
    re.DOTALL | re.VERBOSE,
)
MODULE = re.compile(r"^(?:pub\S* )?mod (\w+)", re.MULTILINE)
TEST_ONLY = re.compile(r"#\[cfg\((?:all\()?test\b[^;{]*[;{]")

Token = tuple[str, int]  # The text, and its line.


def blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def code(file: Path) -> str:
    """The file's text with comments, literals and unit tests blanked out."""
    text = NOT_CODE.sub(lambda match: blank(match[0]), file.read_text())
    while match := TEST_ONLY.search(text):
        end, depth = match.end(), match[0].count("{")
        while depth:
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            end += 1
        text = text[: match.start()] + blank(text[match.start() : end]) + text[end:]
    return text


def first_names(tokens: list[Token], at: int, depth: int) -> Iterator[Token]:
    """The names in the crate's root that a path goes through, read from `depth` modules below."""
    word = tokens[at][0]
    if word in ("crate", "super", "self") and tokens[at + 1][0] == "::":
        yield from first_names(tokens, at + 2, {"crate": 0, "super": depth - 1}.get(word, depth))
    elif word == "{":
        braces = 0
        for i in itertools.count(at):
            braces += {"{": 1, "}": -1}.get(tokens[i][0], 0)
            if braces == 0:
                return
            if braces == 1 and tokens[i][0] in ("{", ",") and tokens[i + 1][0] != "}":
                yield from first_names(tokens, i + 1, depth)
    elif depth == 0:
        yield tokens[at]


def uses(folder: Path, module: str, depth: int) -> Iterator[tuple[str, str]]:
    """The names in the crate's root that a module and its children use, each with its place."""
    file = folder / f"{module}.rs"
    if not file.exists():
        file = folder / module / "mod.rs"
    lines = enumerate(code(file).split("\n"), 1)
    tokens = [(word, n) for n, line in lines for word in re.findall(r"\w+|::|\S", line)]
    words = [word for word, _ in tokens] + ["", ""]
    blocks: list[bool] = []  # For each open brace, whether it opens a module.
    for at, word in enumerate(words):
        if word == "{":
            blocks.append(words[at - 2] == "mod")
        elif word == "}":
            blocks.pop()
        elif word == "mod" and words[at + 2] == ";":
            yield from uses(folder / module, words[at + 1], depth + 1)
        elif words[at - 1] in ("::", "$"):
            continue  # The middle of a path, or an exported macro's `$crate`.
        elif word in ("crate", "super") and words[at + 1] == "::":
            for name, line in first_names(tokens, at, depth + sum(blocks)):
                yield name, f"{file}:{line}"


def check(root: Path, show_order: bool) -> Iterator[str]:
    paragraphs = enumerate(root.read_text().split("\n\n"))
    groups = {module: n for n, text in paragraphs for module in MODULE.findall(text)}
    # For each module, the modules that it uses, and the first place at which it does.
    graph: dict[str, dict[str, str]] = {}
    for module in re.findall(MODULE.pattern + ";", code(root), re.MULTILINE):
        graph[module] = {}
        for name, place in uses(root.parent, module, 1):
            if name not in groups:
                yield f"{place}: `crate::{name}` hides its layer; name a module that defines it"
            elif groups[name] > groups[module]:
                yield f"{place}: `{module}` uses `{name}`, which {root} lists in a later group"
            elif name != module:
                graph[module].setdefault(name, place)
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        steps = itertools.pairwise(reversed(error.args[1]))
        yield f"{root}: import cycle" + "".join(
            f"\n  {graph[user][used]}: `{user}` uses `{used}`" for user, used in steps
        )
    else:
        if show_order:
            print(f"{root}: {' <- '.join(order)}")


def workspace_roots() -> list[Path]:
    manifest = tomllib.loads(Path("Cargo.toml").read_text())
    libraries = [Path(member, "src/lib.rs") for member in [*manifest["workspace"]["members"], "."]]
    libraries = [root for root in libraries if root.exists()]  # `python/command` has no sources.
    return libraries + [Path(binary["path"]) for binary in manifest["bin"]]


def main() -> None:
    parser = argparse.ArgumentParser(description="Checks the layers inside the crates.")
    parser.add_argument("roots", nargs="*", type=Path, help="root files of crates; all by default")
    parser.add_argument("--order", action="store_true", help="print an order of the layers")
    args = parser.parse_args()
    faults = [
        fault for root in args.roots or workspace_roots() for fault in check(root, args.order)
    ]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
