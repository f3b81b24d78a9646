//! How ids and floats are written into a message, which is a list of 32-bit words.

use half::bf16;

use crate::device::Precision;

/// Marks the count of a list in which each id takes two words.
const WIDE: u32 = 1 << 31;

pub(super) fn put_ids(words: &mut Vec<u32>, ids: &[u64]) {
    let is_wide = ids.iter().fold(0, |all, id| all | id) > u32::MAX.into();
    words.push(ids.len() as u32 | if is_wide { WIDE } else { 0 });
    if is_wide {
        words.extend_from_slice(bytemuck::cast_slice(ids));
    } else {
        words.extend(ids.iter().map(|id| *id as u32));
    }
}

pub(super) fn take_ids(words: &mut &[u32], ids: &mut Vec<u64>) {
    let head = take(words, 1)[0];
    let count = (head & !WIDE) as usize;
    ids.resize(count, 0);
    if head & WIDE == 0 {
        ids.iter_mut().zip(take(words, count)).for_each(|(id, word)| *id = (*word).into());
    } else {
        bytemuck::cast_slice_mut(ids).copy_from_slice(take(words, 2 * count));
    }
}

pub(super) fn put_floats(words: &mut Vec<u32>, floats: &[f32], precision: Precision) {
    if precision == Precision::F32 {
        return words.extend_from_slice(bytemuck::cast_slice(floats));
    }
    let start = words.len();
    words.resize(start + floats.len().div_ceil(2), 0);
    let halves = bytemuck::cast_slice_mut::<_, u16>(&mut words[start..]).iter_mut();
    halves.zip(floats).for_each(|(half, float)| *half = bf16::from_f32(*float).to_bits());
}

/// Floats as they lie in a message.
#[derive(Clone, Copy)]
pub(super) enum Floats<'a> {
    F32(&'a [f32]),
    Bf16(&'a [u16]),
}

impl<'a> Floats<'a> {
    pub fn take(words: &mut &'a [u32], count: usize, precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32(bytemuck::cast_slice(take(words, count))),
            Precision::Bf16 => Self::Bf16(bytemuck::cast_slice(take(words, count.div_ceil(2)))),
        }
    }

    /// Fills `to` with the floats from `start` on.
    #[inline(always)]
    pub fn copy(self, start: usize, to: &mut [f32]) {
        match self {
            Self::F32(floats) => to.copy_from_slice(&floats[start..][..to.len()]),
            Self::Bf16(halves) => {
                let halves = &halves[start..][..to.len()];
                to.iter_mut()
                    .zip(halves)
                    .for_each(|(to, half)| *to = f32::from_bits(u32::from(*half) << 16));
            }
        }
    }
}

fn take<'a>(words: &mut &'a [u32], count: usize) -> &'a [u32] {
    let taken;
    (taken, *words) = words.split_at(count);
    taken
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_come_back_as_they_went_and_small_ones_take_half_the_room() {
        let (mut words, lists) = (Vec::new(), [&[7, u32::MAX.into()][..], &[], &[3, 1 << 32]]);
        lists.iter().for_each(|ids| put_ids(&mut words, ids));
        let floats = [1.0, -0.3, 1.0 + 3.0 / 256.0];
        put_floats(&mut words, &floats, Precision::Bf16);
        put_floats(&mut words, &floats, Precision::F32);
        assert_eq!(words.len(), 3 + 1 + 5 + 2 + 3);

        let (mut words, mut ids, mut back) = (&words[..], vec![9], [0.0; 3]);
        for expected in lists {
            take_ids(&mut words, &mut ids);
            assert_eq!(ids, expected);
        }
        Floats::take(&mut words, 3, Precision::Bf16).copy(0, &mut back);
        assert_eq!(back, [1.0, -77.0 / 256.0, 1.0 + 4.0 / 256.0]);
        Floats::take(&mut words, 3, Precision::F32).copy(0, &mut back);
        assert_eq!((back, words.len()), (floats, 0));
    }
}
