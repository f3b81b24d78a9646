#!/usr/bin/env python3
"""Writes Rust code that compiles only while all of today's public API is there. At a release:

    cargo test --test api && python3 .ci/record_api.py > tests/api/released.rs

It reads rustdoc's JSON for every crate, because most of what `oxteam` exports is defined in the
others. That format is unstable, but only this script needs it: the check itself is the compiler.
"""

import json
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

HEADER = """\
// The API of the latest release, as functions that use each part of it. `.ci/record_api.py` writes
// this file. If it does not compile, a change has broken that API: fix the change, not this file.
#![allow(dead_code, deprecated, non_camel_case_types, non_snake_case, unused, clippy::all)]
"""
# Stable Rust cannot name these traits, or has no use for them as bounds.
IGNORED_TRAITS = {"Drop", "Freeze", "StructuralPartialEq", "UnsafeUnpin"}
PRELUDE = """AsRef Box Clone Copy Default Eq Fn FnMut From Into IntoIterator Iterator Option
    PartialEq Send String Sync Unpin Vec""".split()
FACADES = {"core": "std", "alloc": "std", "serde_core": "serde"}
EXPORT_FROM_ROOT = {"arrow_array", "schemars"}

Json = Any
Key = tuple[str, ...]  # An item's path of definition, which is the same in each crate's JSON.


class Unnameable(Exception):
    """A signature has a type or trait that `oxteam` does not export."""


def variant(tagged: Json) -> tuple[str, Json]:
    return (tagged, None) if isinstance(tagged, str) else next(iter(tagged.items()))


def listed(items: Iterable[str], start: str = "<", end: str = ">") -> str:
    text = ", ".join(items)
    return start + text + end if text else ""


@dataclass(frozen=True)
class Printer:
    """Prints one crate's types, by their public paths."""

    crate: Json
    public: dict[Key, str]
    self_type: str = "Self"
    elided: str = "'_"

    def item(self, id: int) -> Json:
        return self.crate["index"][str(id)]

    def path(self, path: Json, constraints: Iterable[str] = ()) -> str:
        key = tuple(self.crate["paths"][str(path["id"])]["path"])
        if key[0].startswith("oxteam") and key not in self.public:
            raise Unnameable("::".join(key))
        # Other crates export an item from the top-level module that holds its definition.
        crate = FACADES.get(key[0], key[0])
        foreign = [crate, *key[1:-1][: crate not in EXPORT_FROM_ROOT], key[-1]]
        in_prelude = crate == "std" and key[-1] in PRELUDE
        name = self.public.get(key, key[-1] if in_prelude else "::".join(foreign))
        kind, args = variant(path["args"] or {"angle_bracketed": {"args": [], "constraints": []}})
        if kind == "parenthesized":
            inner = replace(self, elided="'_")
            inputs = ", ".join(map(inner.type, args["inputs"]))
            return f"{name}({inputs}){inner.returns(args['output'])}"
        given = [
            self.lifetime(arg["lifetime"]) if "lifetime" in arg else self.type(arg["type"])
            for arg in args["args"]
        ]
        for it in args["constraints"]:
            given.append(f"{it['name']} = {self.type(it['binding']['equality']['type'])}")
        return name + listed([*given, *constraints])

    def lifetime(self, name: str | None) -> str:
        return name if name and name != "'_" else self.elided

    def returns(self, output: Json) -> str:
        return f" -> {self.type(output)}" if output else ""

    def type(self, of: Json) -> str:
        match variant(of):
            case "primitive", name:
                return str(name)
            case "generic", name:
                return self.self_type if name == "Self" else str(name)
            case "resolved_path", path:
                return self.path(path)
            case "tuple", types:
                return f"({', '.join(map(self.type, types))}{',' * (len(types) == 1)})"
            case "slice", element:
                return f"[{self.type(element)}]"
            case "array", array:
                return f"[{self.type(array['type'])}; {array['len']}]"
            case "borrowed_ref", to:
                lifetime = f"{self.lifetime(to['lifetime'])} ".replace("'_ ", "")
                return f"&{lifetime}{'mut ' * to['is_mutable']}{self.type(to['type'])}"
            case "impl_trait", bounds:
                return f"impl {self.bounds(bounds)}"
            case "dyn_trait", dyn:
                parts = [self.path(it["trait"]) for it in dyn["traits"]]
                return f"(dyn {' + '.join(filter(None, [*parts, dyn['lifetime']]))})"
        raise NotImplementedError(of)

    def bounds(self, bounds: Json) -> str:
        def bound(kind: str, it: Json) -> str:
            if kind == "outlives":
                return self.lifetime(it)
            if kind == "use":
                return f"use<{', '.join(variant(captured)[1] for captured in it)}>"
            binder = listed((param["name"] for param in it["generic_params"]), "for<", "> ")
            return binder + ("?" if it["modifier"] == "maybe" else "") + self.path(it["trait"])

        return " + ".join(bound(*variant(it)) for it in bounds)

    def generics(self, *all: Json, extra: Iterable[str] = ()) -> tuple[str, str]:
        """The list of parameters and the `where` clause."""
        names, clauses = list(extra), list[str]()
        for generics in all:
            for param in generics["params"]:
                kind, it = variant(param["kind"])
                if kind == "const":
                    names.append(f"const {param['name']}: {self.type(it['type'])}")
                elif not it.get("is_synthetic"):
                    names.append(param["name"])
                    is_type = kind == "type"
                    bounds = self.bounds(it["bounds"]) if is_type else " + ".join(it["outlives"])
                    if bounds:
                        clauses.append(f"{param['name']}: {bounds}")
            for it in (predicate["bound_predicate"] for predicate in generics["where_predicates"]):
                clauses.append(f"{self.type(it['type'])}: {self.bounds(it['bounds'])}")
        names.sort(key=lambda name: not name.startswith("'"))
        return listed(names), listed(clauses, " where ", "")


