//! The parameters of one program or stage on this rank, by number.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use oxteam_base::{Batch, Result};

use crate::device::cuda::Gpus;
use crate::device::{Devices, Precision, Shard, Wire};
use crate::exec::{Plan, cuda_sources};
use crate::graph::Program;
use crate::params::{Clock, DenseParams, GpuTable, Table, UpdateInfo, WorkingSet};

pub(crate) struct Parameters {
    pub program: Arc<Program>,
    pub seed: u64,
    /// This rank's place among those that share the tables.
    pub shard: Shard,
    pub precision: Precision,
    wire: Wire,
    pub dense: DenseParams,
    /// The view of a table's counts has the same entry as that table.
    pub tables: Vec<Arc<Table>>,
    pub clock: Arc<Clock>,
}

impl Parameters {
    pub fn new(program: &Arc<Program>, seed: u64, devices: &Devices) -> Result<Self> {
        let gpus =
            Gpus::open(devices, &cuda_sources()).map_err(|error| error.at("trainer.device"))?;
        let specs: Vec<_> =
            program.params.iter().map(|(id, spec)| (spec, program.is_trained(*id))).collect();
        let dense = DenseParams::new(&specs, seed, gpus)?;
        let (gpus, mut tables) = (dense.on_gpu().map(|dense| &dense.gpus), Vec::new());
        let (on_host, clock) = (program.host_tables(devices), Arc::<Clock>::default());
        for (id, spec) in &program.tables {
            let gpus = if on_host.contains(id) { None } else { gpus };
            let is_asked_for = devices.keeps_tables_on_host() || spec.desc.device.is_some();
            if gpus.is_none() && !is_asked_for && !spec.is_counts {
                let name = &spec.desc.name;
                let why = spec.needs_host().unwrap_or("it is too large for the GPUs");
                tracing::info!("table `{name}` stays in host memory, as {why}");
            }
            tables.push(match tables.last() {
                Some(before) if spec.is_counts => Arc::clone(before),
                _ => Arc::new(Table::new(spec, seed, devices, gpus)?.with_clock(&clock)),
            });
        }
        let program = Arc::clone(program);
        let Devices { shard, precision, wire, .. } = *devices;
        Ok(Self { program, seed, shard, precision, wire, dense, tables, clock })
    }

    pub fn updates(&self) -> u64 {
        self.clock.steps.load(Ordering::Relaxed)
    }

    /// Counts an update from the mean gradient of `rows` rows, which replaces `batches` updates.
    pub fn next_update(&self, batches: usize, rows: usize) -> UpdateInfo {
        self.clock.next_update(batches, rows)
    }

    /// Each table once, without the views of counts.
    pub fn distinct_tables(&self) -> impl Iterator<Item = &Table> {
        let all = self.tables.iter().zip(&self.program.tables);
        all.filter(|(_, (_, spec))| !spec.is_counts).map(|(table, _)| &**table)
    }

    /// The table of this number, which must be on the GPUs.
    pub fn gpu_table(&self, table: usize) -> &GpuTable {
        self.tables[table].on_gpu().expect("the table is on the GPUs")
    }

    /// Whether a `sync` step's dense gradients are summed in GPU memory.
    pub fn sums_on_gpus(&self) -> bool {
        self.dense.on_gpu().is_some_and(|dense| dense.gpus.sums_gradients)
    }

    /// The format in which a table's rows and gradients travel between ranks. Counts and the rows
    /// for scoring are exact.
    pub fn wire_of(&self, plan: &Plan, table: usize) -> Wire {
        let is_exact = !plan.training || self.program.tables[table].1.is_counts;
        if is_exact { Wire::F32 } else { self.wire }
    }

    /// Copies the rows of the working set's ids into it, from a table on the host.
    pub fn pull(
        &self,
        plan: &Plan,
        table: usize,
        set: &mut WorkingSet,
        first_lock: usize,
    ) -> Result<()> {
        match &self.tables[table] {
            rows if self.program.tables[table].1.is_counts => rows.pull_counts(set, first_lock),
            rows => rows.pull(set, plan.trains(table), first_lock),
        }
    }

    /// Fills the working set of each table on the host. Where ranks share the tables, the exchange of
    /// rows between them has done that already.
    pub fn pull_batch(
        &self,
        plan: &Plan,
        batch: &Batch,
        sets: &mut [WorkingSet],
        first_lock: usize,
    ) -> Result<()> {
        if self.shard.size > 1 {
            return Ok(());
        }
        let is_on_host = |(table, _): &(usize, _)| self.tables[*table].on_gpu().is_none();
        for (table, set) in sets.iter_mut().enumerate().filter(is_on_host) {
            set.gather(&self.program.tables[table].1, &self.program.slots, batch);
            self.pull(plan, table, set, first_lock)?;
        }
        Ok(())
    }
}
