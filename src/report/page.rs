//! `report.html`: one file, with no script and nothing to fetch.

use std::collections::BTreeSet;
use std::path::Path;

use indexmap::IndexSet;
use oxteam_dataset::Tally;
use oxteam_engine::TableSize;
use oxteam_workers::Profile;

use super::chart::{Line, draw, escape, short};
use super::{Record, RecordKind};
use crate::config::{TrainerDesc, resolved_config};

/// Lists of files, slots and timings are cut off after this many entries.
const SHOWN: usize = 40;

/// The calibration curve of each metric that has one. A point is a bin of rows, with its mean
/// prediction and its share of positives.
pub(crate) struct Calibration {
    pub over: RecordKind,
    pub curves: Vec<(String, Vec<[f64; 2]>)>,
}

/// What the page shows besides the records.
pub(crate) struct Summary<'a> {
    pub desc: &'a TrainerDesc,
    /// How far the run has come.
    pub state: &'a str,
    pub best: Option<&'a Record>,
    pub calibration: Option<&'a Calibration>,
    /// The row counts of the epochs that have ended.
    pub tally: &'a Tally,
    pub sampled_out: u64,
    pub seconds: [(&'static str, f64); 3],
    pub profile: Option<&'a Profile>,
    pub warnings: &'a [String],
}

pub(super) fn render_page(summary: &Summary<'_>, records: &[Record]) -> String {
    // The newest record comes first, as it has the metrics in the present model's order.
    let names = records.iter().rev().flat_map(|record| record.metrics.keys()).map(String::as_str);
    let names: Vec<&str> =
        IndexSet::<_>::from_iter(["loss"].into_iter().chain(names)).into_iter().collect();
    let best = summary.best.or_else(|| lowest_loss(records));
    let charts = |charts: String| {
        if charts.is_empty() { charts } else { format!(r#"<div class="charts">{charts}</div>"#) }
    };
    let warning = |text: &String| format!(r#"<p class="warning">{}</p>"#, escape(text));
    let metrics = names.iter().map(|name| curves(name, records, best)).collect();
    let throughput = window_chart("Rows per second", records, |it| it.rows_per_s);
    let sections = [
        ("Warnings", summary.warnings.iter().map(warning).collect()),
        ("Results", results(summary, records, best, &names)),
        ("Loss and metrics", charts(metrics)),
        ("Calibration", charts(summary.calibration.map(calibration).unwrap_or_default())),
        ("Throughput and tables", charts(throughput + &tables(records))),
        ("Staleness and group size", charts(updates(records))),
        ("Where the time went", time(summary)),
        ("Rows", rows(summary)),
        ("Config", config(summary.desc)),
    ];
    let shown = sections.iter().filter(|(_, body)| !body.is_empty());
    let body: String = shown.map(|(title, body)| format!("<h2>{title}</h2>\n{body}\n")).collect();
    let folder = summary.desc.trainer.output.as_deref().and_then(Path::file_name);
    let state = escape(summary.state);
    document(&folder.unwrap_or_default().to_string_lossy(), &format!("<p>{state}</p>\n{body}"))
}

pub(crate) fn document(name: &str, body: &str) -> String {
    let (name, style) = (escape(name), include_str!("page.css"));
    format!(
        r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>oxteam: {name}</title><style>{style}</style>
<h1>oxteam: {name}</h1>{body}</html>
"#
    )
}

pub(crate) fn table_row(tag: &str, cells: impl IntoIterator<Item = String>) -> String {
    let cells: String =
        cells.into_iter().map(|cell| format!("<{tag}>{}</{tag}>", escape(&cell))).collect();
    format!("<tr>{cells}</tr>")
}

/// The evaluation with the lowest loss, if there are several to choose from.
fn lowest_loss(records: &[Record]) -> Option<&Record> {
    let evaluations = records.iter().filter(|record| record.over == RecordKind::Eval);
    let losses: Vec<_> = evaluations.filter_map(|it| Some((it.get("loss")?, it))).collect();
    let (_, lowest) = losses.iter().min_by(|a, b| a.0.total_cmp(&b.0))?;
    (losses.len() > 1).then_some(lowest)
}

fn config(desc: &TrainerDesc) -> String {
    let text = resolved_config(desc).unwrap_or_else(|error| error.to_string());
    let without_first_line = text.split_once('\n').map_or(&text[..], |(_, rest)| rest);
    format!("<pre>{}</pre>", escape(without_first_line.trim()))
}

fn results(
    summary: &Summary<'_>,
    records: &[Record],
    best: Option<&Record>,
    names: &[&str],
) -> String {
    let last = |over: RecordKind| records.iter().rfind(|record| record.over == over);
    let saved = if summary.best.is_some() { " (saved)" } else { "" };
    let shown = [
        ("Training, last window", last(RecordKind::Window)),
        ("Training, last epoch", last(RecordKind::Epoch)),
        ("Evaluation, last", last(RecordKind::Eval)),
        (&format!("Evaluation, best{saved}"), best),
    ];
    let mut rows =
        table_row("th", ["", "at batch", "rows"].iter().chain(names).map(ToString::to_string));
    for (title, record) in shown {
        let Some(record) = record else { continue };
        let place = [title.to_owned(), record.batches.to_string(), record.rows.to_string()];
        let value = |name: &&str| record.get(name).map_or("undefined".to_owned(), short);
        rows += &table_row("td", place.into_iter().chain(names.iter().map(value)));
    }
    let is_sampled = summary.desc.model.as_ref().is_some_and(|it| it.negative_sampling.is_some());
    let note = "<p>Training leaves negatives out, so its rows have more clicks than the model rightly predicts. Judge calibration by the evaluation.</p>";
    format!("<table>{rows}</table>{}", if is_sampled { note } else { "" })
}

/// The `value` of each record of one kind, as points over the batches.
fn points(
    records: &[Record],
    over: RecordKind,
    value: &dyn Fn(&Record) -> Option<f64>,
) -> Vec<[f64; 2]> {
    let own = records.iter().filter(|record| record.over == over);
    own.filter_map(|it| Some([it.batches as f64, value(it)?])).collect()
}

/// A line whose legend is the name of its style.
fn line(name: &'static str, points: Vec<[f64; 2]>) -> Line<'static> {
    Line { name, class: name, points }
}

fn curves(name: &str, records: &[Record], best: Option<&Record>) -> String {
    let value = &|record: &Record| record.get(name);
    let kinds = [RecordKind::Window, RecordKind::Epoch, RecordKind::Eval];
    let mut lines = Vec::from(kinds.map(|over| line(over.name(), points(records, over, value))));
    let best = best.map_or(&[][..], std::slice::from_ref);
    lines.push(line("best", points(best, RecordKind::Eval, value)));
    draw(name, "batches", lines)
}

fn calibration(Calibration { over, curves }: &Calibration) -> String {
    let chart = |(name, points): &(String, Vec<[f64; 2]>)| {
        let top = points.as_flattened().iter().copied().fold(0.0, f64::max);
        let lines =
            vec![line("ideal", vec![[0.0; 2], [top; 2]]), line(over.name(), points.clone())];
        let title = format!("Share of positives ({name})");
        draw(&title, "predicted, in bins of equally many rows", lines)
    };
    curves.iter().map(chart).collect()
}

fn window_chart(title: &str, records: &[Record], value: fn(&Record) -> Option<f64>) -> String {
    draw(title, "batches", vec![line("window", points(records, RecordKind::Window, &value))])
}

fn updates(records: &[Record]) -> String {
    let group_size = "Group size, in batches for each update of the layers";
    window_chart("Staleness, in other batches' updates", records, |it| it.staleness)
        + &window_chart(group_size, records, |it| it.group_size)
}

fn tables(records: &[Record]) -> String {
    let chart = |table: &String| {
        let of = |name, class, count: fn(&TableSize) -> u64| {
            let value = |record: &Record| Some(count(record.tables.get(table)?) as f64);
            Line { name, class, points: points(records, RecordKind::Window, &value) }
        };
        let mut lines = vec![
            of("ids", "window", |it| it.ids),
            of("waiting", "epoch", |it| it.waiting),
            of("evicted", "eval", |it| it.evicted),
        ];
        lines.retain(|line| line.points.iter().any(|[_, count]| *count > 0.0));
        let newest = records.iter().rev().find_map(|record| record.tables.get(table));
        let bytes = short(newest.map_or(0, |size| size.bytes) as f64);
        draw(&format!("Table {table}, {bytes}B"), "batches", lines)
    };
    let names: BTreeSet<_> = records.iter().flat_map(|record| record.tables.keys()).collect();
    names.into_iter().map(chart).collect()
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
    let by_op = match summary.profile {
        Some(profile) => {
            let ops = profile.entries().map(|(name, time)| (name, time.as_secs_f64()));
            format!("<p>Training, summed over the workers:</p>{}", shares(ops.collect()))
        }
        None => "<p>With trainer.debug = true, training is broken down by op.</p>".to_owned(),
    };
    shares(summary.seconds.into()) + &by_op
}

fn rows(Summary { desc, tally, sampled_out, .. }: &Summary<'_>) -> String {
    let list = |names: Vec<String>| {
        let more = names.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
        names.into_iter().take(SHOWN).chain(more).collect::<Vec<_>>().join(", ")
    };
    let files = desc.dataset.files.iter().map(|file| file.display().to_string());
    let mut lines = vec![
        (
            "Files",
            if files.len() == 0 {
                "none; the rows came from memory".to_owned()
            } else {
                list(files.collect())
            },
        ),
        ("Slots", list(desc.dataset.slots.iter().map(|slot| slot.name.clone()).collect())),
        ("Read", tally.read.to_string()),
        ("Used", (tally.used - sampled_out).to_string()),
        ("Sampled out", sampled_out.to_string()),
        ("Skipped", tally.skipped().to_string()),
    ];
    for (reason, count) in &tally.skipped_by_reason {
        lines.push(("", format!("{count}: {reason}")));
    }
    lines.extend(tally.joins.iter().map(|counts| ("Join", counts.to_string())));
    let row = |(name, text): (&str, String)| {
        format!("<tr><th>{name}</th><td>{}</td></tr>", escape(&text))
    };
    format!("<table>{}</table>", lines.into_iter().map(row).collect::<String>())
}
