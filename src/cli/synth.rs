//! `oxteam synth`: click data with a planted signal, and a config that learns it.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use clap::value_parser;
use fastrand::Rng;
use oxteam::{Error, Result};
use oxteam_base::{IoContext, mix64};

use crate::console;

const CONFIG: &str = include_str!("synth.toml");
const TAGS: u64 = 50;
/// How much each dense feature adds to the logit.
const SLOPES: [f64; 4] = [1.6, -1.2, 0.8, 0.0];

#[derive(clap::Args)]
pub struct SynthArgs {
    /// A new or empty folder
    dir: PathBuf,
    /// Training rows; a tenth as many more are written for evaluation
    #[arg(long, default_value_t = 200_000, value_parser = value_parser!(u64).range(1..))]
    rows: u64,
    /// Training files
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u64).range(1..=99_999))]
    files: u64,
    /// The same seed gives the same data
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn run(args: &SynthArgs) -> Result<()> {
    let dir = &args.dir;
    if fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::config(format!("{} is not empty; name a new folder", dir.display())));
    }
    let (seed, users, items) = (args.seed, 20 + args.rows / 50, 10 + args.rows / 100);
    let mut generator = Generator { rng: Rng::with_seed(seed), seed, users, items, written: 0 };
    for part in 0..args.files {
        let rows = args.rows / args.files + u64::from(part < args.rows % args.files);
        generator.write_file(&dir.join("train"), part, rows)?;
    }
    generator.write_file(&dir.join("test"), 0, args.rows.div_ceil(10))?;
    let config = dir.join("train.toml");
    fs::write(&config, CONFIG).cannot("write", &config)?;
    let rows = generator.written;
    console::print(&format!("wrote {rows} rows; next: oxteam train {}", config.display()))
}

struct Generator {
    rng: Rng,
    seed: u64,
    users: u64,
    items: u64,
    written: u64,
}

impl Generator {
    fn write_file(&mut self, folder: &Path, part: u64, rows: u64) -> Result<()> {
        let path = folder.join(format!("part-{part:05}"));
        let mut write = || {
            fs::create_dir_all(folder)?;
            let mut file = BufWriter::new(File::create(&path)?);
            (0..rows).try_for_each(|_| self.write_row(&mut file))?;
            file.flush()
        };
        write().cannot("write", &path)
    }

    fn write_row(&mut self, out: &mut impl Write) -> std::io::Result<()> {
        // The three slots share one table, so their ids must not overlap.
        let (user, item) =
            (1_000_000_000_000 + self.popular(self.users), 1000 + self.popular(self.items));
        let tags: Vec<u64> = (0..self.rng.usize(0..=4)).map(|_| 1 + self.popular(TAGS)).collect();
        let dense = SLOPES.map(|_| f64::from(self.rng.u8(0..100)) / 100.0);

        let bias = |id: u64| self.latent(id, 0);
        let affinity: f64 =
            (1..=2).map(|factor| self.latent(user, factor) * self.latent(item, factor)).sum();
        let linear: f64 = dense.iter().zip(SLOPES).map(|(x, slope)| x * slope).sum();
        let logit = -1.8
            + 1.5 * (bias(user) + bias(item) + affinity)
            + tags.iter().map(|tag| bias(*tag)).sum::<f64>()
            + linear;
        let click = u8::from(self.rng.f64() < 1.0 / (1.0 + (-logit).exp()));

        let [a, b, c, d] = dense;
        let (row, count) = (self.written, tags.len());
        write!(out, "1 ins{row:07} 1 {click} 4 {a} {b} {c} {d} 1 {user} 1 {item} {count}")?;
        tags.iter().try_for_each(|tag| write!(out, " {tag}"))?;
        self.written += 1;
        writeln!(out)
    }

    /// A number below `count`, with small ones the commonest.
    fn popular(&mut self, count: u64) -> u64 {
        (self.rng.f64().powi(2) * count as f64) as u64
    }

    /// One of an id's latent factors, from -1 to 1.
    fn latent(&self, id: u64, which: u64) -> f64 {
        mix64(mix64(self.seed ^ mix64(id)).wrapping_add(which)) as i64 as f64 / i64::MAX as f64
    }
}
