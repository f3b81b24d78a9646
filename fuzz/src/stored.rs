//! Changes to stored files. Checksums are made to match, or no change would reach the code behind them.

use xxhash_rust::xxh3::xxh3_64;

use crate::{Edit, Files, pick};

/// A safetensors file's header, and what follows it.
fn split_header(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)
}

fn checksum(bytes: &[u8]) -> String {
    let mut borders = vec![0, bytes.len()];
    if let Some((header, data)) = split_header(bytes)
        && let Ok(serde_json::Value::Object(tensors)) = serde_json::from_slice(header)
    {
        let starts = tensors.values().filter_map(|tensor| tensor["data_offsets"][0].as_u64());
        borders.extend(starts.map(|at| bytes.len() - data.len().saturating_sub(at as usize)));
    }
    borders.sort_unstable();
    let pieces = borders.windows(2).map(|piece| xxh3_64(&bytes[piece[0]..piece[1]]));
    format!("{:016x}", xxh3_64(&pieces.flat_map(u64::to_le_bytes).collect::<Vec<_>>()))
}

/// Edits a file, and its record in the manifest beside it.
pub fn change(files: &mut Files, file: u8, in_header: bool, edit: &Edit) {
    let (path, bytes) = pick(files, file);
    let (folder, before) = (path.parent().unwrap().to_owned(), bytes.clone());
    match split_header(&before) {
        Some((header, data)) if in_header => {
            let mut header = header.to_vec();
            edit.apply(&mut header);
            *bytes = [&(header.len() as u64).to_le_bytes(), &header[..], data].concat();
        }
        _ => edit.apply(bytes),
    }
    let [old, new] = [&before, &*bytes].map(|bytes| (bytes.len(), checksum(bytes)));
    let record = |(bytes, checksum): &(usize, String), is_json: bool| match is_json {
        true => format!("{bytes},\n      \"checksum\": \"{checksum}"),
        false => format!("{bytes}\nchecksum = \"{checksum}"),
    };
    for (name, is_json) in [("manifest.json", true), ("model.toml", false)] {
        if let Some(manifest) = files.get_mut(&folder.join(name)) {
            let text = String::from_utf8_lossy(manifest);
            *manifest = text.replace(&record(&old, is_json), &record(&new, is_json)).into_bytes();
        }
    }
}
