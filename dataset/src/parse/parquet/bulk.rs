//! Converting a slot's values for many consecutive rows at once.

use std::ops::Range;

use oxteam_base::Tensor;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::column::{Column, Values};
use super::dictionary::NO_ID;
use crate::schema::{Field, Kind, MAX_VALUES, plain_category};

/// Appends the rows if they have no null, the right number of values, and only values that need no
/// second look. Otherwise it appends nothing, and returns false.
pub(super) fn append(
    field: &Field,
    columns: &[Column],
    rows: Range<usize>,
    to: &mut Tensor,
) -> bool {
    let (Some(first), true) = (columns.first(), field.is_plain()) else { return false };
    let starts = first.starts().get(rows.start..=rows.end);
    let least = usize::from(field.has_default());
    let counts = field.width.map_or(least..=MAX_VALUES, |width| width..=width);
    let has_shape = match starts {
        Some(starts) => {
            let fits = |pair: &[u32]| counts.contains(&((pair[1] - pair[0]) as usize));
            columns.len() == 1 && starts.windows(2).fold(true, |all, pair| all & fits(pair))
        }
        None => counts.contains(&columns.len()) && !columns.iter().any(Column::is_list),
    };
    let items =
        starts.map_or(rows.clone(), |starts| starts[0] as usize..starts[rows.len()] as usize);
    let before = to.ids().len() + to.floats().len();
    let is_done = has_shape
        && match field.kind {
            Kind::Float => interleave(to.floats_mut(), columns, items, floats),
            Kind::Id | Kind::Category { .. } => {
                interleave(to.ids_mut(), columns, items, |column, items, to| {
                    ids(field, column, items, to)
                })
            }
            _ => false,
        };
    if is_done && field.width.is_none() {
        let (offsets, before) = (to.offsets_mut(), before as u32);
        match starts {
            Some(starts) => offsets.extend(starts[1..].iter().map(|end| end - starts[0] + before)),
            None => {
                offsets.extend((1..=rows.len()).map(|row| before + (row * columns.len()) as u32))
            }
        }
    }
    is_done
}

/// Appends the items of the columns, taking one from each in turn. `convert` fills a slice with a
/// column's, and says whether it could.
fn interleave<T: Copy + Default>(
    to: &mut Vec<T>,
    columns: &[Column],
    items: Range<usize>,
    convert: impl Fn(&Column, Range<usize>, &mut [T]) -> bool,
) -> bool {
    let (start, len) = (to.len(), items.len() * columns.len());
    let is_done = if let [column] = columns {
        to.resize(start + len, T::default());
        convert(column, items, &mut to[start..])
    } else {
        to.resize(start + len + items.len(), T::default());
        let (all, one) = to[start..].split_at_mut(len);
        columns.iter().enumerate().all(|(place, column)| {
            let is_done = convert(column, items.clone(), one);
            all.chunks_exact_mut(columns.len()).zip(&*one).for_each(|(row, x)| row[place] = *x);
            is_done
        })
    };
    to.truncate(if is_done { start + len } else { start });
    is_done
}

#[inline(always)]
fn map<F: Copy, T>(from: &[F], to: &mut [T], convert: impl Fn(F) -> T) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = convert(*from));
}

fn floats(column: &Column, items: Range<usize>, to: &mut [f32]) -> bool {
    match column.values_of(items) {
        Some((Values::Signed(values), at)) => map(&values[at], to, |whole| whole as f32),
        Some((Values::Single(values), at)) => map(&values[at], to, |x| x),
        Some((Values::Double(values), at)) => map(&values[at], to, |x| x as f32),
        _ => return false,
    }
    !to.iter().fold(false, |any, x| any | x.is_nan())
}

/// The id of the category whose text is this number.
#[inline(always)]
pub(super) fn category_of(code: impl itoa::Integer, seed: u64) -> u64 {
    xxh3_64_with_seed(itoa::Buffer::new().format(code).as_bytes(), seed)
}

fn ids(field: &Field, column: &Column, items: Range<usize>, to: &mut [u64]) -> bool {
    match (column.values_of(items), &field.kind) {
        (Some((Values::Signed(values), at)), Kind::Id) => map(&values[at], to, i64::cast_unsigned),
        (Some((Values::Unsigned(values), at)), Kind::Id) => map(&values[at], to, |id| id),
        (Some((Values::Signed(values), at)), Kind::Category { seed }) => {
            map(&values[at], to, |code| category_of(code, *seed))
        }
        (Some((Values::Unsigned(values), at)), Kind::Category { seed }) => {
            map(&values[at], to, |code| category_of(code, *seed))
        }
        (Some((Values::Strings(texts), at)), Kind::Category { seed }) if !field.is_canonical => {
            let id_at = |place| plain_category(texts.get(place)?, *seed);
            return to
                .iter_mut()
                .zip(at)
                .all(|(to, place)| id_at(place).map(|id| *to = id).is_some());
        }
        (Some((Values::Indices(indices, dictionary), at)), _) => {
            map(&indices[at], to, |index| dictionary.ids[index as usize]);
            return !to.contains(&NO_ID);
        }
        _ => return false,
    }
    true
}
