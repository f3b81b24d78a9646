//! Checking parsed values against what the model requires, such as labels from 0 to 1.

use oxteam_base::{Batch, Dtype, Rule, Slot, Tensor};

use crate::error::RowError;
use crate::schema::Schema;

impl Schema {
    /// The rules that some row of the batch breaks.
    pub(crate) fn broken_rules(&self, batch: &Batch) -> Vec<&(usize, Rule)> {
        let is_satisfied = |rule: &Rule, column: &Tensor| match rule {
            Rule::AsManyAs(other) => column.offsets() == batch.columns[*other].offsets(),
            _ => satisfies(rule, column.floats(), column.ids()),
        };
        self.rules
            .iter()
            .filter(|(slot, rule)| !is_satisfied(rule, &batch.columns[*slot]))
            .collect()
    }

    /// The error for the first of the `broken` rules that this row breaks.
    pub(crate) fn describe_violation(
        &self,
        broken: &[&(usize, Rule)],
        batch: &Batch,
        row: usize,
    ) -> Option<RowError> {
        broken.iter().find_map(|(slot, rule)| {
            let found = match *rule {
                Rule::AsManyAs(other) => {
                    let [own, wanted] =
                        [*slot, other].map(|it| batch.columns[it].row_range(row).len());
                    (own != wanted).then(|| format!("{own} for {wanted}"))
                }
                _ => first_violation(rule, &batch.columns[*slot], row),
            }?;
            let (name, (expected, hint)) =
                (&self.slots()[*slot].name, describe(rule, self.slots()));
            let hint = if found == "NaN" { "a `default` would stand in for it" } else { hint };
            Some(RowError::new(format!("slot `{name}`: expected {expected}"), found).hint(hint))
        })
    }
}

/// Whether all values satisfy the rule. The loops never stop early, so that they vectorise.
fn satisfies(rule: &Rule, floats: &[f32], ids: &[u64]) -> bool {
    fn all<T: Copy>(values: &[T], good: impl Fn(T) -> bool) -> bool {
        values.iter().fold(true, |all, value| all & good(*value))
    }
    // SSE2 cannot compare 64-bit integers, so this tests sign bits. If it fails, ids are compared.
    let below_by_sign = |limit: u64| {
        let last = limit.wrapping_sub(1);
        ids.iter().fold(last, |signs, id| signs | id | last.wrapping_sub(*id)) >> 63 == 0
    };
    match *rule {
        Rule::AsManyAs(_) => true,
        Rule::Finite => all(floats, f32::is_finite),
        Rule::Weight => all(floats, |x| (0.0..=f32::MAX).contains(&x)),
        Rule::Probability => all(floats, |x| (0.0..=1.0).contains(&x)) && all(ids, |id| id <= 1),
        Rule::Class(limit) | Rule::TableRow(_, limit) => {
            all(floats, |x| x >= 0.0 && x < limit as f32 && x.fract() == 0.0)
                && (below_by_sign(limit) || all(ids, |id| id < limit))
        }
    }
}

/// The row's first value that breaks the rule.
fn first_violation(rule: &Rule, column: &Tensor, row: usize) -> Option<String> {
    let range = column.row_range(row);
    if column.dtype() == Dtype::F32 {
        column.floats()[range].iter().find(|x| !satisfies(rule, &[**x], &[])).map(f32::to_string)
    } else {
        column.ids()[range].iter().find(|id| !satisfies(rule, &[], &[**id])).map(u64::to_string)
    }
}

/// What a rule expects, and a hint.
fn describe(rule: &Rule, slots: &[Slot]) -> (String, &'static str) {
    match rule {
        Rule::AsManyAs(other) => (
            format!("a value for each of `{}`", slots[*other].name),
            "a `default` would stand in for a missing one",
        ),
        Rule::Finite => ("a finite number".to_owned(), ""),
        Rule::Weight => ("a finite weight, 0 or more".to_owned(), ""),
        Rule::Probability => ("a label from 0 to 1".to_owned(), ""),
        Rule::Class(classes) => (format!("a class from 0 to {}", classes - 1), ""),
        Rule::TableRow(table, rows) => (
            format!("an id below {rows}, the rows of table `{table}`"),
            "a table without `rows` takes any id",
        ),
    }
}
