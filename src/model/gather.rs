//! Tables as the rank that saves sees them: whole, a piece at a time.
//!
//! The first rank sends each a request of a kind, a table's number and any ids, and all answer.

use oxteam_collective::Bytes;
use oxteam_engine::ParamKind;

use crate::collective::Group;
use crate::{Result, RootScope, Tensor};

const IDS: u64 = 0;
const ROWS: u64 = 1;

pub(super) struct Tables<'a> {
    pub root: &'a RootScope,
    group: &'a Group,
}

impl<'a> Tables<'a> {
    /// Runs `save` on the first rank, which the others serve until it has succeeded.
    pub fn gather(
        root: &'a RootScope,
        group: &'a Group,
        save: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let tables = Self { root, group };
        if group.rank() == 0 {
            save(&tables)?;
        }
        while tables.round(&[])?.is_some() {}
        Ok(())
    }

    /// Ascending.
    pub fn ids(&self, table: &str) -> Result<Vec<u64>> {
        let answers = self.round(&vec![vec![IDS, self.number_of(table)]; self.group.size()])?;
        let mut ids: Vec<u64> = answers.iter().flatten().flat_map(Bytes::view).copied().collect();
        ids.sort();
        Ok(ids)
    }

    pub fn rows(&self, table: &str, ids: &[u64]) -> Result<Tensor> {
        let (ParamKind::FixedTable { dim, .. } | ParamKind::GrowingTable { dim }, 2..) =
            (self.root.kind(table)?, self.group.size())
        else {
            return self.root.rows(table, ids);
        };
        let owners: Vec<usize> =
            ids.iter().map(|id| self.root.owner(table, *id)).collect::<Result<_>>()?;
        let mut requests = vec![vec![ROWS, self.number_of(table)]; self.group.size()];
        ids.iter().zip(&owners).for_each(|(id, owner)| requests[*owner].push(*id));
        let answers = self.round(&requests)?.unwrap_or_default();
        let mut rows: Vec<_> =
            answers.iter().map(|answer| answer.view::<f32>().chunks(dim)).collect();
        let values =
            owners.iter().filter_map(|owner| rows[*owner].next()).flatten().copied().collect();
        Ok(Tensor::from_floats(&[ids.len(), dim], values))
    }

    /// One request and its answers, or `None` once the first rank has no more.
    fn round(&self, requests: &[Vec<u64>]) -> Result<Option<Vec<Bytes>>> {
        let asked = self.group.exchange("the saving of the model", |rank| {
            requests.get(rank).cloned().unwrap_or_default().into()
        })?;
        let [kind, table, ids @ ..] = asked[0].view::<u64>() else { return Ok(None) };
        let table = self.root.names().nth(*table as usize).unwrap_or_default();
        let answer: Bytes = match *kind {
            IDS => self.root.ids(table)?.into(),
            _ => std::mem::take(self.root.rows(table, ids)?.floats_mut()).into(),
        };
        self.group
            .exchange("the saving of a table", |rank| {
                if rank == 0 { answer.clone() } else { Bytes::default() }
            })
            .map(Some)
    }

    fn number_of(&self, table: &str) -> u64 {
        self.root.names().take_while(|name| *name != table).count() as u64
    }
}
