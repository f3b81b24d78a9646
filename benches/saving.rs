//! Times the saving and loading of a 1 GB table beside a plain copy of its files, and prints a table.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use oxteam::*;

const BYTES: usize = 1_000_000_000;
const ROUNDS: usize = 5;

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    let started = Instant::now();
    work().map(|result| (started.elapsed().as_secs_f64(), result))
}

/// As `cp` does, and then as `sync` does. Returns the seconds of the first, and those of both.
fn copy(from: &Path, to: &Path) -> Result<[f64; 2]> {
    let names: Vec<_> =
        from.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
    fs::create_dir(to)?;
    let (copying, ()) = timed(|| {
        names.iter().try_for_each(|name| Ok(fs::copy(from.join(name), to.join(name)).map(drop)?))
    })?;
    let (syncing, ()) =
        timed(|| names.iter().try_for_each(|name| Ok(File::open(to.join(name))?.sync_all()?)))?;
    fs::remove_dir_all(to)?;
    Ok([copying, copying + syncing])
}

/// The medians of the seconds to copy, to copy and sync, to save and to load.
fn measure(folder: &Path, grows: bool, dim: usize) -> Result<[f64; 4]> {
    let rows = (BYTES / (8 * dim + if grows { 8 } else { 0 })) as u64;
    let table = if grows { TableDesc::new("t", dim) } else { TableDesc::new("t", dim).rows(rows) };
    let desc = TrainerDesc::new(DatasetDesc::new([SlotDesc::id("id")]))
        .model(ModelDesc::default().tables([table]))
        .optimizer(OptimizerDesc::new(OptimizerType::Adagrad, 0.1));
    let (mut trainer, mut rng) = (MultiTrainer::new(desc.clone())?, fastrand::Rng::with_seed(1));
    if grows {
        for _ in 0..rows / 1000 {
            let ids: Vec<u64> = (0..1000).map(|_| rng.u64(..)).collect();
            let values: Vec<f32> = (0..1000 * dim).map(|_| rng.f32()).collect();
            trainer.root_scope().set_rows("t", &ids, &values)?;
        }
    }
    let saved = folder.join("saved");
    let mut round = || {
        let (saving, ()) = timed(|| trainer.save_persistables(&saved))?;
        let [copying, with_sync] = copy(&saved, &folder.join("copy"))?;
        let (loading, loaded) = timed(|| {
            MultiTrainer::new(
                desc.clone().trainer(TrainerOptions::default().seed(1).init_from(&saved)),
            )
        })?;
        let ids: Vec<u64> = trainer.root_scope().ids("t")?.into_iter().step_by(997).collect();
        assert_eq!(loaded.root_scope().rows("t", &ids)?, trainer.root_scope().rows("t", &ids)?);
        fs::remove_dir_all(&saved)?;
        Ok([copying, with_sync, saving, loading])
    };
    let mut rounds: Vec<[f64; 4]> = (0..ROUNDS).map(|_| round()).collect::<Result<_>>()?;
    Ok(std::array::from_fn(|column| {
        rounds.sort_by(|a, b| a[column].total_cmp(&b[column]));
        rounds[ROUNDS / 2][column]
    }))
}

fn main() -> Result<()> {
    let (folder, mut out) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?, std::io::stdout());
    writeln!(out, "| Table | Copy | Copy and sync | Save | Load |\n|---|--:|--:|--:|--:|")?;
    for (grows, dim) in [(false, 8), (false, 64), (true, 8), (true, 64)] {
        let [copying, with_sync, saving, loading] = measure(folder.path(), grows, dim)?;
        let (kind, ratios) =
            (if grows { "Growing" } else { "Fixed" }, [saving / with_sync, loading / copying]);
        writeln!(
            out,
            "| {kind}, `dim = {dim}` | {copying:.2} s | {with_sync:.2} s | {saving:.2} s ({:.1}x) | {loading:.2} s ({:.1}x) |",
            ratios[0], ratios[1]
        )?;
    }
    Ok(())
}
