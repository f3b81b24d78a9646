//! A forward program and its weights as an ONNX model. Each op has its own form beside its kernels.

use std::io::Write;

use oxteam_base::{Dtype, Error, Result, Slot, ValueType};
use prost::Message;

use crate::exec::RootScope;
use crate::graph::onnx::proto::{self, EXTERNAL, Entry, OperatorSet, UINT64, ValueInfo};
use crate::graph::onnx::{FLOAT, Graph, INT64, Operand, int, ints};
use crate::graph::{ROW_KEYS, ValueId};
use crate::params::{BULK, TableSpec};

const MACHINE_LEARNING: &str = "ai.onnx.ml";

/// A file beside the model for its tables, since a protobuf message ends at 2 GiB.
pub struct OnnxData<'a> {
    /// Its name in their folder.
    pub name: &'a str,
    /// Gets its bytes.
    pub out: &'a mut dyn Write,
}

struct Export<'a> {
    root: &'a RootScope,
    graph: Graph,
    data: Option<OnnxData<'a>>,
    data_bytes: usize,
}

/// The bytes of a model that computes `outputs`, and has the slots that it reads as its inputs.
pub fn to_onnx<'a>(
    root: &'a RootScope,
    outputs: &[ValueId],
    doc_string: &str,
    data: Option<OnnxData<'a>>,
) -> Result<Vec<u8>> {
    let (program, mut export) =
        (&root.program, Export { root, graph: Graph::default(), data, data_bytes: 0 });
    let operand = |id: ValueId, name: String| {
        let of = program.value_type(id);
        Operand { name, width: of.width(), lengths: of.runs_of().map(lengths_name) }
    };
    // Slots are the first values. A list is needed for its lengths, too.
    let read = program.nodes.iter().flat_map(|node| &node.inputs).chain(outputs);
    let read: Vec<&Slot> = read.filter_map(|id| program.slots.get(id.0)).collect();
    let is_read = |slot: &Slot| {
        read.iter().any(|it| it.name == slot.name || it.value_type.runs_of() == Some(&slot.name))
    };
    let input = |slot: &Slot| if is_read(slot) { export.add_input(slot) } else { String::new() };
    let mut names: Vec<String> = program.slots.iter().map(input).collect();
    names.extend(program.value_ids().skip(names.len()).map(|id| program.name(id).to_owned()));
    for (_, spec) in &program.params {
        export.graph.add_tensor(&spec.name, FLOAT, &spec.shape).raw_data =
            bytemuck::cast_slice(&root.array(&spec.name, 0)?).into();
    }
    let row_numbers: Vec<_> =
        program.tables.iter().map(|(_, table)| export.add_table(table)).collect::<Result<_>>()?;

    let graph = &mut export.graph;
    for node in program.nodes.iter().filter(|node| node.backward.is_none()) {
        // A layer that reads a table gets row numbers in the place of ids.
        let table =
            program.tables.iter().zip(&row_numbers).find(|((id, _), _)| node.inputs.contains(id));
        let name_of = |id: &ValueId| {
            let rows = table.and_then(|((_, table), rows)| {
                rows.get(table.slots.iter().position(|slot| *slot == id.0)?)
            });
            operand(*id, rows.unwrap_or(&names[id.0]).clone())
        };
        let inputs: Vec<Operand> = node.inputs.iter().map(name_of).collect();
        names[node.result.0] = node.op.onnx(graph, &inputs).ok_or_else(|| {
            Error::config(format!(
                "op `{}` of `{}` has no ONNX form",
                node.label,
                program.name(node.result)
            ))
        })?;
    }
    for (place, id) in outputs.iter().enumerate() {
        // ONNX defines each name once, and inputs and weights have theirs already.
        if outputs[..place].contains(id) {
            continue;
        }
        let (name, of) = (program.name(*id), program.value_type(*id));
        let is_taken = graph.proto.input.iter().any(|input| input.name == name)
            || graph.proto.initializer.iter().any(|tensor| tensor.name == name);
        let name = &if is_taken { format!("{name}@output") } else { name.to_owned() };
        let free = free_dimensions(of);
        let shape: Vec<i64> =
            free.iter().map(|_| 0).chain(of.shape().iter().map(|size| *size as i64)).collect();
        let shape = graph.ints(&shape);
        graph.add_node("Reshape", &[&names[id.0], &shape], vec![name.to_owned()]);
        let elements = if of.dtype() == Dtype::U64 { INT64 } else { FLOAT };
        graph.proto.output.push(ValueInfo::new(name, elements, &free, of.shape()));
    }
    let opset_import = [("", 17), (MACHINE_LEARNING, 2)].into_iter();
    let is_used =
        |(domain, _): &(&str, i64)| graph.proto.node.iter().any(|node| node.domain == *domain);
    let opset_import = opset_import
        .filter(is_used)
        .map(|(domain, version)| OperatorSet { domain: domain.to_owned(), version })
        .collect();
    let graph = Some(proto::Graph { name: "oxteam".to_owned(), ..export.graph.proto });
    let model = proto::Model {
        ir_version: 8,
        producer_name: "oxteam".to_owned(),
        doc_string: doc_string.to_owned(),
        graph,
        opset_import,
    };
    if model.encoded_len() > i32::MAX as usize {
        return Err(Error::config(
            "the layers' weights and the growing tables' ids are beyond ONNX's limit of 2 GiB",
        ));
    }
    Ok(model.encode_to_vec())
}