def call(p: Printer, path: str, function: Json, *outer: Json) -> str:
    """A function with the released signature, which passes its arguments on to today's."""
    inputs, own = function["sig"]["inputs"], function["generics"]
    types = [p.type(of) for _, of in inputs]
    returns = p.returns(function["sig"]["output"])
    # Only a method's result borrows from `self` without saying so.
    if inputs and inputs[0][0] == "self" and re.match("&(?!')", types[0]):
        types[0] = "&'s " + types[0][1:]
        returns = replace(p, elided="'s").returns(function["sig"]["output"])
    extra = [name for name in ("'s", "'i") if re.search(name + r"\b", " ".join([path, *types]))]
    params, where = p.generics(*outer, own, extra=extra)
    given = (it["name"] for it in own["params"] if it["name"].isidentifier())  # Not `'a` or `impl`.
    turbofish = listed(given, "::<")
    names = [f"a{n}" for n in range(len(types))]
    arguments = ", ".join(f"{name}: {of}" for name, of in zip(names, types))
    body = f"{path}{turbofish}({', '.join(names)})"
    const = "const " * function["header"]["is_const"]
    return f"{const}fn f{params}({arguments}){returns}{where} {{ {body} }}"


def fields(p: Printer, path: str, of: str, item: Json, generics: Json) -> Iterator[str]:
    """For a struct or a variant: builds it if applications can, or else reads each field."""
    params, where = p.generics(generics)
    kind, shape = variant(variant(item["inner"])[1]["kind"])
    ids = shape if kind == "tuple" else (shape or {}).get("fields", [])
    members = [p.item(id) for id in ids if id is not None]
    types = {it["name"]: p.type(it["inner"]["struct_field"]) for it in members}
    has_private = None in ids or isinstance(shape, dict) and shape["has_stripped_fields"]
    if has_private or "non_exhaustive" in item["attrs"]:
        for name, field in types.items():
            body = f"match a {{ {path} {{ {name}: it, .. }} => it, _ => panic!() }}"
            body = f"&a.{name}" if "struct" in item["inner"] else body
            yield f"fn f{params}(a: &{of}) -> *const {field}{where} {{ {body} }}"
        if "variant" in item["inner"]:
            yield f"fn f{params}(a: {of}) -> bool{where} {{ matches!(a, {path} {{ .. }}) }}"
    elif kind == "tuple":
        yield f"fn f{params}() -> fn({', '.join(types.values())}) -> {of}{where} {{ {path} }}"
    else:
        arguments = ", ".join(f"{name}: {field}" for name, field in types.items())
        body = f"{path} {{ {', '.join(types)} }}" if shape else path
        yield f"fn f{params}({arguments}) -> {of}{where} {{ {body} }}"


def trait(p: Printer, path: str, it: Json) -> Iterator[str]:
    methods = {p.item(id)["name"]: p.item(id)["inner"]["function"] for id in it["items"]}
    if it["is_dyn_compatible"]:
        yield f"fn f(a: &dyn {path}) {{}}"
    for name, method in methods.items():
        yield call(replace(p, self_type=f"dyn {path}"), f"{path}::{name}", method)
    try:
        supertraits = p.bounds(it["bounds"]) or "Sized"
    except Unnameable:
        return  # The trait is sealed.
    yield f"fn f(a: impl {path}) -> impl {supertraits} {{ a }}"
    required = []
    for name, method in methods.items():
        inputs = [f"{name}: {p.type(of)}" for name, of in method["sig"]["inputs"]]
        signature = f"fn {name}({', '.join(inputs)}){p.returns(method['sig']['output'])}"
        if not method["has_body"]:
            required.append(f"{signature} {{ panic!() }}")
    yield f"struct S<T>(T); impl<T: {supertraits}> {path} for S<T> {{ {' '.join(required)} }}"


