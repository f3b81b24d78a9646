//! The page that a check prints.

use std::sync::Arc;

use oxteam_base::{Dtype, Slot};
use oxteam_dataset::Shuffle;
use oxteam_engine::{LayerDesc, ParamKind, Plan, ValueId};

use super::scan::{DataScan, HyperLogLog, SlotTotals, Totals};
use crate::trainer::memory::{MemoryEstimate, memory_limit, show_bytes};

/// An allowance for a dump's channel and for the binary itself.
const OVERHEAD_BYTES: f64 = 20e6;

type Table = Vec<Vec<String>>;

pub(super) fn render_check(
    model: &MemoryEstimate<'_>,
    slots: &[Slot],
    plans: &[Arc<Plan>],
    main: &DataScan,
    eval: Option<&DataScan>,
) -> String {
    let (page, training) = (Page { model, slots, main }, plans[0].is_training());
    let mut data = data_rows("dataset", main);
    data.extend(eval.into_iter().flat_map(|eval| data_rows("eval", eval)));
    let sections = [
        ("Data", data),
        ("Slots", page.slots()),
        ("Layers", page.layers()),
        ("Parameters", page.parameters()),
        ("Stages", page.stages(training)),
        ("Between the stages, for each batch", page.cuts(plans)),
        ("Memory, estimated", page.memory(eval)),
    ];
    let shown = sections.iter().filter(|(_, table)| !table.is_empty());
    let tables: String =
        shown.map(|(title, table)| format!("{title}\n{}\n", align(table))).collect();
    let command = if training { "train" } else { "infer (there is no [optimizer] to train with)" };
    format!("{tables}Ready to {command}.")
}

fn data_rows(name: &str, DataScan { files, stored_bytes, tally, .. }: &DataScan) -> Table {
    let size =
        stored_bytes.map_or(String::new(), |bytes| format!(", {}", show_bytes(bytes as f64)));
    let counts =
        format!("{} rows read, {} used, {} skipped", tally.read, tally.used, tally.skipped());
    let mut table = vec![vec![name.to_owned(), format!("{files} file(s){size}"), counts]];
    for (reason, count) in &tally.skipped_by_reason {
        table.push(vec![String::new(), String::new(), format!("{count}: {reason}")]);
    }
    table.extend(tally.joins.iter().map(|it| vec![String::new(), String::new(), it.to_string()]));
    table
}

struct Page<'a> {
    model: &'a MemoryEstimate<'a>,
    slots: &'a [Slot],
    main: &'a DataScan,
}

