//! Times collectives by size, between two threads or the ranks of a launcher, and prints a JSON
//! line for each. `ranks.py` makes the table.

use std::io::Write;
use std::time::Instant;

use oxteam::Result;
use oxteam::collective::*;

const BYTES: [usize; 5] = [8, 4 << 10, 64 << 10, 1 << 20, 16 << 20];

type Call = fn(&Group, &Array) -> Result<()>;

const CALLS: [(&str, Call); 3] = [
    ("all_reduce", |world, array| world.all_reduce(array, Reduce::Sum).map(drop)),
    ("alltoall_single", |world, array| world.alltoall_single(array, None, None).map(drop)),
    ("send", |world, array| match world.rank() {
        0 => world.send(array, 1),
        1 => world.recv(ElementType::F32, None, 0).map(drop),
        _ => Ok(()),
    }),
];

fn measure(cluster: &Cluster) -> Result<()> {
    let world = cluster.init(GroupOptions::default())?;
    for (name, call) in CALLS {
        for bytes in BYTES {
            let array = Array::from(vec![1f32; (bytes / 4).next_multiple_of(world.size())]);
            world.barrier()?;
            let timed = |_| {
                let started = Instant::now();
                call(&world, &array).map(|()| started.elapsed())
            };
            let mut times: Vec<_> =
                (0..((512 << 20) / bytes).min(2000)).map(timed).collect::<Result<_>>()?;
            times.sort_unstable();
            let seconds = times[times.len() / 2].as_secs_f64();
            if world.rank() == 0 {
                writeln!(
                    std::io::stdout(),
                    "{}",
                    serde_json::json!({ "call": name, "bytes": bytes, "seconds": seconds })
                )?;
            }
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let launched = Cluster::launched()?;
    if launched.size() > 1 {
        return measure(&launched);
    }
    let ranks = Cluster::threads(2);
    std::thread::scope(|scope| {
        let other = scope.spawn(|| measure(&ranks[1]));
        measure(&ranks[0]).and(other.join().expect("the other rank panicked"))
    })
}
