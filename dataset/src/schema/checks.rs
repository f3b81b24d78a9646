//! Which keys of a dataset and of a slot go together, and their limits.

use oxteam_base::config::require;
use oxteam_base::stream::scheme_of;
use oxteam_base::{Error, Result, ValueType};

use crate::schema::field::MAX_VALUES;
use crate::schema::{DatasetDesc, Format, SlotDesc, SlotType, Spelling, TextColumn, Width};
use crate::text::{TimeFormat, Zone};

const MAX_BATCH_SIZE: usize = 1 << 24;
const MAX_THREADS: usize = 4096;

fn from_one_to(value: usize, key: &str, most: usize) -> Result<()> {
    require((1..=most).contains(&value), key, format!("must be from 1 to {most}, not {value}"))
}

fn check_separator(separator: Option<char>) -> Result<()> {
    let usable = |c: char| (c.is_ascii_punctuation() && c != '"') || " \t\x01\x02".contains(c);
    require(
        separator.is_none_or(usable),
        "separator",
        "must be an ASCII punctuation mark other than \", a space, a tab, \\u0001 or \\u0002",
    )
}

pub(super) fn check_options(desc: &DatasetDesc) -> Result<()> {
    from_one_to(desc.batch_size, "batch_size", MAX_BATCH_SIZE)?;
    from_one_to(desc.readers.unwrap_or(1), "readers", MAX_THREADS)?;
    from_one_to(desc.interleave, "interleave", 256)?;
    from_one_to(desc.shuffle_buffer, "shuffle_buffer", 1 << 30)?;
    require((0.0..=1.0).contains(&desc.max_bad_share), "max_bad_share", "must be from 0 to 1")?;
    let command = desc.pipe_command.as_deref().is_none_or(|line| !line.trim().is_empty());
    require(command, "pipe_command", "is empty; give a command or remove the key")?;
    require(desc.pipe_timeout > 0.0, "pipe_timeout", "must be above 0; `inf` waits for ever")?;
    let named = desc.rejects.as_ref().is_none_or(|path| !path.as_os_str().is_empty());
    require(named, "rejects", "is empty; name a file")?;
    let is_local = desc.rejects.as_deref().and_then(scheme_of).is_none();
    require(is_local, "rejects", "must be on this machine")?;
    if let Some(folder) = &desc.cache {
        require(!folder.as_os_str().is_empty(), "cache", "is empty; name a folder")?;
        require(scheme_of(folder).is_none(), "cache", "must be on this machine")?;
        let problem = "cannot notice when dataset.pipe_command would print other rows; save that command's output as files, or remove one of the two keys";
        require(desc.pipe_command.is_none(), "cache", problem)?;
    }

    let has_cells = desc.format.separator().is_some();
    for (given, key) in [
        (desc.separator.is_some(), "separator"),
        (desc.doubled_separator, "doubled_separator"),
        (desc.decimal_comma.is_some(), "decimal_comma"),
    ] {
        require(has_cells || !given, key, "needs format = \"csv\" or \"tsv\"")?;
    }
    check_separator(desc.separator)?;
    let can_double = desc.separator.is_some_and(|separator| separator.is_ascii_punctuation());
    require(
        can_double || !desc.doubled_separator,
        "doubled_separator",
        "needs a punctuation mark as dataset.separator",
    )?;
    let has_lines = !desc.format.is_columnar();
    require(has_lines || desc.skip_lines == 0, "skip_lines", "files of this format have no lines")?;
    for (given, key) in desc.prefixes().into_iter().zip(["ins_id", "content", "logkey"]) {
        require(
            !given || has_cells || desc.format == Format::MultiSlot,
            key,
            "nothing comes before the slots in this format; name a column, as in ins_id = \"id\"",
        )?;
    }
    let one_id = !(desc.logkey && matches!(desc.ins_id, TextColumn::Named(_)));
    require(one_id, "logkey", "would replace the column that dataset.ins_id names; remove one")?;

    let needs_memory = "needs all rows at once; set dataset.in_memory = true";
    require(desc.in_memory || !desc.merge_by_lineid, "merge_by_lineid", needs_memory)?;
    require(desc.in_memory || desc.slots_shuffle.is_empty(), "slots_shuffle", needs_memory)?;
    let can_merge = !desc.merge_by_lineid || desc.has_ins_id();
    require(can_merge, "merge_by_lineid", "the rows have no ins_id; set dataset.ins_id")?;
    let is_by_row =
        |slot: &SlotDesc| slot.max_len.is_some() || !slot.cross.is_empty() || slot.per.is_some();
    let problem = "merges rows after `cross`, `max_len` and `per` have been applied to each; remove one or the other";
    require(!desc.merge_by_lineid || !desc.slots.iter().any(is_by_row), "merge_by_lineid", problem)
}

