//! Times `Predictor::predict` for `serving.py`, which names a model and a JSON file of calls. A call
//! is a list of rows, each its floats and its ids. It prints the median seconds and the first scores.

use std::io::Write;
use std::time::Instant;

use oxteam::*;

type Call = Vec<(Vec<f32>, Vec<u64>)>;

fn main() -> Result<()> {
    let [_, model, calls] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Ok(writeln!(std::io::stdout(), "run this through benches/serving.py")?);
    };
    let calls: Vec<Call> = serde_json::from_slice(&std::fs::read(calls)?).map_err(Error::other)?;
    let row = |(floats, ids): (Vec<f32>, Vec<u64>)| {
        ids.into_iter().fold(Row::new().floats(floats), |row, id| row.ids([id]))
    };
    let calls: Vec<Vec<Row>> =
        calls.into_iter().map(|call| call.into_iter().map(row).collect()).collect();
    let predictor = Predictor::load(model)?;
    let timed = |rows: &Vec<Row>| {
        let started = Instant::now();
        predictor.predict(rows).map(|_| started.elapsed())
    };
    let mut times: Vec<_> = calls.iter().map(timed).collect::<Result<_>>()?;
    times.sort_unstable();
    let (seconds, scores) = (times[times.len() / 2].as_secs_f64(), predictor.predict(&calls[0])?);
    Ok(writeln!(
        std::io::stdout(),
        "{}",
        serde_json::json!({ "seconds": seconds, "scores": scores[0].floats() })
    )?)
}
