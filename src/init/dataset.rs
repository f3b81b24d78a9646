//! The `[dataset]` section that `init` prints.

use oxteam_dataset::{InferredDataset, JoinDesc, OnBadRow, SlotDesc, Spelling, TextColumn, Width};

use super::{list, quoted};

/// Up to this much text is shuffled whole, in memory.
const IN_MEMORY_BYTES: f64 = 500e6;
const INTERLEAVED_FILES: usize = 4;

/// A data frame has no `files`.
pub(super) fn section(inferred: &InferredDataset, files: &[String], batch_size: usize) -> String {
    let desc = &inferred.desc;
    let format =
        toml::Value::try_from(desc.format).map(|format| format.to_string()).unwrap_or_default();
    let has_cells = ["\"csv\"", "\"tsv\""].contains(&format.as_str());
    let fits_in_memory = inferred.estimate.is_some_and(|(_, bytes)| bytes < IN_MEMORY_BYTES)
        && desc.history.is_none();
    // Loading a frame would copy it, which is free only if a shuffle buffer holds it all anyway.
    let is_large_frame = files.is_empty()
        && inferred.estimate.is_some_and(|(rows, _)| rows > desc.shuffle_buffer as f64);
    if fits_in_memory && is_large_frame {
        tracing::info!(
            "the frame is not copied, so its rows are shuffled {} at a time; if they are sorted, shuffle them first, or set dataset.in_memory = true",
            desc.shuffle_buffer
        );
    }
    let when = |holds: bool, line: &str| holds.then(|| line.to_owned());
    let keys = [
        when(!files.is_empty(), &format!("files = {}", list(files))),
        desc.pipe_command.as_ref().map(|line| format!("pipe_command = {}", quoted(line))),
        Some(format!("format = {format}")),
        desc.separator.map(|separator| format!("separator = {}", quoted(&separator.to_string()))),
        when(desc.doubled_separator, "doubled_separator = true"),
        when(has_cells, &format!("header = {}", desc.header)),
        when(desc.decimal_comma.is_some(), "decimal_comma = true"),
        when(!desc.quotes, "quotes = false  # they are plain text here"),
        when(
            desc.skip_lines > 0,
            &format!("skip_lines = {}  # at the top of each file", desc.skip_lines),
        ),
        match &desc.ins_id {
            TextColumn::Named(name) => {
                Some(format!("ins_id = {}  # names each row in a dump", quoted(name)))
            }
            _ => None,
        },
        (!desc.joins.is_empty()).then(|| {
            format!("joins = [\n{}]", desc.joins.iter().map(join_line).collect::<String>())
        }),
        Some(format!("batch_size = {batch_size}")),
        Some("shuffle = \"local\"".to_owned()),
        when(
            fits_in_memory && !is_large_frame,
            "in_memory = true  # so that all rows are shuffled; turn it off for large data",
        ),
        when(
            inferred.slow_files >= INTERLEAVED_FILES,
            &format!(
                "interleave = {INTERLEAVED_FILES}  # files that are decompressed or fetched at once"
            ),
        ),
        when(
            desc.on_bad_row == OnBadRow::Skip,
            "on_bad_row = \"skip\"  # a few rows are bad; they go to out/rejects.tsv\nmax_bad_share = 0.1  # with more, a run fails, and --follow sets a period aside; lower it once you know your data",
        ),
    ];
    let keys: String = keys.into_iter().flatten().map(|key| key + "\n").collect();
    let line = |(slot, note)| format!("  {},  # {note}\n", inline(slot));
    let slots: String = desc.slots.iter().zip(&inferred.notes).map(line).collect();
    let history = desc.history.as_ref().map(super::log::history_section).unwrap_or_default();
    format!("[dataset]\n{keys}slots = [\n{slots}]\n{history}")
}

fn join_line(join: &JoinDesc) -> String {
    let keys = [
        ("files", Some(list(join.files.iter().map(|file| file.to_string_lossy())))),
        ("on", Some(quoted(&join.on))),
        ("key", join.key.as_deref().map(quoted)),
        ("prefix", (!join.prefix.is_empty()).then(|| quoted(&join.prefix))),
        ("names", (!join.names.is_empty()).then(|| list(&join.names))),
    ];
    format!("  {},\n", inline_table(keys))
}

fn inline(slot: &SlotDesc) -> String {
    let kind = toml::Value::try_from(slot.kind).ok().map(|kind| kind.to_string());
    let number = |x: f32| format!("{x:?}");
    let texts = |texts: &[String]| (!texts.is_empty()).then(|| list(texts));
    let width = if let Some(Width::Fixed(count)) = slot.width { Some(count) } else { None };
    let keys = [
        ("name", Some(quoted(&slot.name))),
        ("type", kind),
        ("column", slot.column.as_deref().map(quoted)),
        (
            "time",
            slot.time.and_then(|part| toml::Value::try_from(part).ok()).map(|it| it.to_string()),
        ),
        ("since", slot.since.as_deref().map(quoted)),
        ("time_format", slot.time_format.as_deref().map(quoted)),
        ("width", width.map(|count| count.to_string())),
        ("separator", slot.separator.map(|separator| quoted(&separator.to_string()))),
        ("max_len", slot.max_len.map(|count| count.to_string())),
        ("per", slot.per.as_deref().map(quoted)),
        ("weighted", slot.weighted.map(|weighted| weighted.to_string())),
        ("log_buckets", slot.log_buckets.map(|count| count.to_string())),
        ("namespace", slot.namespace.as_deref().map(quoted)),
        ("spelling", (slot.spelling == Spelling::Canonical).then(|| quoted("canonical"))),
        ("default", slot.default.as_ref().and_then(|default| default.parse().ok()).map(number)),
        ("missing", texts(&slot.missing)),
        ("offset", slot.offset.map(number)),
        ("scale", slot.scale.map(number)),
        ("log1p", slot.log1p.then(|| "true".to_owned())),
        ("positive", texts(&slot.positive)),
        ("negative", texts(&slot.negative)),
    ];
    inline_table(keys)
}

fn inline_table(keys: impl IntoIterator<Item = (&'static str, Option<String>)>) -> String {
    let set: Vec<String> =
        keys.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}", value?))).collect();
    format!("{{ {} }}", set.join(", "))
}
