//! A table on disk against one in memory, under the same random calls.

use crate::desc::{OptimizerDesc, OptimizerType, TableDesc};
use crate::device::Devices;
use crate::params::{Clock, Optimizer, Table, TableSpec, Which, WorkingSet};

const DIM: usize = 3;

fn table(desc: TableDesc) -> Table {
    let optimizer = Optimizer::new(&OptimizerDesc::new(OptimizerType::Adagrad, 0.1)).ok();
    let spec = TableSpec { optimizer, ..TableSpec::new(desc, 0.5) };
    let table = Table::new(&spec, 1, &Devices::default(), None).unwrap();
    table.record_removals();
    table
}

/// The weights, the optimizer's state and the counts.
fn rows(table: &Table, ids: &[u64]) -> [Vec<f32>; 3] {
    let mut arrays = [DIM, DIM, 4].map(|width| vec![0.0; width * ids.len()]);
    table.read_rows(ids, &mut arrays.each_mut().map(Vec::as_mut_slice)).unwrap();
    arrays
}

fn pull(table: &Table, ids: &[u64]) -> WorkingSet {
    let mut set = WorkingSet::new(DIM, 0);
    set.assume_ids(ids);
    set.counts = ids.iter().map(|id| [1.0, (id % 2) as f32]).collect();
    table.pull(&mut set, true, 0).unwrap();
    set
}

#[test]
fn it_does_all_that_a_table_in_memory_does_within_its_budget() {
    for (seed, memory_gb, min_count) in [(1, 1e-5, 1), (2, 5e-5, 2), (3, 2e-4, 1), (4, 1e-4, 3)] {
        let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
        let desc = TableDesc::new("t", DIM).min_count(min_count).decay(0.9).max_age(3);
        let tables = [desc.clone(), desc.memory_gb(memory_gb).disk(folder.path())].map(table);
        let (clock, mut in_flight) = (Clock::default(), None);
        for round in 0..250 {
            let draw = |_| (30_000f64.powf(rng.f64()) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            let repeating = Vec::from_iter((0..300).map(draw));
            let mut ids = repeating.clone();
            ids.sort_unstable();
            ids.dedup();
            match rng.u32(..30) {
                0 => tables.iter().for_each(|it| it.shrink().unwrap()),
                1 | 2 => tables.iter().for_each(Table::forget_changes),
                3 | 4 => {
                    // Only a table that nothing trains has ids removed.
                    in_flight = None;
                    tables.iter().for_each(|it| it.remove(&repeating).unwrap());
                }
                5 | 6 => {
                    let weights = Vec::from_iter((0..300 * DIM).map(|_| rng.f32()));
                    tables.iter().for_each(|it| it.write_rows(&repeating, &[&weights]).unwrap());
                }
                7 => assert!(rows(&tables[0], &repeating) == rows(&tables[1], &repeating)),
                8..16 => {
                    let gather = |set: &mut WorkingSet| set.assume_ids(&ids);
                    tables[1].fetch_ahead(&mut WorkingSet::new(1, 0), gather, 0).unwrap();
                }
                _ => {}
            }
            // Each update comes after the next pull, as under Hogwild.
            let sets = tables.each_ref().map(|it| pull(it, &ids));
            assert!(sets[0].rows.floats() == sets[1].rows.floats(), "{seed}, round {round}");
            let info = clock.next_update(1, 1);
            for (table, mut set) in tables.iter().zip(in_flight.replace(sets).into_iter().flatten())
            {
                let mut gradients = Vec::from_iter(set.rows.floats().iter().map(|w| w - 1.0));
                table.apply(info, &mut set, &mut gradients, 0).unwrap();
            }
            let [whole, on_disk] = tables.each_ref().map(|it| it.size().unwrap());
            assert_eq!(crate::TableSize { bytes: whole.bytes, ..on_disk }, whole);
            assert!(memory_gb < 5e-5 || on_disk.bytes as f64 <= memory_gb * 1e9, "{on_disk:?}");
            if round % 50 == 49 {
                for which in [Which::All, Which::Admitted, Which::Changed, Which::ChangedAdmitted] {
                    assert!(tables[0].ids(which).unwrap() == tables[1].ids(which).unwrap());
                }
                let removed = tables.each_ref().map(|table| {
                    table.removed_ids(true).map(std::collections::BTreeSet::from_iter)
                });
                assert!(removed[0] == removed[1]);
                let all = tables[0].ids(Which::All).unwrap();
                assert!(rows(&tables[0], &all) == rows(&tables[1], &all));
            }
        }
        let size = tables[0].size().unwrap();
        assert!(size.bytes as f64 > 2e9 * memory_gb && size.evicted > 0, "{size:?}");
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn listed_ids_are_counted_and_read_in_parts() {
    let folder = tempfile::tempdir().unwrap();
    let table = table(TableDesc::new("t", DIM).memory_gb(1e-4).disk(folder.path()));
    let ids = Vec::from_iter((0..5000).map(|n| 3 * n).chain([u64::MAX]));
    table.write_rows(&ids, &[]).unwrap();
    let listed = table.sorted_ids(Which::All).unwrap();
    assert_eq!(*listed.get(4000..5001).unwrap(), ids[4000..]);
    let below = [0, 1, 3, 7000, u64::MAX].map(|id| listed.count_below(id).unwrap());
    assert_eq!(below, [0, 1, 1, 2334, 5000]);
}
