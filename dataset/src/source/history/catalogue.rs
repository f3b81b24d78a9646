//! All items of a log, with their texts, counts and features.

use std::collections::HashMap;
use std::hash::BuildHasherDefault;
use std::sync::OnceLock;

use oxteam_base::{Dtype, Error, Result, Tensor, mix64};
use safetensors::tensor::TensorView;
use safetensors::{Dtype as Stored, SafeTensors};
use xxhash_rust::xxh3::xxh3_64;

use super::events::RowPlace;
use crate::schema::{AlreadyHashed, ItemFeature, Schema};

/// A map whose keys are the [`mix64`] of items' ids.
pub(super) type ByItem<T> = HashMap<u64, T, BuildHasherDefault<AlreadyHashed>>;

/// What is known of an item while the log is read.
pub(super) struct Item {
    pub id: u64,
    /// Its earliest event, which gives it its text and its features.
    pub since: (i64, RowPlace),
    pub text: Box<[u8]>,
    /// Each feature's id, or the bits of its floats.
    pub features: Box<[u64]>,
    pub count: u64,
}

/// The items are numbered from 0, the most popular first.
#[derive(Default)]
pub struct Catalogue {
    pub(super) ids: Vec<u64>,
    /// Each item's events among the training rows, and all of those.
    pub(super) counts: Vec<u64>,
    pub(super) total: u64,
    texts: Vec<u8>,
    text_ends: Vec<u64>,
    /// For each feature its name, and a row for each item.
    pub(super) features: Vec<(String, Tensor)>,
    numbers: ByItem<u32>,
    stored: OnceLock<Result<(Vec<u8>, u64)>>,
}

impl Catalogue {
    pub(super) fn new(mut items: Vec<Item>, features: &[ItemFeature]) -> Result<Self> {
        items.sort_unstable_by_key(|item| (std::cmp::Reverse(item.count), item.id));
        let empty =
            |feature: &ItemFeature| (feature.name.clone(), Tensor::empty(&feature.value_type));
        let mut all = Self { features: features.iter().map(empty).collect(), ..Self::default() };
        for item in items {
            all.ids.push(item.id);
            all.counts.push(item.count);
            all.texts.extend_from_slice(&item.text);
            all.text_ends.push(all.texts.len() as u64);
            let mut words = item.features.iter();
            for (_, column) in &mut all.features {
                push_bits(column, words.by_ref().take(column.width()));
            }
        }
        all.indexed()
    }

    fn indexed(mut self) -> Result<Self> {
        if u32::try_from(self.len()).is_err() {
            return Err(Error::data(
                "the log has more than 2^32 items; check dataset.history.item",
            ));
        }
        self.numbers = self.ids.iter().map(|id| mix64(*id)).zip(0..).collect();
        self.total = self.counts.iter().fold(0, |sum, count| sum.saturating_add(*count));
        Ok(self)
    }

    /// The number of items.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether it has no item.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// The number of the item with this id.
    #[inline]
    pub fn number_of(&self, id: u64) -> Option<u32> {
        self.numbers.get(&mix64(id)).copied()
    }

    /// An item as the log has it.
    pub fn text(&self, number: usize) -> &[u8] {
        let start = number.checked_sub(1).map_or(0, |before| self.text_ends[before]);
        &self.texts[start as usize..self.text_ends[number] as usize]
    }

    /// The bytes of a safetensors file that holds it, and a hash of them.
    pub fn stored(&self) -> Result<(&[u8], u64)> {
        let store = || {
            let mut tensors =
                vec![("texts".to_owned(), Stored::U8, vec![self.texts.len()], &self.texts[..])];
            for (name, words) in
                [("ids", &self.ids), ("counts", &self.counts), ("text_ends", &self.text_ends)]
            {
                tensors.push((
                    name.to_owned(),
                    Stored::U64,
                    vec![self.len()],
                    bytemuck::cast_slice(words),
                ));
            }
            for (name, column) in &self.features {
                let (kind, bytes) = match column.dtype() {
                    Dtype::F32 => (Stored::F32, bytemuck::cast_slice(column.floats())),
                    _ => (Stored::U64, bytemuck::cast_slice(column.ids())),
                };
                tensors.push((feature_name(name), kind, vec![self.len(), column.width()], bytes));
            }
            let view =
                |(name, kind, shape, bytes)| Ok((name, TensorView::new(kind, shape, bytes)?));
            let views = tensors.into_iter().map(view).collect::<Result<Vec<_>, _>>();
            let bytes = views
                .and_then(|views| safetensors::serialize(views, None))
                .map_err(Error::other)?;
            let hash = xxh3_64(&bytes);
            Ok((bytes, hash))
        };
        let (bytes, hash) = self.stored.get_or_init(store).as_ref().map_err(Error::clone)?;
        Ok((bytes, *hash))
    }

    /// Reads what [`stored`](Self::stored) gave for a dataset with this schema.
    pub fn from_stored(bytes: &[u8], schema: &Schema) -> Result<Self> {
        let file =
            SafeTensors::deserialize(bytes).map_err(|error| Error::data(error.to_string()))?;
        let (ids, texts): (Vec<u64>, Vec<u8>) =
            (read(&file, "ids", None)?, read(&file, "texts", None)?);
        let [counts, text_ends] =
            ["counts", "text_ends"].map(|name| read::<u64>(&file, name, Some(ids.len())));
        let (counts, text_ends, mut features) = (counts?, text_ends?, Vec::new());
        if !text_ends.is_sorted() || text_ends.last().is_some_and(|end| *end > texts.len() as u64) {
            return Err(Error::data("its texts do not end where it says"));
        }
        for ItemFeature { name, value_type, .. } in &schema.layout()?.features {
            let (mut column, len) =
                (Tensor::empty(value_type), Some(ids.len() * value_type.width()));
            match column.dtype() {
                Dtype::F32 => *column.floats_mut() = read(&file, &feature_name(name), len)?,
                _ => *column.ids_mut() = read(&file, &feature_name(name), len)?,
            }
            features.push((name.clone(), column));
        }
        Self { ids, counts, texts, text_ends, features, ..Self::default() }.indexed()
    }
}

/// Appends ids, or floats by their bits.
pub(super) fn push_bits<'a>(column: &mut Tensor, values: impl Iterator<Item = &'a u64>) {
    match column.dtype() {
        Dtype::F32 => column.floats_mut().extend(values.map(|bits| f32::from_bits(*bits as u32))),
        _ => column.ids_mut().extend(values),
    }
}

fn feature_name(name: &str) -> String {
    format!("features.{name}")
}

fn read<T: bytemuck::Pod>(
    file: &SafeTensors<'_>,
    name: &str,
    len: Option<usize>,
) -> Result<Vec<T>> {
    let fits = |tensor: &TensorView<'_>| {
        tensor.dtype().bitsize() == 8 * size_of::<T>()
            && len.is_none_or(|len| tensor.data().len() == len * size_of::<T>())
    };
    let tensor = file.tensor(name).ok().filter(fits);
    let tensor = tensor
        .ok_or_else(|| Error::data(format!("its `{name}` is missing, or has the wrong size")))?;
    Ok(tensor.data().chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
}
