//! The page that a check prints.

use oxteam_base::{Dtype, Slot};
use oxteam_engine::{ParamKind, ValueId};

use super::census::{Census, Distinct, SlotTotals};
use crate::Shuffle;
use crate::footprint::{Footprint, memory_limit, show_bytes};
use crate::lifecycle::Mode;

/// Read-ahead blocks, a dump's channel and the binary itself.
const OVERHEAD_BYTES: f64 = 30e6;

type Table = Vec<Vec<String>>;

pub(super) fn write(
    model: &Footprint<'_>,
    slots: &[Slot],
    mode: Mode,
    main: &Census,
    eval: Option<&Census>,
) -> String {
    let page = Page { model, slots, main };
    let data = [("dataset", Some(main)), ("eval", eval)]
        .into_iter()
        .flat_map(|(name, census)| census.map(|it| data_rows(name, it)));
    let sections = [
        ("Data", data.flatten().collect()),
        ("Slots", page.slots()),
        ("Layers", page.layers()),
        ("Parameters", page.parameters()),
        ("Stages", page.stages(mode)),
        ("Memory, estimated", page.memory(eval)),
    ];
    let shown = sections.iter().filter(|(_, table)| !table.is_empty());
    let verdict =
        if mode == Mode::Train { "train" } else { "infer (there is no [optimizer] to train with)" };
    shown.map(|(title, table)| format!("{title}\n{}\n", align(table))).collect::<String>()
        + "Ready to "
        + verdict
        + "."
}

fn data_rows(name: &str, census: &Census) -> Table {
    let (tally, size) =
        (&census.tally, census.stored_bytes.map(|bytes| format!(", {}", show_bytes(bytes as f64))));
    let counts =
        format!("{} rows read, {} used, {} skipped", tally.read, tally.used, tally.skipped());
    let first = vec![
        name.to_owned(),
        format!("{} file(s){}", census.files, size.unwrap_or_default()),
        counts,
    ];
    let reasons = tally
        .skipped_by_reason
        .iter()
        .map(|(reason, count)| vec![String::new(), String::new(), format!("{count}: {reason}")]);
    [first].into_iter().chain(reasons).collect()
}

struct Page<'a> {
    model: &'a Footprint<'a>,
    slots: &'a [Slot],
    main: &'a Census,
}

