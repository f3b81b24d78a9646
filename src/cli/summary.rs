//! The summary that `oxteam train` and `oxteam infer` print at their end.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use indicatif::HumanCount;
use oxteam::lifecycle::Mode;
use oxteam::{Metrics, Report, TrainerDesc};

/// How much of a dump the summary shows.
const PREVIEW_LINES: usize = 3;
const PREVIEW_COLUMNS: usize = 96;

pub fn summarize(report: &Report, desc: &TrainerDesc, mode: Mode) -> String {
    let Report { rows_read: read, rows_used: used, rows_skipped: skipped, seconds, .. } = report;
    let counts = format!("{read} read, {used} used, {skipped} skipped");
    let rate = HumanCount(report.rows_per_s as u64);
    let mut lines = vec![format!("rows   {counts} in {seconds:.2} s ({rate} rows/s)")];
    for (reason, count) in &report.skipped_by_reason {
        lines.push(format!("       {count} skipped: {reason}"));
    }
    lines.extend(report.joins.iter().filter(|it| it.missing > 0).map(|it| format!("       {it}")));
    if let Some(path) = &report.rejects_path {
        lines.push(format!("       bad rows are in {}", path.display()));
    }
    if report.rows_sampled_out > 0 {
        lines.push(format!("       {} negatives were sampled out", report.rows_sampled_out));
    }
    let command = if mode == Mode::Train { "train" } else { "infer" };
    lines.push(format!("{command}  {}", report.train));
    lines.extend(report.eval.iter().map(|eval| format!("eval   {eval}")));
    let stopped = if report.stopped_early { "; training stopped early" } else { "" };
    lines.extend(report.best.iter().map(|best| format!("best   {best}{stopped}")));
    lines.extend(report.test.iter().map(|test| format!("test   {test}; each user's last item")));
    let latest = report.test.as_ref().or(report.eval.as_ref());
    lines.extend(
        latest
            .and_then(Metrics::of_most_popular)
            .map(|it| format!("       the most popular items on those {it}")),
    );
    lines.extend(report.page_path.iter().map(|path| format!("report {}", path.display())));
    lines.extend(report.model_path.iter().map(|path| format!("model  {}", path.display())));
    lines.extend(report.checkpoint_path.iter().map(|path| format!("state  {}", path.display())));
    if let (Some(path), Some(dump)) = (&report.dump_path, &desc.dump) {
        lines.push(format!("dump   {} lines in {}", report.dump_lines, path.display()));
        if dump.converter.is_none() && !dump.append && desc.trainer.mpi_size.is_none() {
            lines.extend(preview(path).into_iter().flatten().map(|line| format!("       {line}")));
        }
    }
    lines.join("\n")
}

/// The start of the dump's first file.
fn preview(folder: &Path) -> Option<Vec<String>> {
    let entries = folder.read_dir().ok()?.flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let first = names.filter(|name| name.starts_with("part-") && name.ends_with("-00000")).min()?;
    let path = Some(folder.join(first)).filter(|path| path.is_file())?;
    let lines = BufReader::new(File::open(path).ok()?.take(1 << 16)).lines();
    let shorten = |line: String| {
        let printable = |c: char| if c.is_control() && c != '\t' { '?' } else { c };
        let shown: String = line.chars().take(PREVIEW_COLUMNS).map(printable).collect();
        shown + if line.chars().count() > PREVIEW_COLUMNS { "..." } else { "" }
    };
    Some(lines.map_while(Result::ok).take(PREVIEW_LINES).map(shorten).collect())
}
