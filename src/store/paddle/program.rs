//! The names of a combined file's records, which only the program beside it has: a protobuf up to
//! PaddlePaddle 2, and JSON from 3 on.

use std::path::Path;

use prost::Message;
use serde_json::Value;

const LOD_TENSOR: i32 = 7;

#[derive(Message)]
struct ProgramDesc {
    #[prost(message, repeated, tag = "1")]
    blocks: Vec<BlockDesc>,
}

#[derive(Message)]
struct BlockDesc {
    #[prost(message, repeated, tag = "3")]
    vars: Vec<VarDesc>,
}

#[derive(Message)]
struct VarDesc {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    of: VarType,
    #[prost(bool, tag = "3")]
    persistable: bool,
}

#[derive(Message)]
struct VarType {
    #[prost(int32, tag = "1")]
    kind: i32,
}

/// For each program that may be that of `file`, its parameters in the order of a combined file.
pub(super) fn names_beside(file: &Path) -> impl Iterator<Item = Vec<String>> {
    let programs = [
        (file.with_extension("json"), names_in_json as fn(&[u8]) -> _),
        (file.with_extension("pdmodel"), names_in_protobuf),
        (file.with_file_name("__model__.json"), names_in_json),
        (file.with_file_name("__model__"), names_in_protobuf),
    ];
    programs.into_iter().filter_map(|(path, read)| {
        let mut names = read(&std::fs::read(path).ok()?)?;
        names.sort();
        names.dedup();
        Some(names)
    })
}

fn names_in_protobuf(bytes: &[u8]) -> Option<Vec<String>> {
    let vars = ProgramDesc::decode(bytes).ok()?.blocks.into_iter().flat_map(|block| block.vars);
    let saved = vars.filter(|var| var.persistable && var.of.kind == LOD_TENSOR);
    Some(saved.map(|var| var.name).collect())
}

/// The saved variables are the parameter ops, and the data ops that are persistable.
fn names_in_json(bytes: &[u8]) -> Option<Vec<String>> {
    let program: Value = serde_json::from_slice(bytes).ok()?;
    let ops = program.pointer("/program/regions/0/blocks/0/ops")?.as_array()?;
    let name = |op: &Value| {
        let attribute = |list: &str, name: &str| {
            Some(&op[list].as_array()?.iter().find(|entry| entry["N"] == name)?["AT"]["D"])
        };
        let name = match op["#"].as_str()? {
            "p" => &op["A"][3],
            "1.data" if attribute("OA", "persistable")?[0]["D"] == true => attribute("A", "name")?,
            _ => return None,
        };
        name.as_str().map(str::to_owned)
    };
    Some(ops.iter().filter_map(name).collect())
}
