//! Runs the commands of docs/tutorial.md, and compares their output with what the page shows.
//!
//! Each `sh` block of the page is followed by a `text` block with its output. The order of the
//! lines is not compared, because slots of about equal importance can change places.

use crate::support::*;

/// Stands for lines, or a part of a line, that the page leaves out.
const GAP: &str = "...";

#[test]
fn the_tutorial_prints_what_it_shows() {
    let page = std::fs::read_to_string(repository("docs/tutorial.md")).unwrap();
    let blocks: Vec<&str> = page.split("```").skip(1).step_by(2).collect();
    assert!(!blocks.is_empty());
    let folder = Folder::new();
    for pair in blocks.chunks(2) {
        let commands = pair[0].strip_prefix("sh\n").expect("a block of commands");
        let shown = pair[1].strip_prefix("text\n").expect("a block of output");
        let script = format!("set -e; exec 2>&1; oxteam() {{ \"$0\" \"$@\"; }}\n{commands}");
        let outcome = folder.shell(&script);
        let context = format!("{commands}\nprinted:\n{}", outcome.printed());

        let mut printed: Vec<&str> = outcome.printed().lines().collect();
        for line in shown.lines().filter(|line| *line != GAP) {
            let Some(place) = printed.iter().position(|found| is_same_line(line, found)) else {
                panic!("no line is like {line:?}, when\n{context}");
            };
            printed.remove(place);
        }
        let has_gap = shown.lines().any(|line| line == GAP);
        for line in printed {
            let may_be_left_out = has_gap && !line.starts_with("warning");
            assert!(may_be_left_out, "the page lacks {line:?}, when\n{context}");
        }
    }
}

fn is_same_line(shown: &str, printed: &str) -> bool {
    if let Some((start, end)) = shown.split_once(GAP) {
        return printed.starts_with(start) && printed.ends_with(end);
    }
    let (shown, printed) = (words_without_timings(shown), words_without_timings(printed));
    let labels = [""].into_iter().chain(shown.iter().copied());
    shown.len() == printed.len()
        && shown.iter().zip(printed).zip(labels).all(|((a, b), label)| is_same_word(a, b, label))
}

/// Drops the figures of `in 0.20 s` and `(455,700 rows/s)`.
fn words_without_timings(line: &str) -> Vec<&str> {
    let line = match line.rsplit_once('(') {
        Some((start, speed)) if speed.ends_with("rows/s)") => start,
        _ => line,
    };
    let mut words = Vec::new();
    for word in line.split([' ', '\t', ',', ':', ';']).filter(|word| !word.is_empty()) {
        if word == "s" {
            words.pop();
        }
        words.push(word);
    }
    words
}

/// Counts must be equal. Fractions vary with the number of Hogwild workers and their timing: the
/// loss and the AUC hardly at all, and single predictions and the calibration by a few percent.
/// `label` is the word before.
fn is_same_word(shown: &str, printed: &str, label: &str) -> bool {
    let relative = if ["loss", "auc"].contains(&label) { 0.0 } else { 0.1 };
    match (shown.parse::<f64>(), printed.parse::<f64>()) {
        (Ok(a), Ok(b)) if shown.contains('.') => (a - b).abs() <= 0.005 + relative * a.abs(),
        _ => shown == printed,
    }
}
