//! The page that a check prints.

use std::sync::Arc;

use oxteam_base::{Dtype, Slot};
use oxteam_dataset::Shuffle;
use oxteam_engine::{LayerDesc, ParamKind, Plan, ValueId};

use super::scan::{DataScan, HyperLogLog, SlotTotals};
use crate::trainer::memory::{MemoryEstimate, memory_limit, show_bytes};

/// A dump's channel and the binary itself.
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
    let data = [("dataset", Some(main)), ("eval", eval)]
        .into_iter()
        .flat_map(|(name, scan)| scan.map(|it| data_rows(name, it)));
    let sections = [
        ("Data", data.flatten().collect()),
        ("Slots", page.slots()),
        ("Layers", page.layers()),
        ("Parameters", page.parameters()),
        ("Stages", page.stages(training)),
        ("Between the stages, for each batch", page.cuts(plans)),
        ("Memory, estimated", page.memory(eval)),
    ];
    let shown = sections.iter().filter(|(_, table)| !table.is_empty());
    let verdict = if training { "train" } else { "infer (there is no [optimizer] to train with)" };
    shown.map(|(title, table)| format!("{title}\n{}\n", align(table))).collect::<String>()
        + "Ready to "
        + verdict
        + "."
}

fn data_rows(name: &str, scan: &DataScan) -> Table {
    let (tally, size) =
        (&scan.tally, scan.stored_bytes.map(|bytes| format!(", {}", show_bytes(bytes as f64))));
    let counts =
        format!("{} rows read, {} used, {} skipped", tally.read, tally.used, tally.skipped());
    let first = vec![
        name.to_owned(),
        format!("{} file(s){}", scan.files, size.unwrap_or_default()),
        counts,
    ];
    let reasons = tally
        .skipped_by_reason
        .iter()
        .map(|(reason, count)| vec![String::new(), String::new(), format!("{count}: {reason}")]);
    [first].into_iter().chain(reasons).collect()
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
        let MemoryEstimate { desc, program, .. } = self.model;
        let layers = desc.model.iter().flat_map(|model| &model.layers);
        let row = |layer: &LayerDesc| {
            let id = program.find(&layer.name)?;
            let output = program.value_type(id).to_string();
            Some(vec![layer.name.clone(), layer.op.clone(), output, self.device_of(id).to_owned()])
        };
        layers.filter_map(row).collect()
    }

    fn parameters(&self) -> Table {
        let row = |(id, kind): (ValueId, ParamKind)| {
            let (ids, device) = (
                self.ids_of(id),
                match self.device_of(id) {
                    device if device.starts_with("cuda") && self.model.is_on_host(id) => "cpu",
                    device => device,
                },
            );
            let shape = match &kind {
                ParamKind::Dense(shape) => format!("{shape:?}"),
                ParamKind::FixedTable { rows, dim } => format!("[{rows}, {dim}]"),
                ParamKind::GrowingTable { dim } => {
                    let budget =
                        self.model.program.table(id).and_then(|(table, _)| table.memory_gb);
                    let room = budget.map(|gb| {
                        format!(
                            ", with room for about {:.0} ids",
                            0.9e9 * gb / self.model.bytes_of(id, 1.0)
                        )
                    });
                    format!("[about {ids}, {dim}], growing{}", room.unwrap_or_default())
                }
            };
            vec![
                self.model.program.name(id).to_owned(),
                shape,
                show_bytes(self.model.bytes_of(id, ids)),
                device.to_owned(),
            ]
        };
        self.model.parameters().map(row).collect()
    }

    fn stages(&self, training: bool) -> Table {
        let MemoryEstimate { desc, program, stages, readers, .. } = self.model;
        let (partition, worker) = (&stages.partition, desc.trainer.worker_name());
        let batches = self.main.totals.rows.div_ceil(desc.dataset.batch_size as u64);
        let epochs = if training { desc.trainer.epochs } else { 1 };
        let row = |stage: usize| {
            let (threads, device) =
                (stages.threads(stage, *readers), &partition.stages[stage].device);
            let layers =
                desc.model.iter().flat_map(|model| &model.layers).map(|layer| layer.name.as_str());
            let is_own =
                |name: &&str| program.find(name).is_some_and(|id| partition.home(id) == stage);
            let layers = match layers.filter(is_own).collect::<Vec<_>>()[..] {
                _ if !partition.is_split() => "every layer".to_owned(),
                [first, _, _, .., last] => format!("{first} to {last}"),
                ref all => all.join(", "),
            };
            let mut workers = match partition.is_split() {
                true => format!(
                    "{threads} thread(s) on {device}, up to {} batches in flight",
                    self.model.workers(stage)
                ),
                false => format!("{threads} `{worker}` worker(s) on {device}"),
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
        for (stage, cut) in (1..).zip(plans.iter().filter_map(|plan| plan.outlet.as_ref())) {
            let back = [&cut.backward[..], &cut.shown].concat();
            for ((from, to), values) in
                [((stage, stage + 1), &cut.forward), ((stage + 1, stage), &back)]
            {
                let each: Vec<String> = values
                    .iter()
                    .map(|id| format!("{} ({})", program.name(*id), show_bytes(bytes(id))))
                    .collect();
                table.push(vec![
                    format!("{from} -> {to}"),
                    show_bytes(values.iter().map(bytes).sum()),
                    each.join(", "),
                ]);
            }
        }
        table
    }

    fn device_of(&self, id: ValueId) -> &str {
        let partition = &self.model.stages.partition;
        &partition.stages[partition.home(id)].device
    }

    /// The mean number of values in a row of a slot.
    fn items(&self, name: &str) -> f64 {
        let (slot, totals) =
            (self.slots.iter().position(|slot| slot.name == name), &self.main.totals);
        slot.map_or(1.0, |slot| totals.slots[slot].values as f64 / totals.rows as f64)
    }

    fn memory(&self, eval: Option<&DataScan>) -> Table {
        let (model, dataset) = (self.model, &self.model.desc.dataset);
        let parameters = |on_host: bool| -> f64 {
            let placed = model.parameters().filter(|(id, _)| model.is_on_host(*id) == on_host);
            placed.map(|(id, _)| model.bytes_of(id, self.ids_of(id))).sum()
        };
        let workers = |on_host: bool| model.worker_bytes(on_host, Some(&|slot| self.items(slot)));
        let buffered_share =
            (2.0 * dataset.shuffle_buffer as f64 / self.main.totals.rows as f64).min(1.0);
        let rows = match dataset.shuffle {
            _ if dataset.in_memory => {
                [self.main].into_iter().chain(eval).map(in_memory_bytes).sum()
            }
            Shuffle::None => 0.0,
            // Text takes about as much as packed rows do, and stands in where its size is unknown.
            _ => {
                buffered_share
                    * in_memory_bytes(self.main).max(self.main.stored_bytes.unwrap_or(0) as f64)
            }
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
        table
            .extend((on_gpu > 0.0).then(|| {
                vec!["on the GPUs, which were not opened".to_owned(), show_bytes(on_gpu)]
            }));
        table
    }

    /// The different ids that the data has for a table.
    fn ids_of(&self, table: ValueId) -> f64 {
        let mut ids = HyperLogLog::default();
        self.model
            .program
            .slots_of(table)
            .iter()
            .for_each(|slot| ids.merge(&self.main.totals.slots[*slot].ids));
        ids.count()
    }
}

fn in_memory_bytes(scan: &DataScan) -> f64 {
    let totals = &scan.totals;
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
