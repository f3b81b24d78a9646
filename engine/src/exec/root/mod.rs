//! The root scope, which gives applications the parameters by name.

mod changes;
mod persist;
mod stages;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use oxteam_base::{Error, Pool, Result, Tensor, names};

pub use self::changes::TableChange;
use self::stages::Holder;
pub use self::stages::StageRoot;
use crate::device::{Devices, Shard};
use crate::exec::Parameters;
use crate::graph::{ParamKind, Program, Role};
use crate::params::{Table, TableSpec, Which};

/// The parameters that all workers share: layers' weights and biases, and tables.
///
/// It can be read while workers train. A value is then consistent only chunk by chunk.
///
/// On several ranks, each has all of the layers' parameters and its own share of each table's rows.
/// Where stages are on ranks of their own, a rank has only the parameters of its stages.
pub struct RootScope {
    pub(crate) program: Arc<Program>,
    shard: Shard,
    holder: Holder,
    pool: Pool,
}

oxteam_base::opaque_debug!(RootScope);

impl RootScope {
    /// The names of the tables, then of the layers' parameters.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let tables = self.program.tables.iter().map(|(_, table)| table.desc.name.as_str());
        tables.chain(self.program.params.iter().map(|(_, spec)| spec.name.as_str()))
    }

    /// A copy of a parameter. The rows of a table come in the order of its [`ids`](Self::ids).
    pub fn get(&self, name: &str) -> Result<Tensor> {
        match self.kind(name)? {
            ParamKind::Dense(shape) => Ok(Tensor::from_floats(&shape, self.array(name, 0)?)),
            _ => self.rows(name, &self.ids(name)?),
        }
    }

    /// The ids that a table has rows for on this rank, ascending.
    pub fn ids(&self, table: &str) -> Result<Vec<u64>> {
        let which = if self.table_spec(table)?.is_counts { Which::All } else { Which::Admitted };
        self.table(table)?.map_or(Ok(Vec::new()), |rows| rows.ids(which))
    }

    /// A copy of a table's rows for these ids. An id without a row gives zeros, and one of
    /// another [`owner`](Self::owner) an error.
    pub fn rows(&self, table: &str, ids: &[u64]) -> Result<Tensor> {
        let dim = self.table_spec(table)?.desc.dim;
        self.check_owner(table, ids)?;
        let mut values = vec![0.0; ids.len() * dim];
        self.read_rows(table, ids, &mut [&mut values])?;
        Ok(Tensor::from_floats(&[ids.len(), dim], values))
    }

    /// The shows and the clicks of these ids, as two floats for each, from a table that counts them.
    pub fn counts(&self, table: &str, ids: &[u64]) -> Result<Tensor> {
        let mut values = vec![0.0; 2 * ids.len()];
        self.check_owner(table, ids)?;
        if let Some(table) = self.counted_table(table)? {
            table.read_counts(ids, &mut values)?;
        }
        Ok(Tensor::from_floats(&[ids.len(), 2], values))
    }

    /// Shrinks a table now: decays its counts, and drops the ids that its `min_score` or `max_age`
    /// refuses.
    pub fn shrink(&self, table: &str) -> Result<()> {
        self.counted_table(table)?.map_or(Ok(()), Table::shrink)
    }

    /// The rank that holds a table's row for this id.
    pub fn owner(&self, table: &str, id: u64) -> Result<usize> {
        Ok(self.owners(table)?(id))
    }

    /// Replaces all of a layer's parameter or of a fixed table, row-major. The optimizer's state stays.
    pub fn set(&self, name: &str, values: &[f32]) -> Result<()> {
        match self.kind(name)? {
            ParamKind::Dense(shape) => {
                check_values(name, values, shape.iter().product())?;
                self.set_array(name, 0, values)
            }
            ParamKind::FixedTable { rows, .. } => {
                self.set_rows(name, &(0..rows).collect::<Vec<_>>(), values)
            }
            ParamKind::GrowingTable { .. } => {
                Err(Error::config(format!("`{name}` is a growing table; use set_rows")))
            }
        }
    }

    /// Replaces a table's rows for these ids, adding those that a growing table lacks. Other
    /// ranks' ids are ignored, so that all ranks can be given the same rows.
    pub fn set_rows(&self, table: &str, ids: &[u64], values: &[f32]) -> Result<()> {
        let (desc, owner) = (&self.table_spec(table)?.desc, self.owners(table)?);
        check_values(table, values, ids.len() * desc.dim)?;
        if let Some(rows) = desc.rows
            && let Some(id) = ids.iter().find(|id| **id >= rows)
        {
            return Err(Error::config(format!(
                "table `{table}` has {rows} rows, and so no id {id}"
            )));
        }
        let own = || {
            ids.iter().zip(values.chunks(desc.dim)).filter(|(id, _)| owner(**id) == self.shard.rank)
        };
        let ids: Vec<u64> = own().map(|(id, _)| *id).collect();
        self.write_rows(
            table,
            &ids,
            &[&own().flat_map(|(_, row)| row).copied().collect::<Vec<_>>()],
        )
    }
}