/// The shape of one row, or `None` for a variable-length slot. Also checks the slot's options.
pub(super) fn shape_of(slot: &SlotDesc, format: Format) -> Result<Option<Vec<usize>>> {
    let (shape, key) = match (slot.width, slot.kind) {
        _ if !slot.shape.is_empty() => (Some(slot.shape.clone()), "shape"),
        (Some(Width::Fixed(count)), _) => (Some(vec![count]), "width"),
        (None, SlotType::Float) if slot.per.is_some() => (None, "width"),
        (None, SlotType::Float | SlotType::Label | SlotType::Weight) => (Some(vec![1]), "width"),
        (Some(Width::Any) | None, _) => (None, "width"),
    };
    let width = shape.clone().map(|shape| ValueType::floats(shape).width());
    let allowed = width.is_none_or(|width| (1..=MAX_VALUES).contains(&width));
    require(allowed, key, format!("a slot holds from 1 to {MAX_VALUES} values"))?;
    let agree = slot.width.is_none_or(|given| given == width.map_or(Width::Any, Width::Fixed));
    require(agree, "width", "differs from the values of `shape`; remove one of them")?;
    let single = slot.kind != SlotType::Weight || width == Some(1);
    require(single, key, "a row has one weight")?;
    let is_list = width.is_none() && slot.kind != SlotType::Skip;
    require(
        slot.per.is_none() || is_list,
        "per",
        "needs a variable-length slot that is not skipped",
    )?;
    check_slot_keys(slot, width, format)?;
    check_feature_keys(slot, width)?;
    Ok(shape)
}

fn check_slot_keys(slot: &SlotDesc, width: Option<usize>, format: Format) -> Result<()> {
    let is = |kind: SlotType| slot.kind == kind;
    let buckets = slot.has_buckets();
    let takes_weights = (is(SlotType::Id) || is(SlotType::Category)) && !buckets && width.is_none();
    let floats = is(SlotType::Float)
        || is(SlotType::Weight)
        || (takes_weights && slot.weighted.unwrap_or(format.is_numbered()));
    let numbers =
        "a `float` or `weight` slot, a `weighted` one, or one with `log_buckets` or `boundaries`";
    let (category, label) = ("a slot of type \"category\"", "a slot of type \"label\"");
    let id_lists = "a slot of any number of ids or categories";
    let unnumbered = "a slot of another format than libsvm and libffm";
    let tabular = format.is_tabular();
    for (given, key, allowed, who) in [
        (slot.offset.is_some(), "offset", floats || buckets, numbers),
        (slot.scale.is_some(), "scale", floats || buckets, numbers),
        (slot.log1p, "log1p", floats, "a `float` or `weight` slot, or a `weighted` one,"),
        (slot.log_buckets.is_some(), "log_buckets", is(SlotType::Category), category),
        (!slot.boundaries.is_empty(), "boundaries", is(SlotType::Category), category),
        (!slot.cross.is_empty(), "cross", is(SlotType::Category), category),
        (slot.namespace.is_some(), "namespace", is(SlotType::Category), category),
        (
            slot.spelling != Spelling::Exact,
            "spelling",
            is(SlotType::Category) || is(SlotType::Float) || is(SlotType::Skip),
            "a slot of type \"category\", \"float\" or \"skip\"",
        ),
        (!slot.positive.is_empty(), "positive", is(SlotType::Label), label),
        (!slot.negative.is_empty(), "negative", is(SlotType::Label), label),
        (slot.weighted == Some(true), "weighted", takes_weights, id_lists),
        (slot.default.is_some(), "default", !is(SlotType::Skip), "a slot that is not skipped"),
        (!slot.missing.is_empty(), "missing", !format.is_numbered(), unnumbered),
        (
            slot.separator.is_some(),
            "separator",
            tabular,
            "a slot of CSV, TSV, JSON Lines, Parquet or Arrow",
        ),
    ] {
        require(allowed || !given, key, format!("only {who} takes this key"))?;
    }
    check_separator(slot.separator)?;
    require(slot.offset.is_none_or(f32::is_finite), "offset", "must be a finite number")?;
    require(slot.scale.is_none_or(f32::is_finite), "scale", "must be a finite number")?;
    from_one_to(slot.log_buckets.unwrap_or(1) as usize, "log_buckets", 1024)?;
    let paired = slot.negative.is_empty() || !slot.positive.is_empty();
    require(paired, "negative", "needs `positive` too")?;
    let in_both = slot.positive.iter().find(|text| slot.negative.contains(text));
    let Some(text) = in_both else { return Ok(()) };
    Err(Error::config(format!("{text:?} is also listed as positive")).at("negative"))
}

