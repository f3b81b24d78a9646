//! The vectors that a retrieval model gives its items, and their export.

use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use oxteam_base::{Cancel, Error, Pool, Result, history};
use oxteam_dataset::{Catalogue, GivenHistories, Schema};
use oxteam_dump::Chunk;
use oxteam_engine::{Direction, ItemVectors, Plan, Program, RootScope, Scope, ValueId};

use super::export::{refuse_existing, write_file};

/// Whether a value has an item for each candidate.
pub(crate) fn is_of_candidates(program: &Program, id: ValueId, schema: &Schema) -> bool {
    let candidates = schema.desc().history.as_ref().map(|it| history::candidates(&it.item));
    candidates.is_some_and(|name| program.value_type(id).runs_of() == Some(&name))
}

/// Runs the layer `vectors` on all of the `count` items that `histories` has.
pub(crate) fn item_vectors(
    root: &Arc<RootScope>,
    vectors: ValueId,
    (histories, count): (&GivenHistories, usize),
    pool: &Pool,
) -> Result<ItemVectors> {
    let plan = Plan::new(root, false, &[], &[vectors])?;
    let dim = plan.program().value_type(vectors).width();
    let compute = |items: Range<usize>, to: &mut [f32]| {
        let mut scope = Scope::new(root, &plan, 0)?;
        scope.load(|batch| histories.fill_with_items(items, batch).map(|()| true))?;
        scope.pull().and_then(|()| scope.compute(Direction::Both, None, None))?;
        to.copy_from_slice(scope.value(vectors).floats());
        Ok(())
    };
    let mut values = vec![0.0; count * dim];
    let batches = (0..).step_by(Catalogue::BATCH).zip(values.chunks_mut(Catalogue::BATCH * dim));
    pool.run(
        &Cancel::default(),
        batches.map(|(first, to)| move || compute(first..first + to.len() / dim, to)),
    )?;
    Ok(ItemVectors::new(dim, values))
}

/// Writes the vectors in NumPy's format 1.0, and beside them a file with each item's text on a line.
pub(super) fn write_npy(vectors: &ItemVectors, catalogue: &Catalogue, to: &Path) -> Result<()> {
    let texts = to.with_extension("txt");
    if texts == to {
        return Err(Error::config(
            "the items' texts go to a file that ends in .txt; give the vectors another name",
        ));
    }
    refuse_existing(&texts)?;
    let write_texts = |out: &mut (dyn Write + Send)| {
        let mut line = Chunk::default();
        (0..catalogue.len()).try_for_each(|item| {
            line.clear();
            line.push_cells([catalogue.text(item)], [].into_iter());
            Ok(out.write_all(line.bytes())?)
        })
    };
    write_file(to, |out| {
        let (rows, dim) = (vectors.count(), vectors.dim());
        let header =
            format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {dim})}}");
        // The header's length, 118, makes the floats start at a multiple of 64 bytes.
        out.write_all(
            &[b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes()].concat(),
        )?;
        out.write_all(bytemuck::cast_slice(vectors.values()))?;
        write_file(&texts, write_texts)
    })
}