/// For the other crates.
#[doc(hidden)]
impl RootScope {
    /// Gives every parameter its initial value.
    pub fn new(program: &Arc<Program>, seed: u64, devices: &Devices) -> Result<Self> {
        let holder = Holder::Own(Arc::new(Parameters::new(program, seed, devices)?));
        Ok(Self {
            program: Arc::clone(program),
            shard: devices.shard,
            holder,
            pool: devices.pool.clone(),
        })
    }

    /// The threads for bulk work.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// What a parameter is, and its size.
    pub fn kind(&self, name: &str) -> Result<ParamKind> {
        let kind = self.program.find(name).and_then(|id| self.program.param_kind(id));
        kind.ok_or_else(|| self.no_such(name))
    }

    /// Starts or stops timing the locks. Returns the longest that any table's stripe, and any chunk
    /// of a dense parameter, was held in all since the last start.
    pub fn time_locks(&self, timed: bool) -> [Duration; 2] {
        let tables = self.own().into_iter().flat_map(|own| own.distinct_tables());
        let dense = self.own().into_iter().flat_map(|own| own.dense.on_host());
        [tables.map(|it| it.set_timed(timed)).max(), dense.map(|it| it.set_timed(timed)).max()]
            .map(Option::unwrap_or_default)
    }

    /// Updates the dense parameters from the gradients that wait for their group to fill.
    pub fn flush(&self) -> Result<()> {
        self.own().map_or(Ok(()), |own| own.dense.flush(own.next_update(0, 0)))
    }

    /// Multiplies every learning rate by `factor`, in place of any earlier factor.
    pub fn set_rate_factor(&self, factor: f64) {
        self.parts()
            .for_each(|part| part.clock.rate_factor.store(factor.to_bits(), Ordering::Relaxed));
    }

    /// The numbers of the GPUs that workers are spread over; none on the CPU.
    pub fn gpus(&self) -> &[usize] {
        self.own().and_then(|own| own.dense.on_gpu()).map_or(&[], |dense| &dense.gpus.ordinals)
    }

    /// Whether a step's dense gradients are summed in GPU memory.
    pub fn sums_on_gpus(&self) -> bool {
        self.own().is_some_and(|own| own.sums_on_gpus())
    }
}

impl RootScope {
    fn no_such(&self, name: &str) -> Error {
        let known = names::suggest(name, self.names());
        Error::config(format!("no parameter is named `{name}`; {known}"))
    }

    fn table_spec(&self, name: &str) -> Result<&TableSpec> {
        match self.program.find(name).map(|id| self.program.role(id)) {
            Some(Role::Table(index)) => Ok(&self.program.tables[index].1),
            Some(Role::Param(_)) => {
                Err(Error::config(format!("`{name}` is a layer's parameter, not a table")))
            }
            _ => Err(self.no_such(name)),
        }
    }

    /// This rank's share of a table, unless its stage is on other ranks.
    fn table(&self, name: &str) -> Result<Option<&Table>> {
        self.table_spec(name)?;
        Ok(self.locate(name)?.map(|(params, index)| &*params.tables[index]))
    }

    fn counted_table(&self, name: &str) -> Result<Option<&Table>> {
        if !self.table_spec(name)?.desc.is_counted() {
            return Err(Error::config(format!(
                "table `{name}` keeps no counts; give it `clicks` or `min_count`"
            )));
        }
        self.table(name)
    }

    fn check_owner(&self, table: &str, ids: &[u64]) -> Result<()> {
        let owner = self.owners(table)?;
        let Some(id) = ids.iter().find(|id| owner(**id) != self.shard.rank) else { return Ok(()) };
        Err(Error::config(format!("id {id} of table `{table}` is on rank {}", owner(*id))))
    }
}

fn check_values(name: &str, values: &[f32], expected: usize) -> Result<()> {
    if values.len() != expected {
        return Err(Error::config(format!(
            "`{name}` takes {expected} values here, not {}",
            values.len()
        )));
    }
    match values.iter().find(|value| !value.is_finite()) {
        Some(value) => {
            Err(Error::config(format!("`{name}` cannot hold {value}; weights must be finite")))
        }
        None => Ok(()),
    }
}
