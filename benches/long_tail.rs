//! Writes rows for `dnn-small` whose ids follow a power law and are not hashed into a small range.
//!
//! The arguments are a file, a seed, the number of rows, and the number of values of each slot.

use std::fs::File;
use std::io::{BufWriter, Write};

/// As in peers/make_data.py.
const EXPONENT: f64 = 1.1;

fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1).filter(|it| it != "--bench");
    // `cargo bench` runs every benchmark without arguments.
    let Some(path) = arguments.next() else { return Ok(()) };
    let numbers: Vec<u64> = arguments.map(|it| it.parse()).collect::<Result<_, _>>()?;
    let [seed, rows, values @ ..] = &numbers[..] else { return Err("too few arguments".into()) };
    let tops = Vec::from_iter(values.iter().map(|n| (*n as f64 + 1.0).powf(1.0 - EXPONENT)));
    let (mut out, mut state) = (BufWriter::new(File::create(path)?), mix(*seed));
    let mut uniform = || {
        state = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
        (mix(state) >> 11) as f64 / (1u64 << 53) as f64
    };
    let mut ids = Vec::new();
    for row in 0..*rows {
        ids.clear();
        ids.extend(tops.iter().zip(0u64..).map(|(top, slot)| {
            let rank = (1.0 + uniform() * (top - 1.0)).powf(1.0 / (1.0 - EXPONENT));
            mix(slot << 40 | rank as u64) >> 24
        }));
        let logit = ids.iter().map(|id| (id % 101) as f64 / 100.0 - 0.55).sum::<f64>();
        write!(out, "1 {row} 1 {} 13", u8::from(uniform() < 1.0 / (1.0 + (-logit).exp())))?;
        (0..13).try_for_each(|_| write!(out, " 0.{:03}", (1000.0 * uniform()) as u32))?;
        ids.iter().try_for_each(|id| write!(out, " 1 {id}"))?;
        writeln!(out)?;
    }
    Ok(out.flush()?)
}
