//! How well a column predicts the label.

use std::collections::HashMap;
use std::hash::Hash;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Task;
use crate::detect::ColumnSample;
use crate::text::parse_float;

const PARTNERS: usize = 3;
/// A group must have this many rows, or be expected to, before its labels mean anything.
const ENOUGH: usize = 20;
const QUANTILES: usize = 64;

/// A column that others may interact with, as a hash of each row's values.
pub(super) struct Partner<'a> {
    pub heading: &'a str,
    pub keys: Vec<u64>,
}

/// The few columns with the most distinct values, among those whose values repeat often.
pub(super) fn partners<'a>(columns: impl Iterator<Item = &'a ColumnSample>) -> Vec<Partner<'a>> {
    let mut best: Vec<(usize, Partner<'a>)> = Vec::new();
    for column in columns {
        let keys = keys(column);
        let distinct = groups(keys.iter().map(|key| (*key, 0.0))).len();
        if distinct > 1 && distinct * ENOUGH * ENOUGH <= keys.len() {
            best.push((distinct, Partner { heading: &column.heading, keys }));
            best.sort_by_key(|(distinct, _)| std::cmp::Reverse(*distinct));
            best.truncate(PARTNERS);
        }
    }
    best.into_iter().map(|(_, partner)| partner).collect()
}

fn keys(column: &ColumnSample) -> Vec<u64> {
    column.rows().map(|row| row.fold(0, |hash, text| xxh3_64_with_seed(text, hash))).collect()
}

/// For each key, the number of its rows and the sum of their labels.
fn groups<K: Hash + Eq>(rows: impl Iterator<Item = (K, f32)>) -> HashMap<K, (f64, f64)> {
    let mut groups = HashMap::new();
    for (key, label) in rows {
        let (count, sum) = groups.entry(key).or_insert((0.0, 0.0));
        (*count, *sum) = (*count + 1.0, *sum + f64::from(label));
    }
    groups
}

/// The share of the labels' variance that leave-one-out target encoding explains, with the best of
/// a few amounts of smoothing.
fn explained<K: Hash + Eq + Copy>(rows: &[(K, f32)]) -> f64 {
    let mean = rows.iter().map(|(_, label)| f64::from(*label)).sum::<f64>() / rows.len() as f64;
    let groups = groups(rows.iter().copied());
    let centred = |(key, label): &(K, f32)| {
        let (count, sum) = groups[key];
        (f64::from(*label) - mean, count - 1.0, sum - count * mean)
    };
    let rows: Vec<(f64, f64, f64)> = rows.iter().map(centred).collect();
    let error = |shrinkage: f64| -> f64 {
        rows.iter().map(|(y, others, sum)| (y - (sum - y) / (others + shrinkage)).powi(2)).sum()
    };
    let least = [3.0, 15.0, 75.0].map(error).into_iter().fold(f64::INFINITY, f64::min);
    (1.0 - least / error(f64::INFINITY)).max(0.0)
}

/// Roughly the log-likelihood that predicting by key gains over predicting the mean.
pub(super) fn evidence<K: Hash + Eq + Copy>(rows: impl Iterator<Item = (K, f32)>) -> f64 {
    let rows: Vec<(K, f32)> = rows.collect();
    0.5 * rows.len() as f64 * explained(&rows)
}

/// Describes how the column leaks the label, if it does.
pub(super) fn leak(column: &ColumnSample, targets: &[Option<f32>], task: Task) -> Option<String> {
    let judge = |keys: Vec<u64>| {
        let labelled = keys.into_iter().zip(targets);
        let rows = Vec::from_iter(labelled.filter_map(|(key, label)| Some((key, (*label)?))));
        if rows.len() >= 5 * ENOUGH && explained(&rows) > 0.9 {
            return Some("it all but fixes the label".to_owned());
        }
        let (label, share) = if task == Task::Binary { certain_class(&rows) } else { None }?;
        Some(format!(
            "some of its values come only with the label {label}, in {:.0}% of the rows that have that label",
            100.0 * share
        ))
    };
    judge(keys(column)).or_else(|| judge(quantiles(column)?))
}

/// A label that often comes in groups with no other label, and the share of its rows that do.
fn certain_class(rows: &[(u64, f32)]) -> Option<(u8, f64)> {
    let groups = groups(rows.iter().copied());
    let rate = groups.values().map(|(_, sum)| sum).sum::<f64>() / rows.len() as f64;
    [(0, 1.0 - rate), (1, rate)].into_iter().find_map(|(label, usual)| {
        let is_certain = |(count, sum): &&(f64, f64)| {
            *sum == count * f64::from(label) && count * (1.0 - usual) >= ENOUGH as f64
        };
        let certain: f64 = groups.values().filter(is_certain).map(|(count, _)| count).sum();
        let share = certain / (usual * rows.len() as f64);
        (share >= if usual < 0.5 { 0.25 } else { 0.5 }).then_some((label, share))
    })
}

/// Each row's quantile, if the column has numbers. Rows without a number share one key.
fn quantiles(column: &ColumnSample) -> Option<Vec<u64>> {
    let numbers: Vec<Option<f32>> = column.rows().map(|mut row| parse_float(row.next()?)).collect();
    let mut sorted: Vec<f32> = numbers.iter().flatten().copied().collect();
    sorted.sort_by(f32::total_cmp);
    let place = |x: f32| sorted.partition_point(|other| *other < x) * QUANTILES / sorted.len();
    let keys = numbers.iter().map(|x| x.map_or(u64::MAX, |x| place(x) as u64));
    (!sorted.is_empty()).then(|| keys.collect())
}
