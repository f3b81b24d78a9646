//! Reading a TOML file and its `--set` overrides into a `TrainerDesc`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use oxteam_base::config::from_table;
use oxteam_base::stream::{STDIN, StorageDesc, scheme_of};
use oxteam_base::{Error, IoContext, Result};
use toml::{Table, Value};

use super::overrides::Override;
use super::text::ConfigText;
use super::{TrainerDesc, optimizer};

/// The keys that hold a path or a list of them.
const PATH_KEYS: [(&str, &str); 7] = [
    ("dataset", "cache"),
    ("dataset", "files"),
    ("dataset", "rejects"),
    ("eval", "files"),
    ("trainer", "output"),
    ("trainer", "init_from"),
    ("dump", "path"),
];

/// The lists whose entries have `files`.
const LISTS_WITH_FILES: [(&str, &str); 2] = [("dataset", "joins"), ("trainer", "init_vectors")];

pub(crate) fn read_config(path: &Path, overrides: &[String]) -> Result<TrainerDesc> {
    let bytes = std::fs::read(path).map_err(|error| Error::config(error.to_string()));
    let not_text = |_| Error::config("it is not UTF-8 text; save it as UTF-8");
    let text = bytes.and_then(|bytes| String::from_utf8(bytes).map_err(not_text));
    parse_config(path, &text.cannot("read the config", path)?, overrides)
}

pub(crate) fn parse_config(path: &Path, text: &str, overrides: &[String]) -> Result<TrainerDesc> {
    let mut source = ConfigText::new(path, text);
    let mut table = source.parse()?;
    rebase_paths(&mut table, path.parent().unwrap_or(Path::new("")))?;
    let mut overrides: Vec<Override> =
        overrides.iter().map(|text| Override::parse(text)).collect::<Result<_>>()?;
    loop {
        let mut changed = table.clone();
        source.overrides.clear();
        for change in &overrides {
            source.overrides.push((change.apply(&mut changed)?, change.text.clone()));
        }
        let error = match optimizer::complete(changed).and_then(from_table::<TrainerDesc>) {
            Ok(desc) => return Ok(TrainerDesc { text: Some(Arc::new(source)), ..desc }),
            Err(error) => error,
        };
        // `dump.filename=2024` is TOML, but means a string; `dataset.files=a.txt` means a list.
        let at_fault =
            source.overrides.iter().rposition(|(key, _)| Some(key.as_str()) == error.key());
        let error = source.annotate(error);
        match at_fault {
            Some(index) => overrides[index].reinterpret(error)?,
            None => return Err(error),
        }
    }
}

/// The `[storage]` section that these overrides make, for a command that has no config.
#[doc(hidden)]
pub fn storage_from(overrides: &[String]) -> Result<StorageDesc> {
    if let Some(other) = overrides.iter().find(|change| !change.starts_with("storage.")) {
        return Err(Error::config(format!("--set {other}: only keys of storage can be set here")));
    }
    let desc = parse_config(Path::new("the command line"), "dataset.slots = []", overrides)?;
    desc.storage.check().map_err(|error| error.at("storage")).map(|()| desc.storage)
}

/// Makes the config's relative paths start from `folder`, which is where the config is.
fn rebase_paths(table: &mut Table, folder: &Path) -> Result<()> {
    let rebase = |value: &mut Value| {
        if let Value::String(path) = value
            && !["", STDIN].contains(&path.as_str())
            && scheme_of(Path::new(path)).is_none()
        {
            let joined = join(folder, Path::new(path)).into_os_string().into_string();
            *path = joined.map_err(|_| {
                Error::config(format!("the config's folder {} is not UTF-8", folder.display()))
            })?;
        }
        Ok(())
    };
    for (section, key) in PATH_KEYS {
        match table.get_mut(section).and_then(|section| section.get_mut(key)) {
            Some(Value::Array(paths)) => paths.iter_mut().try_for_each(rebase),
            Some(path) if key != "files" => rebase(path),
            _ => Ok::<_, Error>(()),
        }?;
    }
    for (section, key) in LISTS_WITH_FILES {
        let entries = table.get_mut(section).and_then(|it| it.get_mut(key)?.as_array_mut());
        let lists =
            entries.into_iter().flatten().filter_map(|it| it.get_mut("files")?.as_array_mut());
        lists.flatten().try_for_each(rebase)?;
    }
    let tables = table.get_mut("model").and_then(|it| it.get_mut("tables")?.as_array_mut());
    tables.into_iter().flatten().filter_map(|it| it.get_mut("disk")).try_for_each(rebase)
}

/// Joins the paths and resolves leading `..`: `configs` and `../out` give `out`, unless `configs`
/// is a symbolic link.
fn join(mut folder: &Path, mut path: &Path) -> PathBuf {
    while let (Ok(rest), Some(_), Some(parent)) =
        (path.strip_prefix(".."), folder.file_name(), folder.parent())
        && !folder.is_symlink()
    {
        (folder, path) = (parent, rest);
    }
    let joined = folder.join(path);
    match joined.to_str() {
        Some("") => ".".into(),
        Some(STDIN) => Path::new(".").join(STDIN),
        _ => joined,
    }
}