/// The keys that compute a slot's values.
fn check_feature_keys(slot: &SlotDesc, width: Option<usize>) -> Result<()> {
    let (is_cross, has_time) = (!slot.cross.is_empty(), slot.time.is_some());
    let is_number = slot.kind == SlotType::Float || slot.has_buckets();
    let takes_parts = is_number || matches!(slot.kind, SlotType::Id | SlotType::Category);
    let reads_a_column =
        slot.column.is_some() || slot.separator.is_some() || !slot.missing.is_empty();
    let is_computed = is_cross || slot.reads_times();
    for (is_wrong, key, problem) in [
        (
            matches!(&slot.cross[..], [only] if !only.contains("..")),
            "cross",
            "needs two or more slots",
        ),
        (
            is_cross
                && (reads_a_column
                    || slot.reads_times()
                    || slot.has_buckets()
                    || slot.spelling != Spelling::Exact),
            "cross",
            "reads other slots, and no column; give those slots the keys that say how a column is read",
        ),
        (
            is_computed && slot.weighted == Some(true),
            "weighted",
            "a slot with `cross`, `time` or `since` has no weights",
        ),
        (
            has_time && !takes_parts,
            "time",
            "needs a slot of type \"category\", \"id\" or \"float\"",
        ),
        (
            has_time && slot.since.is_some(),
            "since",
            "cannot be combined with `time`; make two slots",
        ),
        (
            slot.since.is_some() && !is_number,
            "since",
            "gives seconds, so it needs a `float` slot, or a `category` with `log_buckets` or `boundaries`",
        ),
        (slot.zone.is_some() && !has_time, "zone", "needs `time`"),
        (
            slot.time_format.is_some() && !slot.reads_times() && slot.kind != SlotType::Skip,
            "time_format",
            "needs `time` or `since`, or a slot of type \"skip\"",
        ),
        (
            slot.log_buckets.is_some() && !slot.boundaries.is_empty(),
            "boundaries",
            "cannot be combined with `log_buckets`",
        ),
        (
            !slot.boundaries.iter().all(|x| x.is_finite())
                || !slot.boundaries.is_sorted_by(|a, b| a < b),
            "boundaries",
            "must be finite numbers that rise, and differ within the 7 digits of a 32-bit float",
        ),
        (
            slot.max_len.is_some() && width.is_some(),
            "max_len",
            "needs a slot of any number of values; set width = \"any\"",
        ),
        (slot.max_len == Some(0), "max_len", "must be 1 or more"),
        (slot.keep.is_some() && slot.max_len.is_none(), "keep", "needs `max_len`"),
        (
            slot.zone.as_deref().is_some_and(|name| Zone::new(name).is_none()),
            "zone",
            "must be a name such as \"Europe/Paris\", or an offset such as \"+05:30\"",
        ),
        (
            TimeFormat::new(slot.time_format.as_deref()).is_none(),
            "time_format",
            "must be \"s\", \"ms\", \"us\", \"ns\", or a `strftime` pattern such as \"%d/%m/%Y %H:%M\"; %Z cannot be read, but %z reads an offset",
        ),
    ] {
        require(!is_wrong, key, problem)?;
    }
    Ok(())
}
