//! What kind of label a column holds.

use std::collections::BTreeMap;

use oxteam_base::{Error, Result};

use super::column::InferredSlot;
use super::unnamed;
use super::values::mean_and_spread;
use crate::detect::ColumnSample;
use crate::schema::SlotType;
use crate::text::{is_missing, label_core, parse_float, parse_label};

const MAX_CLASSES: usize = 100;

/// What a model is to predict.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// Yes or no.
    Binary,
    /// One of so many classes, numbered from 0.
    Classes(usize),
    /// A number.
    Regression {
        /// The mean of the labels.
        mean: f32,
        /// Their standard deviation.
        spread: f32,
    },
}

/// The label's slot and task, and each row's label as a number, where it has one.
pub(super) fn describe(
    column: &ColumnSample,
    positive: &[String],
) -> Result<(InferredSlot, Task, Vec<Option<f32>>)> {
    let refuse = |problem: String| {
        Err(Error::data(format!("the label column `{}` {problem}", column.heading)))
    };
    if 2 * column.rows().filter(|values| values.len() > 1).count() > column.rows().len() {
        return refuse("has several values in a row; is it the right column?".to_owned());
    }
    // `none` means a missing label only where it is rare.
    let is_mark = |text: &[u8]| is_missing(text) && !text.is_empty();
    let marks_are_labels =
        20 * column.rows().flatten().filter(|text| is_mark(text)).count() > column.rows().len();
    let is_label = |text: &&[u8]| {
        !is_missing(text) || (marks_are_labels && text.eq_ignore_ascii_case(b"none"))
    };
    let texts: Vec<Option<&[u8]>> =
        column.rows().map(|mut values| values.next().filter(is_label)).collect();
    // Each class's count and first spelling. Texts that training treats alike are one class.
    let mut classes: BTreeMap<Vec<u8>, (usize, String)> = BTreeMap::new();
    let key = |text: &[u8]| label_core(text).to_ascii_lowercase();
    for text in texts.iter().flatten() {
        let unseen = || (0, String::from_utf8_lossy(text).into_owned());
        classes.entry(key(text)).or_insert_with(unseen).0 += 1;
    }
    let mut classes: Vec<(usize, String)> = classes.into_values().collect();
    classes.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    let present = texts.iter().flatten().count();
    let read = |read: &dyn Fn(&[u8]) -> Option<f32>| -> Vec<Option<f32>> {
        texts.iter().map(|text| read((*text)?)).collect()
    };
    let known = |labels: &[Option<f32>]| labels.iter().flatten().count();
    let (answers, numbers) =
        (read(&parse_label), read(&|text| parse_float(text).filter(|x| x.is_finite())));
    // A few stray texts are bad rows, not classes. Among numbers just one may be, such as a total.
    let strays = if known(&numbers) == present { 0 } else { present / 100 };
    let nearly =
        |count: usize| count > 0 && present - count <= strays.max(usize::from(present >= 20));
    let has = |x: f32| numbers.contains(&Some(x));

    let mut slot = unnamed(SlotType::Label);
    let labels = match &classes[..] {
        [] => return refuse("is empty; is it the right column?".to_owned()),
        _ if !positive.is_empty() => {
            let keys: Vec<_> = positive.iter().map(|text| key(text.as_bytes())).collect();
            slot.positive = positive.to_vec();
            if marks_are_labels {
                let others =
                    classes.iter().filter(|(_, text)| !keys.contains(&key(text.as_bytes())));
                slot.negative = others.map(|(_, text)| text.clone()).collect();
            }
            let labels = read(&|text| Some(keys.contains(&key(text)).into()));
            if !labels.contains(&Some(1.0)) {
                tracing::warn!(
                    "no label in the first rows is one of --positive; they are mostly {:?}",
                    classes[0].1
                );
            }
            labels
        }
        _ if nearly(known(&answers)) && !(has(-1.0) && has(0.0) && has(1.0)) => answers,
        [(often, common), (seldom, rare), ..] if nearly(often + seldom) => {
            let is_verbatim = |class: &&String| texts.contains(&Some(class.as_bytes()));
            if let Some(class) = [common, rare].into_iter().find(|class| !is_verbatim(class)) {
                return refuse(format!(
                    "has the text {class:?}, which is not UTF-8; save the file as UTF-8"
                ));
            }
            let [yes, no] =
                if is_yes_beside(common, rare) { [common, rare] } else { [rare, common] };
            tracing::info!(
                "the label {yes:?} counts as 1, and {no:?} as 0; --positive chooses otherwise"
            );
            (slot.positive, slot.negative) = (vec![yes.clone()], vec![no.clone()]);
            let keys = [no, yes].map(|class| key(class.as_bytes()));
            read(&|text| keys.iter().position(|it| *it == key(text)).map(|label| label as f32))
        }
        [_, _, ..] if nearly(known(&numbers)) => return Ok(numeric(numbers, classes.len())),
        _ => {
            let shown: Vec<&str> = classes.iter().take(5).map(|(_, text)| text.as_str()).collect();
            return refuse(format!(
                "has {} different text(s), such as {shown:?}; check --label, or say which mean 1 with --positive",
                classes.len()
            ));
        }
    };
    let share = labels.iter().flatten().sum::<f32>() / known(&labels) as f32;
    if share == 0.0 || share == 1.0 {
        tracing::warn!(
            "the label is {share} in all of the first {present} rows; is `{}` the right column?",
            column.heading
        );
    }
    Ok((
        InferredSlot::new(slot, format!("1 in {:.1}% of the rows", 100.0 * share)),
        Task::Binary,
        labels,
    ))
}

/// Whether the meaning of the two texts says that `yes` is the positive class.
fn is_yes_beside(yes: &str, no: &str) -> bool {
    const PAIRS: &str = "y/n t/f on/off pos/neg positive/negative p/n +/- success/failure pass/fail \
        like/dislike ja/nein j/n oui/non si/no sí/no sim/não да/нет 是/否";
    if let (Some(yes), Some(no)) = (parse_float(yes.as_bytes()), parse_float(no.as_bytes())) {
        return yes > no;
    }
    let (yes, no) = (yes.to_lowercase(), no.to_lowercase());
    let negation = no.strip_suffix(&yes).map(|start| start.trim_end_matches([' ', '_', '-']));
    PAIRS.split_whitespace().any(|pair| pair.split_once('/') == Some((&yes, &no)))
        || negation.is_some_and(|start| ["no", "not", "non", "un"].contains(&start))
}

fn numeric(numbers: Vec<Option<f32>>, distinct: usize) -> (InferredSlot, Task, Vec<Option<f32>>) {
    let values: Vec<f64> = numbers.iter().flatten().map(|x| f64::from(*x)).collect();
    let classes = values.iter().fold(0.0, |most: f64, x| most.max(*x)) as usize + 1;
    // Classes are numbered from 0 without gaps. Ratings and counts are taken as numbers.
    let is_class = |x: &f64| *x >= 0.0 && x.fract() == 0.0;
    let (task, note) = if values.iter().all(is_class)
        && values.contains(&0.0)
        && classes <= MAX_CLASSES
        && distinct == classes
    {
        (Task::Classes(classes), format!("a class from 0 to {}", classes - 1))
    } else {
        let (mean, spread) = mean_and_spread(&values);
        (Task::Regression { mean, spread }, format!("a number to predict, {mean} on average"))
    };
    tracing::info!("the label is taken as {note}; --positive makes it a yes or no");
    (InferredSlot::new(unnamed(SlotType::Float), note), task, numbers)
}
