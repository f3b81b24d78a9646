//! A comparison as text for a terminal, and as a page.

use std::fmt;

use indexmap::IndexSet;

use super::run::StoredRun;
use super::{AucDifference, AucTest, Comparison, Outcome};
use crate::report::{Line, RecordKind, document, draw, escape, table_row};

/// A terminal gets only this many settings, and this many characters of each value.
const MOST_SETTINGS: usize = 30;
const WIDEST_VALUE: usize = 32;
/// Classes of page.css.
const COLOURS: [&str; 8] = ["blue", "eval", "green", "epoch", "red", "teal", "olive", "grey"];

type Row = Vec<String>;

impl Comparison {
    fn metric_names(&self) -> IndexSet<&str> {
        self.runs.iter().flat_map(|run| run.result.metrics.keys()).map(String::as_str).collect()
    }

    fn row(&self, title: &str, cell: impl Fn(&StoredRun) -> String) -> Row {
        [title.to_owned()].into_iter().chain(self.runs.iter().map(cell)).collect()
    }

    fn results(&self) -> Vec<Row> {
        let mut rows = vec![
            self.row("", |run| run.name.clone()),
            self.row("scored on", |StoredRun { result, .. }| {
                let kind = if result.over == RecordKind::Eval { "held-out" } else { "training" };
                format!("{} {kind} rows", result.rows)
            }),
            self.row("in epoch", |run| run.result.epoch.to_string()),
        ];
        rows.extend(self.metric_names().iter().map(|name| {
            self.row(name, |run| run.result.get(name).map_or("-".into(), |it| format!("{it:.5}")))
        }));
        rows.push(self.row("rows/s in training", |run| {
            let last = run.records.iter().rfind(|record| record.over == RecordKind::Epoch);
            last.and_then(|it| it.rows_per_s).map_or("-".into(), |rate| rate.to_string())
        }));
        rows
    }

    fn setting_rows(&self) -> impl Iterator<Item = Row> {
        self.settings.iter().map(|(key, values)| {
            let cells = values.iter().map(|value| value.clone().unwrap_or("not set".into()));
            [key.clone()].into_iter().chain(cells).collect()
        })
    }

    fn verdicts(&self) -> impl Iterator<Item = String> {
        self.tests.iter().map(|AucTest { run, metric, outcome }| {
            let verdict = match outcome {
                Outcome::Tested(AucDifference { difference, margin, beyond_noise }) => {
                    let side = if *beyond_noise { "beyond" } else { "within" };
                    format!("{difference:+.5} ± {margin:.5}, which is {side} noise")
                }
                Outcome::Untested { why_untested } => format!("not tested: {why_untested}"),
            };
            format!("{metric} of {run} against {}: {verdict}", self.runs[0].name)
        })
    }

    /// One chart with each run's curve over the rows that it has trained on.
    fn chart(&self, title: &str, over: RecordKind, metric: &str) -> String {
        let line = |(index, class): (usize, _)| {
            let (StoredRun { name, records, .. }, mut rows) = (&self.runs[index], 0);
            let points = records.iter().filter_map(|record| {
                rows += if record.over == RecordKind::Window { record.rows } else { 0 };
                Some([rows as f64, record.get(metric).filter(|_| record.over == over)?])
            });
            Line { name, class, points: points.collect() }
        };
        let lines = (0..self.runs.len()).zip(COLOURS.into_iter().cycle()).map(line);
        draw(&format!("{metric} {title}"), "rows trained on", lines.collect())
    }

    /// One HTML file, with no script and nothing to fetch.
    pub fn page(&self) -> String {
        let mut rows = self.results().into_iter().chain(self.setting_rows());
        let heading = table_row("th", rows.next().unwrap_or_default());
        let rows: String = rows.map(|row| table_row("td", row)).collect();
        let verdicts: String =
            self.verdicts().map(|it| format!("<p>{}</p>", escape(&it))).collect();
        let mut charts = String::new();
        for metric in self.metric_names() {
            charts += &self.chart("on held-out rows", RecordKind::Eval, metric);
            charts += &self.chart("in training", RecordKind::Window, metric);
        }
        let body = format!(
            r#"{verdicts}<h2>Loss and metrics</h2><div class="charts">{charts}</div>
<h2>Results, and the settings that differ</h2><table>{heading}{rows}</table>"#
        );
        document("comparison", &body)
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut rows, mut lines) = (self.results(), Vec::new());
        let results = rows.len();
        for mut row in self.setting_rows().take(MOST_SETTINGS) {
            // Paths and lists differ most often at their ends.
            for value in &mut row[1..] {
                if let Some(excess @ 1..) = value.chars().count().checked_sub(WIDEST_VALUE) {
                    *value = "…".chars().chain(value.chars().skip(excess + 1)).collect();
                }
            }
            rows.push(row);
        }
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths = Vec::from_iter((0..=self.runs.len()).filter_map(width));
        for (index, row) in rows.iter().enumerate() {
            lines.extend((index == results).then(String::new));
            let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
            lines.push(cells.collect::<String>().trim_end().to_owned());
        }
        if let Some(more @ 1..) = self.settings.len().checked_sub(MOST_SETTINGS) {
            lines.push(format!("and {more} more, which --page and --json show"));
        }
        lines.extend((!self.tests.is_empty()).then(String::new).into_iter().chain(self.verdicts()));
        f.write_str(&lines.join("\n"))
    }
}
