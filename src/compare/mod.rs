//! `oxteam compare`: the metrics of several runs, beside the settings in which they differ.

mod delong;
mod run;
mod settings;
mod show;

use std::path::PathBuf;

use indexmap::IndexMap;
use oxteam_base::Result;
use serde::Serialize;

use self::delong::AucDifference;
use self::run::StoredRun;

/// Some runs side by side. It serialises to the line that `--json` prints.
#[derive(Debug, Serialize)]
pub struct Comparison {
    runs: Vec<StoredRun>,
    /// Each key that differs, with each run's value.
    settings: IndexMap<String, Vec<Option<String>>>,
    tests: Vec<AucTest>,
}

/// One AUC of a later run, against that of the first.
#[derive(Debug, Serialize)]
struct AucTest {
    run: String,
    metric: String,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum Outcome {
    Tested(AucDifference),
    Untested { why_untested: String },
}

impl Comparison {
    /// Reads the output folders of runs. To test their AUCs, it scores their held-out rows again.
    pub fn of(folders: &[PathBuf], tests_aucs: bool) -> Result<Self> {
        let runs: Vec<_> = folders.iter().map(|it| StoredRun::read(it)).collect::<Result<_>>()?;
        let mut tests = Vec::new();
        if let (true, [first, later @ ..]) = (tests_aucs, &runs[..]) {
            for metric in first.aucs() {
                let first_scores = std::cell::LazyCell::new(|| first.scores(metric));
                for run in later.iter().filter(|run| run.aucs().any(|own| own == metric)) {
                    let tested = run.check_same_rows(first).and_then(|()| {
                        run.scores(metric)?.minus(first_scores.as_ref().map_err(Clone::clone)?)
                    });
                    let outcome = match tested {
                        Ok(difference) => Outcome::Tested(difference),
                        Err(error) => Outcome::Untested { why_untested: error.to_string() },
                    };
                    tests.push(AucTest { run: run.name.clone(), metric: metric.into(), outcome });
                }
            }
        }
        let settings = settings::differences(runs.iter().map(|run| &run.desc))?;
        Ok(Self { runs, settings, tests })
    }
}