impl Page<'_> {
    fn slots(&self) -> Table {
        let rows = self.main.totals.rows as f64;
        let row = |(slot, totals): (&Slot, &SlotTotals)| {
            let SlotTotals { values, empty_rows, most_in_a_row: most, greatest_id, .. } = *totals;
            let shape = if !slot.value_type.is_variable_length() {
                format!("{:?}", slot.value_type.shape())
            } else if most <= 1 && empty_rows == 0 {
                "1 in each row".to_owned()
            } else {
                let (mean, empty) = (values as f64 / rows, 100.0 * empty_rows as f64 / rows);
                format!("{mean:.2} a row, at most {most}, none in {empty:.1}%")
            };
            let (least, greatest, sum) = totals.floats.unwrap_or_default();
            let (mean, distinct) = (sum / values as f64, totals.ids.count());
            let (kind, range) = match slot.value_type.dtype() {
                Dtype::F32 => ("floats", format!("from {least:?} to {greatest:?}, mean {mean:.4}")),
                _ if slot.hashed => ("categories", format!("about {distinct} different")),
                _ => ("ids", format!("about {distinct} different, up to {greatest_id}")),
            };
            let range = if values > 0 { range } else { "no values".to_owned() };
            vec![slot.name.clone(), kind.to_owned(), shape, range]
        };
        self.slots.iter().zip(&self.main.totals.slots).map(row).collect()
    }

    fn layers(&self) -> Table {
        let MemoryEstimate { desc, program, .. } = self.model;

        let row = |layer: &LayerDesc| {
            let id = program.find(&layer.name)?;
            let output = program.value_type(id).to_string();
            Some(vec![layer.name.clone(), layer.op.clone(), output, self.device_of(id).to_owned()])
        };
        desc.layers().iter().filter_map(row).collect()
    }

    fn parameters(&self) -> Table {
        let (model, program) = (self.model, self.model.program);
        let row = |(id, kind): (ValueId, ParamKind)| {
            let (ids, mut device) = (self.ids_of(id), self.device_of(id));
            if device.starts_with("cuda") && model.is_on_host(id) {
                device = "cpu";
            }
            let mut shape = match &kind {
                ParamKind::Dense(shape) => format!("{shape:?}"),
                ParamKind::FixedTable { rows, dim } => format!("[{rows}, {dim}]"),
                ParamKind::GrowingTable { dim } => format!("[about {ids}, {dim}], growing"),
            };
            let budget = program.table(id).and_then(|table| table.memory_gb);
            if let Some(folder) = program.table(id).and_then(|table| table.disk.as_ref()) {
                shape += &format!(", with its cold rows in {}", folder.display());
            } else if let (ParamKind::GrowingTable { .. }, Some(gb)) = (kind, budget) {
                let room = 0.9e9 * gb / model.bytes_of(id, 1.0);
                shape += &format!(", with room for about {room:.0} ids");
            }
            let size = show_bytes(model.bytes_of(id, ids));
            vec![program.name(id).to_owned(), shape, size, device.to_owned()]
        };
        model.parameters().map(row).collect()
    }

    fn stages(&self, training: bool) -> Table {
        let MemoryEstimate { desc, program, stages, readers, .. } = self.model;
        let (partition, worker) = (&stages.partition, desc.trainer.worker_name());
        let batches = self.main.totals.rows.div_ceil(desc.dataset.batch_size as u64);
        let epochs = if training { desc.trainer.epochs } else { 1 };
        let row = |stage: usize| {
            let (threads, device) =
                (stages.threads(stage, *readers), &partition.stages[stage].device);
            let layers = desc.layers().iter().map(|layer| layer.name.as_str());
            let is_own =
                |name: &&str| program.find(name).is_some_and(|id| partition.stage_of(id) == stage);
            let layers = match layers.filter(is_own).collect::<Vec<_>>()[..] {
                _ if !partition.is_split() => "every layer".to_owned(),
                [first, _, _, .., last] => format!("{first} to {last}"),
                ref all => all.join(", "),
            };
            let in_flight = self.model.workers(stage);
            let mut workers = if partition.is_split() {
                format!("{threads} thread(s) on {device}, up to {in_flight} batches in flight")
            } else {
                format!("{in_flight} `{worker}` worker(s) on {device}")
            };
            if let Some(given) = desc.trainer.stages.get(stage).filter(|it| !it.ranks.is_empty()) {
                workers += &format!(", on rank(s) {:?}", given.ranks);
            }
            let work = (stage == 0).then(|| format!("{epochs} epoch(s) of {batches} batch(es)"));
            vec![(stage + 1).to_string(), layers, workers, work.unwrap_or_default()]
        };
        (0..partition.stages.len()).map(row).collect()
    }

    fn cuts(&self, plans: &[Arc<Plan>]) -> Table {
        let (program, mut table) = (self.model.program, Table::new());
        let bytes = |id: &ValueId| match program.param_kind(program.primal(*id)) {
            Some(ParamKind::Dense(shape)) => 4.0 * shape.iter().product::<usize>() as f64,
            _ => self.model.batch_bytes(*id, &|slot| self.items(slot)),
        };
        for (stage, cut) in (1..).zip(plans.iter().filter_map(|plan| plan.cut_after.as_ref())) {
            let back = [&cut.backward[..], &cut.shown].concat();
            for (from, to, values) in [(stage, stage + 1, &cut.forward), (stage + 1, stage, &back)]
            {
                let describe =
                    |id: &ValueId| format!("{} ({})", program.name(*id), show_bytes(bytes(id)));
                let each: Vec<String> = values.iter().map(describe).collect();
                let total = show_bytes(values.iter().map(bytes).sum());
                table.push(vec![format!("{from} -> {to}"), total, each.join(", ")]);
            }
        }
        table
    }

    fn device_of(&self, id: ValueId) -> &str {
        let partition = &self.model.stages.partition;
        &partition.stages[partition.stage_of(id)].device
    }

    /// The mean number of values in a row of a slot.
    fn items(&self, name: &str) -> f64 {
        let Totals { slots, rows, .. } = &self.main.totals;
        let slot = self.slots.iter().position(|slot| slot.name == name);
        slot.map_or(1.0, |slot| slots[slot].values as f64 / *rows as f64)
    }

    fn memory(&self, eval: Option<&DataScan>) -> Table {
        let (model, dataset) = (self.model, &self.model.desc.dataset);
        let parameters = |on_host: bool| -> f64 {
            let own = model.parameters().filter(|(id, _)| model.is_on_host(*id) == on_host);
            own.map(|(id, _)| model.bytes_of(id, self.ids_of(id))).sum()
        };
        let workers = |on_host: bool| model.worker_bytes(on_host, Some(&|slot| self.items(slot)));
        let buffered_share =
            (2.0 * dataset.shuffle_buffer as f64 / self.main.totals.rows as f64).min(1.0);
        let parsed = in_memory_bytes(self.main);
        let rows = match dataset.shuffle {
            _ if dataset.in_memory => parsed + eval.map_or(0.0, in_memory_bytes),
            Shuffle::None => 0.0,
            // The buffer holds text, which takes about as much as parsed rows unless the files are larger.
            _ => buffered_share * parsed.max(self.main.stored_bytes.unwrap_or(0) as f64),
        };
        let read_ahead = oxteam_dataset::read_ahead_bytes(dataset, model.readers);
        let on_gpu = workers(false) + parameters(false);
        let parts = [
            ("parameters and optimizer state", parameters(true)),
            ("workers", workers(true)),
            (if dataset.in_memory { "rows in memory" } else { "shuffle buffer" }, rows),
            ("queues and the program", OVERHEAD_BYTES + read_ahead as f64),
        ];
        let total: f64 = parts.iter().map(|(_, bytes)| bytes).sum();
        let row = |(name, bytes): (&str, f64)| vec![name.to_owned(), show_bytes(bytes)];
        let mut table: Table =
            parts.into_iter().filter(|(_, bytes)| *bytes > 0.0).map(row).collect();
        let total_row = table.push_mut(row(("total", total)));
        if let Some(limit) = memory_limit() {
            total_row[1] += &format!(" of {}", show_bytes(limit));
            if total > limit {
                tracing::warn!("the run may need {}, more than there is", show_bytes(total));
            }
        }
        if on_gpu > 0.0 {
            table.push(row(("on the GPUs, which were not opened", on_gpu)));
        }
        table
    }

    /// The different ids that the data has for a table.
    fn ids_of(&self, table: ValueId) -> f64 {
        let mut ids = HyperLogLog::default();
        for slot in self.model.program.slots_of(table).iter() {
            ids.merge(&self.main.totals.slots[*slot].ids);
        }
        ids.count()
    }
}

/// About what the scanned rows would take with `dataset.in_memory`.
fn in_memory_bytes(DataScan { totals, .. }: &DataScan) -> f64 {
    let width = |slot: &SlotTotals| if slot.greatest_id > u32::MAX.into() { 8 } else { 4 };
    let values: u64 = totals.slots.iter().map(|slot| slot.values * width(slot)).sum();
    (values + totals.text_bytes + totals.rows * (22 + totals.slots.len() as u64)) as f64
}

fn align(table: &Table) -> String {
    let width = |column: usize| {
        let cells = table.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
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
