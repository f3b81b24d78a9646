//! The columns that Hive and Spark write as the names of folders, such as `site=s1/`.

use std::path::Path;

use percent_encoding::percent_decode;

use crate::schema::{Field, Schema};

/// How they spell a null.
const NULL: &[u8] = b"__HIVE_DEFAULT_PARTITION__";

/// The names and values in one file's path, the outermost first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Partitions(Vec<(String, Vec<u8>)>);

impl Partitions {
    pub fn of(file: &Path) -> Self {
        let of_folder = |name: &std::ffi::OsStr| {
            let name = name.as_encoded_bytes();
            let equals = memchr::memchr(b'=', name).filter(|at| *at > 0)?;
            let (key, value) = (percent_decode(&name[..equals]), &name[equals + 1..]);
            let value = if value == NULL { Vec::new() } else { percent_decode(value).collect() };
            Some((key.decode_utf8_lossy().into_owned(), value))
        };
        Self(file.parent().into_iter().flatten().filter_map(of_folder).collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|(name, _)| name)
    }

    pub fn value_of(&self, field: &Field) -> Option<&[u8]> {
        self.get(&field.heading)
    }

    /// Letter case is ignored, since Hive writes names in lower case.
    pub fn get(&self, heading: &str) -> Option<&[u8]> {
        let found = self.0.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(heading));
        found.map(|(_, value)| &value[..])
    }

    /// The used fields that have a value here, of those that the file `lacks`, by their indices.
    pub fn constants(
        &self,
        schema: &Schema,
        lacks: impl Fn(usize) -> bool,
    ) -> Vec<(usize, Vec<u8>)> {
        let fields =
            schema.fields.iter().enumerate().filter(|(index, it)| it.is_used() && lacks(*index));
        fields.filter_map(|(index, field)| Some((index, self.value_of(field)?.to_vec()))).collect()
    }
}
