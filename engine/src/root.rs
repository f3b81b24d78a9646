//! The root scope: the parameters that all workers share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use oxteam_base::{Error, Result, Tensor, mix64, names};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::dense::Dense;
use crate::table::Table;
use crate::{Optimizer, Program, Role};

/// What kind of parameter a name stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ParamKind {
    /// A layer's weights or biases, of this shape.
    Dense(Vec<usize>),
    /// A table whose ids are row numbers.
    FixedTable {
        /// The number of rows.
        rows: u64,
        /// Floats per row.
        dim: usize,
    },
    /// A table with a row for each id that it has met.
    GrowingTable {
        /// Floats per row.
        dim: usize,
    },
}

/// The parameters that all workers share: layers' weights and biases, and tables.
///
/// It can be read while workers train. A value is then consistent only chunk by chunk.
pub struct RootScope {
    program: Arc<Program>,
    pub(crate) optimizer: Option<Optimizer>,
    pub(crate) dense: Vec<Dense>,
    pub(crate) tables: Vec<Table>,
    /// Updates applied so far.
    pub(crate) steps: AtomicU64,
}

impl RootScope {
    /// Gives every parameter its first value. Without an optimizer, no state is allocated.
    #[doc(hidden)]
    pub fn new(program: &Arc<Program>, optimizer: Option<Optimizer>, seed: u64) -> Result<Self> {
        let state = optimizer.map(|optimizer| optimizer.initial_state()).unwrap_or_default();
        let dense = program.params.iter().map(|(_, spec)| {
            Dense::new(spec, seed, &state)
                .map_err(|error| error.context(format!("parameter `{}`", spec.name)))
        });
        let tables = program.tables.iter().map(|spec| {
            let place = || {
                format!(
                    "table `{}` (without `rows` it would hold only the ids that occur)",
                    spec.desc.name
                )
            };
            Table::new(spec, seed, &state).map_err(|error| error.context(place()))
        });
        let (dense, tables) = (dense.collect::<Result<_>>()?, tables.collect::<Result<_>>()?);
        Ok(Self {
            program: Arc::clone(program),
            optimizer,
            dense,
            tables,
            steps: AtomicU64::new(0),
        })
    }

    /// The names of the tables, then of the layers' parameters.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let tables = self.program.tables.iter().map(|table| table.desc.name.as_str());
        tables.chain(self.program.params.iter().map(|(_, spec)| spec.name.as_str()))
    }

    /// A copy of a parameter. The rows of a growing table come in the order of its [`ids`](Self::ids).
    pub fn get(&self, name: &str) -> Result<Tensor> {
        match self.find(name)? {
            Param::Dense(dense) => Ok(dense.replica().tensor),
            Param::Table(table) => Ok(table.get_rows(&table.ids())),
        }
    }

    /// The ids that a table has rows for, ascending.
    pub fn ids(&self, table: &str) -> Result<Vec<u64>> {
        Ok(self.table(table)?.ids())
    }

    /// A copy of a table's rows for these ids. An id without a row gives zeros.
    pub fn rows(&self, table: &str, ids: &[u64]) -> Result<Tensor> {
        Ok(self.table(table)?.get_rows(ids))
    }

    /// Replaces all of a layer's parameter or of a fixed table, row-major. The optimizer's state stays.
    pub fn set(&self, name: &str, values: &[f32]) -> Result<()> {
        match self.find(name)? {
            Param::Dense(dense) => {
                check_values(name, values, dense.shape.iter().product())?;
                dense.set(values);
                Ok(())
            }
            Param::Table(table) if table.rows.is_some() => {
                self.set_rows(name, &table.ids(), values)
            }
            Param::Table(_) => {
                Err(Error::config(format!("`{name}` is a growing table; use set_rows")))
            }
        }
    }

    /// Replaces a table's rows for these ids, adding those that a growing table lacks.
    pub fn set_rows(&self, table: &str, ids: &[u64], values: &[f32]) -> Result<()> {
        let found = self.table(table)?;
        check_values(table, values, ids.len() * found.dim)?;
        if let Some(rows) = found.rows
            && let Some(id) = ids.iter().find(|id| **id >= rows)
        {
            return Err(Error::config(format!(
                "table `{table}` has {rows} rows, and so no id {id}"
            )));
        }
        found.set_rows(ids, values)
    }

    /// What a parameter is, and its size.
    #[doc(hidden)]
    pub fn kind(&self, name: &str) -> Result<ParamKind> {
        Ok(match self.find(name)? {
            Param::Dense(dense) => ParamKind::Dense(dense.shape.clone()),
            Param::Table(&Table { rows: Some(rows), dim, .. }) => {
                ParamKind::FixedTable { rows, dim }
            }
            Param::Table(&Table { dim, .. }) => ParamKind::GrowingTable { dim },
        })
    }

    fn find(&self, name: &str) -> Result<Param<'_>> {
        match self.program.find(name).map(|id| self.program.role(id)) {
            Some(Role::Param(index)) => Ok(Param::Dense(&self.dense[index])),
            Some(Role::Table(index)) => Ok(Param::Table(&self.tables[index])),
            _ => Err(Error::config(format!(
                "no parameter is named `{name}`; {}",
                names::suggest(name, self.names())
            ))),
        }
    }

    fn table(&self, name: &str) -> Result<&Table> {
        match self.find(name)? {
            Param::Table(table) => Ok(table),
            Param::Dense(_) => {
                Err(Error::config(format!("`{name}` is a layer's parameter, not a table")))
            }
        }
    }
}

enum Param<'a> {
    Dense(&'a Dense),
    Table(&'a Table),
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

/// Uniform first values that depend only on the seed, the parameter's name and the position.
#[derive(Clone, Copy)]
pub(crate) struct Initializer {
    key: u64,
    limit: f32,
}

impl Initializer {
    pub fn new(seed: u64, name: &str, limit: f32) -> Self {
        Self { key: xxh3_64_with_seed(name.as_bytes(), seed), limit }
    }

    /// Fills `values` with the elements of row `id`, from column `first` on.
    #[inline]
    pub fn fill(&self, id: u64, first: usize, values: &mut [f32]) {
        const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
        let row = mix64(self.key ^ mix64(id));
        for (value, column) in values.iter_mut().zip(first as u64 + 1..) {
            let bits = mix64(row.wrapping_add(column.wrapping_mul(STEP)));
            // Adding zero turns the -0 of an empty range into 0.
            *value = (bits as i64 >> 40) as f32 * (self.limit / (1 << 23) as f32) + 0.0;
        }
    }
}
