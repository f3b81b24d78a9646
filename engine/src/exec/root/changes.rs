//! The changes of a table's weights between two published versions: listing them, and making them.

use oxteam_base::Result;

use crate::exec::RootScope;
use crate::params::Table;

/// What one version changes in one table. Its lists of ids are sorted.
#[derive(Clone, Debug, Default)]
pub struct TableChange {
    /// The table's name.
    pub table: String,
    /// The ids that leave it, before any of `ids` are written.
    pub removed: Vec<u64>,
    /// The ids that get new rows.
    pub ids: Vec<u64>,
    /// Those rows.
    pub rows: Vec<f32>,
}

/// For the crate that publishes and scores. All lists count from the last `forget_changes`.
#[doc(hidden)]
impl RootScope {
    /// Makes the tables list the ids that they drop.
    pub fn record_removals(&self) {
        self.tables().for_each(Table::record_removals);
    }

    /// Whether it is the view of another table's counts.
    pub fn is_counts(&self, name: &str) -> bool {
        self.table_spec(name).is_ok_and(|spec| spec.is_counts)
    }

    /// The ids that have left [`ids`](Self::ids), even if they have come back. `None` if they are not all known.
    pub fn removed_ids(&self, name: &str) -> Result<Option<Vec<u64>>> {
        let table = self.table(name)?;
        Ok(table.map_or(Some(Vec::new()), |table| table.removed_ids(self.is_counts(name))))
    }

    /// Makes one version's changes in tables on the host that only score. Doing that twice does no harm.
    pub fn change_tables(&self, changes: &[TableChange]) -> Result<()> {
        // A table and the view of its counts share their ids, so all removals come first.
        for TableChange { table, removed, .. } in changes {
            self.table(table)?.map_or(Ok(()), |table| table.remove(removed))?;
        }
        changes.iter().try_for_each(|it| self.write_rows(&it.table, &it.ids, &[&it.rows]))
    }
}
