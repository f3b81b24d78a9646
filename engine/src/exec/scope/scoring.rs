//! What a scope does besides its step while it scores with a model that is being updated.

use crate::exec::{Scope, TableChange};
use crate::graph::Role;

/// For the predictor, between `pull` and `compute` on the CPU.
#[doc(hidden)]
impl Scope {
    /// Makes the pulled rows those that the table will have after this change, however much of it has been made.
    pub fn anticipate(&mut self, change: &TableChange) {
        let program = self.plan.program();
        if let Some(Role::Table(table)) = program.find(&change.table).map(|id| program.role(id)) {
            self.backend.working_sets().1[table].overwrite(
                &change.ids,
                &change.rows,
                &change.removed,
            );
        }
    }

    /// Adds to each slot's two counts the ids that the batch looks up in growing tables, and those that
    /// have no weights there.
    pub fn count_unseen(&mut self, counts: &mut [[u64; 2]]) {
        let sets = self.backend.working_sets().1;
        for (set, (_, spec)) in sets.iter_mut().zip(&self.plan.program().tables) {
            if spec.desc.rows.is_none() && !spec.is_counts {
                set.count_unseen(&spec.slots, counts);
            }
        }
    }
}