def definition(p: Printer, path: str, item: Json) -> Iterator[str]:
    kind, it = variant(item["inner"])
    generics = it.get("generics", {"params": []})
    of = path + listed(param["name"] for param in generics["params"])
    if kind == "function":
        yield call(p, path, it)
    elif kind == "trait":
        yield from trait(p, path, it)
    elif kind == "struct":
        yield from fields(p, path, of, item, generics)
    elif kind == "enum":
        names = [f"{path}::{p.item(id)['name']}" for id in it["variants"]]
        for name, id in zip(names, it["variants"]):
            yield from fields(p, name, of, p.item(id), generics)
        if "non_exhaustive" not in item["attrs"] and not it["has_stripped_variants"]:
            arms = " | ".join(f"{name} {{ .. }}" for name in names)
            yield f"fn f{p.generics(generics)[0]}(a: {of}) {{ match a {{ {arms} => {{}} }} }}"
    elif kind == "type_alias":
        yield f"fn f{p.generics(generics)[0]}(a: {of}) -> {p.type(it['type'])} {{ a }}"
    elif kind == "constant":
        yield f"const C: {p.type(it['type'])} = {path};"
    else:
        raise NotImplementedError(kind)


def impls(p: Printer) -> Iterator[str]:
    """The methods and the traits that one crate gives to exported types."""
    traits = defaultdict(set)
    for it in (item["inner"].get("impl") for item in p.crate["index"].values()):
        if not it or it["blanket_impl"] or it["is_negative"]:
            continue
        members = [p.item(id) for id in it["items"]]
        try:
            of = replace(p, elided="'i").type(it["for"])
            if it["trait"] and it["trait"]["path"] not in IGNORED_TRAITS:
                types = [(m["name"], m["inner"].get("assoc_type")) for m in members]
                constraints = [f"{name} = {p.type(at['type'])}" for name, at in types if at]
                bound = replace(p, elided="'i").path(it["trait"], constraints)
                params, where = p.generics(it["generics"], extra=["'i"] * ("'i" in of + bound))
                traits[of, params, where, bound.startswith("schemars")].add(bound)
        except Unnameable:
            continue
        own = replace(p, self_type=of)
        for member in [] if it["trait"] else members:
            kind, inner = variant(member["inner"])
            path = f"<{of}>::{member['name']}"
            if kind == "function":
                yield call(own, path, inner, it["generics"])
            else:
                yield f"const C: {own.type(inner['type'])} = {path};"
    for (of, params, where, needs_cli), bounds in traits.items():
        cfg = '#[cfg(feature = "cli")] ' * needs_cli
        yield f"{cfg}fn f{params}(a: {of}) -> impl {' + '.join(sorted(bounds))}{where} {{ a }}"


def record(folder: Path) -> str:
    crates = {file.stem: json.loads(file.read_text()) for file in folder.glob("oxteam*.json")}
    definitions = {
        tuple(summary["path"]): (crate, crate["index"][id])
        for crate in crates.values()
        for id, summary in crate["paths"].items()
        if summary["crate_id"] == 0 and id in crate["index"]
    }

    def exports(crate: Json, module: Json, path: str) -> Iterator[tuple[str, Key]]:
        for id in module["inner"]["module"]["items"]:
            item = crate["index"][str(id)]
            target = item["inner"].get("use", item)
            assert not target.get("is_glob"), "name each re-export"
            key = tuple(crate["paths"][str(target["id"])]["path"])
            if key not in definitions:
                continue  # It is `#[doc(hidden)]`.
            if "module" in definitions[key][1]["inner"]:
                yield from exports(*definitions[key], f"{path}::{target['name']}")
            else:
                yield f"{path}::{target['name']}", key

    paths = sorted(exports(*definitions["oxteam",], "oxteam"))
    public = {key: path for path, key in paths}
    checks: list[str] = []
    for path, key in paths:
        crate, item = definitions[key]
        checks += definition(Printer(crate, public), path, item)
    for crate in crates.values():
        checks += impls(Printer(crate, public))

    def subject(check: str) -> tuple[list[str], str]:
        return re.findall(r"oxteam[:\w]*", check)[:1], check

    return HEADER + "".join(f"const _: () = {{ {it} }};\n" for it in sorted(checks, key=subject))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # A wrapper, because RUSTC_BOOTSTRAP in cargo's environment would rebuild the dependencies.
        rustdoc = Path(folder, "rustdoc")
        flags = "-Z unstable-options --output-format json"
        rustdoc.write_text(f'#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc {flags} "$@"\n')
        rustdoc.chmod(0o755)
        cargo = ["cargo", "doc", "--no-deps", "--lib"]
        subprocess.run(cargo, env={**os.environ, "RUSTDOC": str(rustdoc)}, check=True)
    print(record(Path(os.environ.get("CARGO_TARGET_DIR", "target"), "doc")), end="")


if __name__ == "__main__":
    main()
