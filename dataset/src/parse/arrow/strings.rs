//! Texts that stay in their Arrow array.

use arrow_array::cast::AsArray;
use arrow_array::{Array, BinaryArray, BinaryViewArray, LargeBinaryArray};
use arrow_schema::DataType;

use crate::parse::parquet::{NO_ID, NULL};
use crate::schema::plain_category;

pub(crate) struct Strings {
    array: Layout,
    /// The number of texts that are not null, and their bytes.
    pub present: (usize, usize),
    /// Each text's id or `NO_ID`, if they have been hashed.
    pub ids: Vec<u64>,
}

enum Layout {
    Offsets(BinaryArray),
    LargeOffsets(LargeBinaryArray),
    Views(BinaryViewArray),
}

impl Strings {
    /// `None` unless the array has texts or bytes of any length.
    pub(super) fn of(array: &dyn Array) -> Option<Self> {
        let array = match array.data_type() {
            DataType::Utf8 => Layout::Offsets(array.as_string().clone().into()),
            DataType::Binary => Layout::Offsets(array.as_binary().clone()),
            DataType::LargeUtf8 => Layout::LargeOffsets(array.as_string().clone().into()),
            DataType::LargeBinary => Layout::LargeOffsets(array.as_binary().clone()),
            DataType::Utf8View => Layout::Views(array.as_string_view().clone().to_binary_view()),
            DataType::BinaryView => Layout::Views(array.as_binary_view().clone()),
            _ => return None,
        };
        Some(Self { array, present: (0, 0), ids: Vec::new() })
    }

    /// Measures the texts at the `places` that are not `NULL`, or all if there are no places.
    pub(super) fn present_at(self, places: &[u32]) -> Self {
        let present = match &self.array {
            _ if !places.is_empty() => {
                let texts = places.iter().filter(|place| **place != NULL);
                let texts = texts.filter_map(|place| self.get(*place as usize));
                texts.fold((0, 0), |(count, bytes), text| (count + 1, bytes + text.len()))
            }
            Layout::Offsets(array) => {
                let ends = array.value_offsets();
                (array.len(), (ends[array.len()] - ends[0]) as usize)
            }
            Layout::LargeOffsets(array) => {
                let ends = array.value_offsets();
                (array.len(), (ends[array.len()] - ends[0]) as usize)
            }
            Layout::Views(array) => (array.len(), array.lengths().map(|it| it as usize).sum()),
        };
        Self { present, ..self }
    }

    /// Hashes the texts as categories, if there is a `seed`.
    pub(super) fn hashed(self, seed: Option<u64>) -> Self {
        let Some(seed) = seed else { return self };
        let texts = (0..).map_while(|place| self.get(place));
        let mut ids = Vec::with_capacity(self.present.0);
        ids.extend(texts.map(|text| plain_category(text, seed).unwrap_or(NO_ID)));
        Self { ids, ..self }
    }

    #[inline(always)]
    pub fn get(&self, place: usize) -> Option<&[u8]> {
        match &self.array {
            Layout::Offsets(array) => (place < array.len()).then(|| array.value(place)),
            Layout::LargeOffsets(array) => (place < array.len()).then(|| array.value(place)),
            Layout::Views(array) => (place < array.len()).then(|| array.value(place)),
        }
    }
}