fn lengths_name(slot: &str) -> String {
    format!("{slot}@lengths")
}

fn free_dimensions(of: &ValueType) -> Vec<String> {
    ["rows".to_owned()]
        .into_iter()
        .chain(of.runs_of().map(|slot| format!("{slot}@items")))
        .collect()
}

impl Export<'_> {
    /// Returns the name of the slot as layers see it.
    fn add_input(&mut self, slot: &Slot) -> String {
        if slot.name == ROW_KEYS {
            return String::new();
        }
        let (graph, of, free) =
            (&mut self.graph, &slot.value_type, free_dimensions(&slot.value_type));
        let (is_ids, varies) = (of.dtype() == Dtype::U64, of.is_variable_length());
        let fixed = if varies && of.width() == 1 { &[] } else { of.shape() };
        graph.proto.input.push(ValueInfo::new(
            &slot.name,
            if is_ids { INT64 } else { FLOAT },
            &free,
            fixed,
        ));
        if of.runs_of() == Some(&slot.name) {
            graph.proto.input.push(ValueInfo::new(
                &lengths_name(&slot.name),
                INT64,
                &free[..1],
                &[],
            ));
        }
        let mut x = match fixed {
            [] if !is_ids => graph.with_ints("Unsqueeze", &slot.name, &[2]),
            [] | [_] => slot.name.clone(),
            _ => graph.reshape_rows(&slot.name, &[of.width()]),
        };
        let transform = slot.transform;
        if let Some(default) = transform.default {
            let (missing, default) = (graph.op("IsNaN", &[&x]), graph.float(default));
            x = graph.op("Where", &[&missing, &default, &x]);
        }
        for (op, value) in [("Add", transform.offset), ("Mul", transform.scale)] {
            x = value.map_or(x.clone(), |value| graph.with_float(op, &x, value));
        }
        if transform.log1p {
            let (sign, size) = (graph.op("Sign", &[&x]), graph.op("Abs", &[&x]));
            let above_one = graph.with_float("Add", &size, 1.0);
            let log = graph.op("Log", &[&above_one]);
            x = graph.op("Mul", &[&sign, &log]);
        }
        x
    }

    /// Returns the row numbers of each of its slots. A growing table ends in zeros, for unseen ids.
    fn add_table(&mut self, table: &TableSpec) -> Result<Vec<String>> {
        let (name, dim, ids) = (&table.desc.name, table.desc.dim, self.root.ids(&table.desc.name)?);
        let rows = ids.len() + usize::from(table.desc.rows.is_none());
        let tensor = self.graph.add_tensor(name, FLOAT, &[rows, dim]);
        let out: &mut dyn Write = match &mut self.data {
            None => &mut tensor.raw_data,
            Some(data) => {
                // ONNX asks for offsets at which a file can be mapped.
                let start = self.data_bytes.next_multiple_of(64 << 10);
                data.out.write_all(&vec![0; start - self.data_bytes])?;
                self.data_bytes = start + 4 * rows * dim;
                let place = [
                    ("location", data.name.to_owned()),
                    ("offset", start.to_string()),
                    ("length", (4 * rows * dim).to_string()),
                ];
                tensor.external_data =
                    place.map(|(key, value)| Entry { key: key.to_owned(), value }).into();
                tensor.data_location = EXTERNAL;
                data.out
            }
        };
        for ids in ids.chunks(BULK) {
            out.write_all(bytemuck::cast_slice(self.root.rows(name, ids)?.floats()))?;
        }
        out.write_all(&vec![0; 4 * dim * (rows - ids.len())])?;

        let slots: Vec<&Slot> =
            table.slots.iter().map(|slot| &self.root.program.slots[*slot]).collect();
        let flat = |slot: &&Slot| match slot.value_type.shape() {
            [_] => slot.name.clone(),
            _ => self.graph.reshape_rows(&slot.name, &[slot.value_type.width()]),
        };
        let columns: Vec<String> = slots.iter().map(flat).collect();
        let Some(rows) = table.desc.rows else { return Ok(self.find_rows(&columns, ids)) };
        let row_of = |(slot, ids): (&&Slot, String)| {
            if slot.hashed { self.modulo(&ids, rows) } else { self.unsigned(&ids, rows) }
        };
        Ok(slots.iter().zip(columns).map(row_of).collect())
    }

    /// An id of 2^63 or more is negative here, and `Gather` would count it from the end. It becomes
    /// an index beyond the table instead, which fails as any other does.
    fn unsigned(&mut self, ids: &str, rows: u64) -> String {
        let graph = &mut self.graph;
        let (zero, beyond) = (graph.int(0), graph.int(rows as i64));
        let is_negative = graph.op("Less", &[ids, &zero]);
        graph.op("Where", &[&is_negative, &beyond, ids])
    }

    fn modulo(&mut self, ids: &str, rows: u64) -> String {
        let graph = &mut self.graph;
        let (unsigned, rows) = (
            graph.op_with("Cast", &[ids], [int("to", UINT64)]),
            graph.constant(UINT64, &[], rows.to_le_bytes().into()),
        );
        let row = graph.op("Mod", &[&unsigned, &rows]);
        graph.op_with("Cast", &[&row], [int("to", INT64)])
    }

    /// All columns go through one node, which holds the table's ids.
    fn find_rows(&mut self, columns: &[String], mut ids: Vec<u64>) -> Vec<String> {
        let (graph, unseen) = (&mut self.graph, ids.len());
        if columns.is_empty() {
            return Vec::new();
        }
        // The node needs a key, which here names the row of zeros.
        ids.resize(unseen.max(1), 0);
        let (all, count) = (graph.concat(columns, 1), ids.len());
        let keys = ints("keys_int64s", ids.into_iter().map(|id| id as usize));
        let rows = graph.op_with(
            "LabelEncoder",
            &[&all],
            [keys, ints("values_int64s", 0..count), int("default_int64", unseen as i64)],
        );
        if let Some(node) = graph.proto.node.last_mut() {
            node.domain = MACHINE_LEARNING.to_owned();
        }
        let widths: Vec<String> =
            columns.iter().map(|ids| graph.op_with("Shape", &[ids], [int("start", 1)])).collect();
        let (widths, parts) = (
            graph.concat(&widths, 0),
            columns.iter().map(|_| graph.fresh_name()).collect::<Vec<_>>(),
        );
        graph.add_node("Split", &[&rows, &widths], parts.clone()).attribute.push(int("axis", 1));
        parts
    }
}
