//! Pairing up the lines of both dumps that share a key, such as an ins_id.

use std::cmp::Ordering;
use std::collections::VecDeque;

use oxteam_base::{Error, Result};

use super::compare::{Mismatch, is_same, mismatch, order, values};
use super::sorted::Record;
use crate::read::{DumpLine, Place};

/// How many comparisons the pairing of one key may take, on top of 64 for each line.
const PAIRING_BUDGET: usize = 20_000_000;

/// A line without a partner, and the line that is most like it.
pub(super) struct Unmatched {
    pub places: [Place; 2],
    pub mismatch: Mismatch,
}

/// Finds a partner on the second side for each of the lowest `count` lines of the first side, and
/// removes the pairs. Both sides have equally many lines.
pub(super) fn pair_up(
    sides: &mut [Vec<Record>; 2],
    count: usize,
    tolerance: f64,
) -> Result<Option<Unmatched>> {
    if sides[0].iter().zip(&sides[1]).all(|(a, b)| a.text() == b.text()) {
        sides.iter_mut().for_each(|lines| _ = lines.drain(..count));
        return Ok(None);
    }
    let [a, b] = sides.each_mut().map(|records| {
        let mut lines = records
            .drain(..)
            .map(|record| Ok((DumpLine::parse_unambiguously(record.text())?, record)))
            .collect::<Result<Vec<_>>>()?;
        lines.sort_by(|a, b| order(&a.0, &b.0));
        Ok::<_, Error>(lines)
    });
    let (a, b) = (a?, b?);
    let mut pairing = Pairing {
        matches: |left: usize, right: usize| is_same(&a[left].0, &b[right].0, tolerance),
        free: (0..b.len()).collect(),
        partners: vec![None; b.len()],
        budget: PAIRING_BUDGET + 64 * a.len(),
    };
    let Some(left) = (0..count).find(|left| !pairing.pair(*left, tolerance > 0.0)) else {
        let is_free = pairing.partners.into_iter().map(|partner| partner.is_none());
        sides[0].extend(a.into_iter().skip(count).map(|(_, record)| record));
        sides[1].extend(b.into_iter().zip(is_free).filter_map(|(it, free)| free.then_some(it.1)));
        return Ok(None);
    };
    let distance = |right: &usize| {
        let gaps = values(&a[left].0)
            .zip(values(&b[*right].0))
            .map(|(a, b)| (a.as_float() - b.as_float()).abs());
        gaps.filter(|gap| *gap > tolerance)
            .fold((0, 0.0), |(count, sum), gap| (count + 1, sum + gap))
    };
    let differing = pairing.free.iter().filter(|right| !(pairing.matches)(left, **right));
    let nearest =
        differing.min_by(|x, y| distance(x).partial_cmp(&distance(y)).unwrap_or(Ordering::Equal));
    let too_alike =
        || Error::data("the lines are too alike to be paired up; dump them with an ins_id");
    let (line, other) = (&a[left], &b[*nearest.ok_or_else(too_alike)?]);
    let mismatch = mismatch(&line.0, &other.0, tolerance).ok_or_else(too_alike)?;
    Ok(Some(Unmatched { places: [line.1.place(), other.1.place()], mismatch }))
}

/// A bipartite matching of left lines with right lines. As both sides are sorted, nearly every line
/// matches the first free one.
struct Pairing<F> {
    matches: F,
    free: VecDeque<usize>,
    /// For each right line, the left line that it is paired with.
    partners: Vec<Option<usize>>,
    budget: usize,
}

impl<F: Fn(usize, usize) -> bool> Pairing<F> {
    /// Finds a partner for `left`. With `exchanges`, it searches breadth first for an augmenting
    /// path, along which paired lines change their partners.
    fn pair(&mut self, left: usize, exchanges: bool) -> bool {
        // The left lines to visit, each with its partner and the index of the line that wants that.
        let mut queue = vec![(left, None::<(usize, usize)>)];
        let (mut next, mut taken) = (0, None::<Vec<usize>>);
        while next < queue.len() && self.budget > 0 {
            let (line, _) = queue[next];
            let found = self.free.iter().position(|right| (self.matches)(line, *right));
            self.budget = self.budget.saturating_sub(found.unwrap_or(self.free.len()));
            if let Some(right) = found.and_then(|place| self.free.remove(place)) {
                let mut step = Some((right, next));
                while let Some((right, index)) = step {
                    self.partners[right] = Some(queue[index].0);
                    step = queue[index].1;
                }
                return true;
            }
            let is_taken = |right: &usize| exchanges && self.partners[*right].is_some();
            let taken =
                taken.get_or_insert_with(|| (0..self.partners.len()).filter(is_taken).collect());
            self.budget = self.budget.saturating_sub(taken.len());
            for right in taken.extract_if(.., |right| (self.matches)(line, *right)) {
                queue.extend(self.partners[right].map(|holder| (holder, Some((right, next)))));
            }
            next += 1;
        }
        false
    }
}
