//! `report.html`: one file, with no script and nothing to fetch.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use oxteam_dataset::Tally;
use oxteam_engine::TableSize;
use oxteam_workers::Profile;

use super::chart::{Line, draw, escape, short};
use super::history::{Record, RecordKind};
use crate::config::{TrainerDesc, resolved_config};

/// Lists of files, slots and parts of a step end after so many.
const SHOWN: usize = 40;

/// For each metric that has them: bins of rows, as their mean score and their share of positives.
pub(crate) struct Calibration {
    pub over: RecordKind,
    pub curves: Vec<(String, Vec<[f64; 2]>)>,
}

/// What the page has beside the records.
pub(crate) struct Summary<'a> {
    pub desc: &'a TrainerDesc,
    /// How far the run has come.
    pub state: &'a str,
    pub best: Option<&'a Record>,
    pub calibration: Option<&'a Calibration>,
    /// Of the epochs that have ended.
    pub tally: &'a Tally,
    pub sampled_out: u64,
    pub seconds: [(&'static str, f64); 3],
    pub profile: Option<&'a Profile>,
    pub warnings: &'a [String],
}

pub(super) fn render_page(summary: &Summary<'_>, records: &[Record]) -> String {
    // The newest record has the model's order.
    let names = records.iter().rev().flat_map(|record| record.metrics.keys()).map(String::as_str);
    let names: Vec<&str> =
        IndexSet::<_>::from_iter(["loss"].into_iter().chain(names)).into_iter().collect();
    let best = summary.best.or_else(|| lowest_loss(records));
    let charts = |charts: String| {
        if charts.is_empty() { charts } else { format!(r#"<div class="charts">{charts}</div>"#) }
    };
    let warning = |text: &String| format!(r#"<p class="warning">{}</p>"#, escape(text));
    let sections = [
        ("Warnings", summary.warnings.iter().map(warning).collect()),
        ("Results", results(summary, records, best, &names)),
        (
            "Loss and metrics",
            charts(names.iter().map(|name| curves(name, records, best)).collect()),
        ),
        ("Calibration", charts(summary.calibration.map(calibration).unwrap_or_default())),
        ("Throughput and tables", charts(throughput(records) + &tables(records))),
        ("Staleness and group size", charts(pace(records))),
        ("Where the time went", time(summary)),
        ("Rows", rows(summary)),
        ("Config", config(summary.desc)),
    ];
    let shown = sections.iter().filter(|(_, body)| !body.is_empty());
    let body: String = shown.map(|(title, body)| format!("<h2>{title}</h2>\n{body}\n")).collect();
    let name = summary
        .desc
        .trainer
        .output
        .as_deref()
        .and_then(|folder| folder.file_name())
        .unwrap_or_default();
    let (name, state, style) =
        (escape(&name.to_string_lossy()), escape(summary.state), include_str!("page.css"));
    format!(
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>oxteam: {name}</title><style>{style}</style>
<h1>oxteam: {name}</h1><p>{state}</p>
{body}</html>
"#
    )
}

fn row(tag: &str, cells: impl IntoIterator<Item = String>) -> String {
    let cells: String =
        cells.into_iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(&cell))).collect();
    format!("<tr>{cells}</tr>")
}

/// Of several evaluations.
fn lowest_loss(records: &[Record]) -> Option<&Record> {
    let evaluations = records.iter().filter(|record| record.over == RecordKind::Eval);
    let losses: Vec<_> = evaluations.filter_map(|it| Some((it.get("loss")?, it))).collect();
    losses.iter().min_by(|a, b| a.0.total_cmp(&b.0)).filter(|_| losses.len() > 1).map(|it| it.1)
}

fn config(desc: &TrainerDesc) -> String {
    let text = resolved_config(desc).unwrap_or_else(|error| error.to_string());
    format!(
        "<pre>{}</pre>",
        escape(text.split_once('\n').map_or(&text[..], |(_, rest)| rest).trim())
    )
}

fn results(
    summary: &Summary<'_>,
    records: &[Record],
    best: Option<&Record>,
    names: &[&str],
) -> String {
    let last = |over: RecordKind| records.iter().rfind(|record| record.over == over);
    let shown = [
        ("Training, last window", last(RecordKind::Window)),
        ("Training, last epoch", last(RecordKind::Epoch)),
        ("Evaluation, last", last(RecordKind::Eval)),
        (
            if summary.best.is_some() { "Evaluation, best (saved)" } else { "Evaluation, best" },
            best,
        ),
    ];
    let lines = shown.into_iter().filter_map(|(title, record)| Some((title, record?))).map(
        |(title, record)| {
            let values =
                names.iter().map(|name| record.get(name).map_or("undefined".to_owned(), short));
            row(
                "td",
                [title.to_owned(), record.batches.to_string(), record.rows.to_string()]
                    .into_iter()
                    .chain(values),
            )
        },
    );
    let head = row("th", ["", "at batch", "rows"].iter().chain(names).map(ToString::to_string));
    let is_sampled =
        summary.desc.model.as_ref().is_some_and(|model| model.negative_sampling.is_some());
    let note = "<p>Training leaves negatives out, so its rows have more clicks than the model rightly predicts. Judge calibration by the evaluation.</p>";
    format!(
        "<table>{head}{}</table>{}",
        lines.collect::<String>(),
        if is_sampled { note } else { "" }
    )
}

fn line(
    name: &str,
    class: &'static str,
    records: &[Record],
    over: RecordKind,
    value: impl Fn(&Record) -> Option<f64>,
) -> Line {
    let own = records.iter().filter(|record| record.over == over);
    Line {
        name: name.to_owned(),
        class,
        points: own.filter_map(|it| Some([it.batches as f64, value(it)?])).collect(),
    }
}

fn curves(name: &str, records: &[Record], best: Option<&Record>) -> String {
    let lines = [RecordKind::Window, RecordKind::Epoch, RecordKind::Eval]
        .map(|over| line(over.name(), over.name(), records, over, |it| it.get(name)));
    let best =
        line("best", "best", best.map_or(&[], std::slice::from_ref), RecordKind::Eval, |it| {
            it.get(name)
        });
    draw(name, "batches", lines.into_iter().chain([best]).collect())
}

fn calibration(Calibration { over, curves }: &Calibration) -> String {
    let chart = |(name, points): &(String, Vec<[f64; 2]>)| {
        let top = points.as_flattened().iter().copied().fold(0.0, f64::max);
        let ideal =
            Line { name: "ideal".to_owned(), class: "ideal", points: vec![[0.0; 2], [top; 2]] };
        let actual =
            Line { name: over.name().to_owned(), class: over.name(), points: points.clone() };
        draw(
            &format!("Share of positives ({name})"),
            "predicted, in bins of equally many rows",
            vec![ideal, actual],
        )
    };
    curves.iter().map(chart).collect()
}

fn throughput(records: &[Record]) -> String {
    draw(
        "Rows per second",
        "batches",
        vec![line("window", "window", records, RecordKind::Window, |it| it.rows_per_s)],
    )
}

fn pace(records: &[Record]) -> String {
    let chart = |title: &str, value: fn(&Record) -> Option<f64>| {
        draw(title, "batches", vec![line("window", "window", records, RecordKind::Window, value)])
    };
    chart("Staleness, in other batches' updates", |it| it.staleness)
        + &chart("Group size, in batches for each update of the layers", |it| it.group_size)
}

fn tables(records: &[Record]) -> String {
    let chart = |name: &String| {
        let of = |what: &str, class, count: fn(&TableSize) -> u64| {
            let mut line = line(what, class, records, RecordKind::Window, |it| {
                Some(count(it.tables.get(name)?) as f64)
            });
            let is_ever_used = line.points.iter().any(|[_, count]| *count > 0.0);
            line.points.retain(|_| is_ever_used);
            line
        };
        let lines = vec![
            of("ids", "window", |it| it.ids),
            of("waiting", "epoch", |it| it.waiting),
            of("evicted", "eval", |it| it.evicted),
        ];
        let bytes = records
            .iter()
            .rev()
            .find_map(|record| record.tables.get(name))
            .map_or(0, |size| size.bytes);
        draw(&format!("Table {name}, {}B", short(bytes as f64)), "batches", lines)
    };
    records
        .iter()
        .flat_map(|record| record.tables.keys())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(chart)
        .collect()
}

fn time(summary: &Summary<'_>) -> String {
    let shares = |mut parts: Vec<(&str, f64)>| {
        let total: f64 = parts.iter().map(|(_, seconds)| seconds).sum();
        parts.sort_by(|a, b| b.1.total_cmp(&a.1));
        let lines = parts.iter().take(SHOWN).filter(|(_, seconds)| *seconds > 0.0).map(|(name, seconds)| {
            let (name, share) = (escape(name), seconds / total);
            format!(r#"<tr><td>{name}</td><td>{seconds:.3} s</td><td>{:.1}%</td><td><meter value="{share:.3}"></meter></td></tr>"#, 100.0 * share)
        });
        format!("<table>{}</table>", lines.collect::<String>())
    };
    let steps = summary
        .profile
        .map(|profile| profile.entries().map(|(name, time)| (name, time.as_secs_f64())).collect());
    shares(summary.seconds.into())
        + &steps.map_or(
            "<p>With trainer.debug = true, training is broken down by op.</p>".to_owned(),
            |steps| format!("<p>Training, summed over the workers:</p>{}", shares(steps)),
        )
}

fn rows(Summary { desc, tally, sampled_out, .. }: &Summary<'_>) -> String {
    let list = |names: Vec<String>| {
        let more = names.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
        names.into_iter().take(SHOWN).chain(more).collect::<Vec<_>>().join(", ")
    };
    let mut lines = vec![
        (
            "Files".to_owned(),
            list(desc.dataset.files.iter().map(|file| file.display().to_string()).collect()),
        ),
        (
            "Slots".to_owned(),
            list(desc.dataset.slots.iter().map(|slot| slot.name.clone()).collect()),
        ),
    ];
    let counts = [
        ("Read", tally.read),
        ("Used", tally.used - sampled_out),
        ("Sampled out", *sampled_out),
        ("Skipped", tally.skipped()),
    ];
    lines.extend(counts.map(|(name, count)| (name.to_owned(), count.to_string())));
    lines.extend(
        tally
            .skipped_by_reason
            .iter()
            .map(|(reason, count)| (String::new(), format!("{count}: {reason}"))),
    );
    let lines = lines
        .iter()
        .map(|(name, text)| format!("<tr><th>{name}</th><td>{}</td></tr>", escape(text)));
    format!("<table>{}</table>", lines.collect::<String>())
}
