//! The whole loop under fire: 200 periods, with bad ones, kills of trainer and server, damage and a full disk.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oxteam::*;
use parking_lot::Mutex;

use crate::http::*;
use crate::periods::Kind::*;
use crate::periods::*;
use crate::support::*;
use crate::system::with_fault;

const PERIODS: usize = 200;
const RUN: [&str; 3] = [
    r#"model.tables.users={ name = "users", dim = 6, max_age = 30 }"#,
    "follow.publish={ keep = 4, full_every = 7 }",
    "checkpoint={ keep = 2, deltas = 3 }",
];

fn bits(scores: Vec<f32>) -> Vec<u32> {
    scores.into_iter().map(f32::to_bits).collect()
}

/// The scores after each good period, from a run that has only those and is never disturbed.
fn undisturbed(good: &[usize]) -> HashMap<Vec<u32>, usize> {
    let (folder, mut answers) = (Folder::with_periods(&[]), HashMap::new());
    good.iter().for_each(|period| folder.add_period(*period, Good));
    let note = |period: &follow::PeriodReport| {
        answers.insert(bits(folder.published_scores()), period.period.parse().unwrap());
        Ok(())
    };
    MultiTrainer::builder(folder.follow_desc(&RUN)).follow(note).unwrap();
    answers
}

fn finished(folder: &Folder) -> usize {
    follow::periods(folder.path("out")).map_or(0, |periods| periods.len())
}

#[test]
fn each_good_row_is_trained_once_and_no_bad_version_is_served() {
    let mut rng = fastrand::Rng::with_seed(20);
    let kind = |period| {
        if period > 0 && rng.u8(..7) == 0 {
            [Flipped, Rescaled, Broken][rng.usize(..3)]
        } else {
            Good
        }
    };
    let kinds = Vec::from_iter((0..PERIODS).map(kind));
    let good = Vec::from_iter((0..PERIODS).filter(|period| kinds[*period] == Good));
    let (answers, folder) = (undisturbed(&good), Folder::with_periods(&kinds[..1]));
    assert_eq!(answers.len(), good.len());
    folder.follow(&RUN).periods();

    let mut server = Server::start(&folder, &["out/published"]);
    let (client, done, request) =
        (Mutex::new(server.client), AtomicBool::new(false), probe_request());
    let (mut arrived, mut kills, mut full_disks) = (1, 0, 0);
    let served = std::thread::scope(|scope| {
        let asker = scope.spawn(|| {
            let mut served = HashSet::new();
            while !done.load(Ordering::Relaxed) {
                // The server is not killed while this lock is held, so no request may fail.
                let scores = client.lock().post("/predict", &request).scores();
                served.insert(
                    *answers.get(&bits(scores)).expect("the answer is that of a good version"),
                );
                std::thread::sleep(Duration::from_millis(2));
            }
            served
        });
        let _ends_the_asker = OnDrop(&done);
        while arrived < PERIODS {
            let more = arrived..PERIODS.min(arrived + rng.usize(2..7));
            more.clone().for_each(|period| folder.add_period(period, kinds[period]));
            arrived = more.end;
            if rng.u8(..3) == 0 {
                let outcome = with_fault(&folder, "FULL_AFTER", rng.u8(..120).to_string().leak())
                    .follow(&RUN);
                let is_full =
                    outcome.code == Some(1) && outcome.stderr.contains("No space left on device");
                if !is_full {
                    outcome.periods();
                }
                full_disks += usize::from(is_full);
            } else {
                let (before, mut running) = (finished(&folder), folder.start_following(&RUN));
                wait_until("a period", || finished(&folder) > before || running.has_ended());
                std::thread::sleep(Duration::from_micros(rng.u64(..60_000)));
                let outcome = running.signal("KILL");
                assert!(
                    outcome.code.is_none() && !outcome.stderr.contains("cannot be used"),
                    "{outcome:?}"
                );
                kills += 1;
            }
            let newest = folder.list("out/published").pop().unwrap();
            if rng.u8(..6) == 0 && newest.ends_with(".delta") {
                folder.damage(&format!("out/published/{newest}/weights.safetensors"));
            }
            if rng.u8(..4) == 0 {
                let mut client = client.lock();
                assert_eq!(server.running.signal("KILL").code, None);
                server = Server::start(&folder, &["out/published"]);
                *client = server.client;
            }
        }
        folder.follow(&RUN).periods();
        done.store(true, Ordering::Relaxed);
        let served = asker.join().unwrap();
        server.stop();
        served
    });
    assert!(
        kills >= 20 && full_disks >= 5 && served.len() >= 20,
        "{kills} {full_disks} {}",
        served.len()
    );

    // The same bits as without any trouble mean the same rows, once each and in the same order.
    let last = Predictor::load(folder.path("out/checkpoints")).unwrap();
    assert_eq!(answers.get(&bits(probe_scores(&last))), good.last());
    assert_eq!(folder.list("out/dump"), Vec::from_iter(good.iter().map(|period| name_of(*period))));
    for period in &good {
        let lines = DumpReader::open(folder.path("out/dump").join(name_of(*period))).unwrap();
        assert!(
            lines
                .map(|line| line.unwrap().ins_id().to_owned())
                .eq((0..ROWS).map(|row| format!("p{period}-{row}")))
        );
    }
    assert_eq!(folder.read("out/metrics.jsonl").lines().count(), 2 * good.len() - 1);
    assert!(folder.list("out/published").len() <= 13 && folder.list("out/checkpoints").len() <= 5);
}

/// Sets its flag also when an assertion fails.
struct OnDrop<'a>(&'a AtomicBool);

impl Drop for OnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