impl Page<'_> {
    fn slots(&self) -> Table {
        let rows = self.main.totals.rows as f64;
        let row = |(slot, totals): (&Slot, &SlotTotals)| {
            let shape = match slot.value_type.is_variable_length() {
                false => format!("{:?}", slot.value_type.shape()),
                true if totals.most_in_a_row <= 1 && totals.empty_rows == 0 => {
                    "1 in each row".to_owned()
                }
                true => format!(
                    "{:.2} a row, at most {}, none in {:.1}%",
                    totals.values as f64 / rows,
                    totals.most_in_a_row,
                    100.0 * totals.empty_rows as f64 / rows
                ),
            };
            let (least, greatest, sum) = totals.floats;
            let (kind, values) = match slot.value_type.dtype() {
                Dtype::F32 => (
                    "floats",
                    format!(
                        "from {least:?} to {greatest:?}, mean {:.4}",
                        sum / totals.values as f64
                    ),
                ),
                _ if slot.hashed => {
                    ("categories", format!("about {} different", totals.ids.count()))
                }
                _ => (
                    "ids",
                    format!("about {} different, up to {}", totals.ids.count(), totals.greatest_id),
                ),
            };
            vec![
                slot.name.clone(),
                kind.to_owned(),
                shape,
                if totals.values > 0 { values } else { "no values".to_owned() },
            ]
        };
        self.slots.iter().zip(&self.main.totals.slots).map(row).collect()
    }

    fn layers(&self) -> Table {
        let Footprint { desc, program, .. } = self.model;
        let layers = desc.model.iter().flat_map(|model| &model.layers);
        let shown = layers
            .filter_map(|layer| Some((layer, program.value_type(program.find(&layer.name)?))));
        shown
            .map(|(layer, output)| {
                vec![
                    layer.name.clone(),
                    layer.op.clone(),
                    output.to_string(),
                    desc.trainer.device.clone(),
                ]
            })
            .collect()
    }

    fn parameters(&self) -> Table {
        let row = |(id, kind): (ValueId, ParamKind)| {
            let (ids, device) = (
                self.ids_of(id),
                if self.model.is_on_host(id) { "cpu" } else { &self.model.desc.trainer.device },
            );
            let shape = match &kind {
                ParamKind::Dense(shape) => format!("{shape:?}"),
                ParamKind::FixedTable { rows, dim } => format!("[{rows}, {dim}]"),
                ParamKind::GrowingTable { dim } => format!("[about {ids}, {dim}], growing"),
            };
            vec![
                self.model.program.name(id).to_owned(),
                shape,
                show_bytes(self.model.bytes_of(&kind, ids)),
                device.to_owned(),
            ]
        };
        self.model.parameters().map(row).collect()
    }

    fn stages(&self, mode: Mode) -> Table {
        let (desc, workers) = (self.model.desc, self.model.workers);
        let batches = self.main.totals.rows.div_ceil(desc.dataset.batch_size as u64);
        let epochs = if mode == Mode::Train { desc.trainer.epochs } else { 1 };
        let crew = format!(
            "{workers} `{}` worker(s) on {}",
            desc.trainer.worker_name(),
            desc.trainer.device
        );
        vec![vec![
            "1".to_owned(),
            "every layer".to_owned(),
            crew,
            format!("{epochs} epoch(s) of {batches} batch(es)"),
        ]]
    }

    fn memory(&self, eval: Option<&Census>) -> Table {
        let (model, dataset) = (self.model, &self.model.desc.dataset);
        let parameters = |on_host: bool| -> f64 {
            let placed = model.parameters().filter(|(id, _)| model.is_on_host(*id) == on_host);
            placed.map(|(id, kind)| model.bytes_of(&kind, self.ids_of(id))).sum()
        };
        let items = |name: &str| {
            let slot = self.slots.iter().position(|slot| slot.name == name);
            slot.map_or(1.0, |slot| {
                self.main.totals.slots[slot].values as f64 / self.main.totals.rows as f64
            })
        };
        let workers = model.workers as f64 * (model.replica_bytes() + model.batch_bytes(items));
        let buffered_share =
            (2.0 * dataset.shuffle_buffer as f64 / self.main.totals.rows as f64).min(1.0);
        let rows = match dataset.shuffle {
            _ if dataset.in_memory => [self.main].into_iter().chain(eval).map(packed_bytes).sum(),
            Shuffle::None => 0.0,
            // Text takes about as much as packed rows do, and stands in where its size is unknown.
            _ => {
                buffered_share
                    * packed_bytes(self.main).max(self.main.stored_bytes.unwrap_or(0) as f64)
            }
        };
        let (workers_on_host, on_gpu) =
            if model.on_gpus { (0.0, workers + parameters(false)) } else { (workers, 0.0) };
        let parts = [
            ("parameters and optimizer state", parameters(true)),
            ("workers", workers_on_host),
            (if dataset.in_memory { "rows in memory" } else { "shuffle buffer" }, rows),
            ("queues and the program", OVERHEAD_BYTES),
        ];
        let total: f64 = parts.iter().map(|(_, bytes)| bytes).sum();
        let limit = memory_limit().map(|limit| {
            if total > limit {
                tracing::warn!("the run may need {}, more than there is", show_bytes(total));
            }
            format!(" of {}", show_bytes(limit))
        });
        let mut table: Table = parts
            .iter()
            .filter(|(_, bytes)| *bytes > 0.0)
            .map(|(name, bytes)| vec![(*name).to_owned(), show_bytes(*bytes)])
            .collect();
        table.push(vec!["total".to_owned(), show_bytes(total) + &limit.unwrap_or_default()]);
        table.extend(
            model
                .on_gpus
                .then(|| vec!["on the GPUs, which were not opened".to_owned(), show_bytes(on_gpu)]),
        );
        table
    }

    /// The different ids that the data has for a table.
    fn ids_of(&self, table: ValueId) -> f64 {
        let mut ids = Distinct::default();
        self.model
            .program
            .slots_of(table)
            .iter()
            .for_each(|slot| ids.merge(&self.main.totals.slots[*slot].ids));
        ids.count()
    }
}

fn packed_bytes(census: &Census) -> f64 {
    let totals = &census.totals;
    let values = totals
        .slots
        .iter()
        .map(|slot| slot.values * if slot.greatest_id > u32::MAX.into() { 8 } else { 4 });
    (values.sum::<u64>() + totals.text_bytes + totals.rows * (22 + totals.slots.len() as u64))
        as f64
}

fn align(table: &Table) -> String {
    let width = |column: usize| {
        table
            .iter()
            .filter_map(|row| row.get(column))
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<usize> =
        (0..table.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("  {cell:width$}")).collect();
        format!("{}\n", cells.trim_end())
    };
    table.iter().map(line).collect()
}
