//! Shards, at a size that no public call can ask for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oxteam_base::Pool;

use super::{InputProfiles, Saver, Storage};
use crate::collective::{Cluster, GroupOptions};
use crate::*;

/// Loads `from`, or else makes up rows, and saves a checkpoint and a delta on it in small shards.
fn save_on(ranks: usize, from: Option<&Path>, to: &Path) {
    save_through(&StorageDesc::default(), ranks, from, to)
}

fn save_through(storage: &StorageDesc, ranks: usize, from: Option<&Path>, to: &Path) {
    let model = ModelDesc::default().tables([
        TableDesc::new("fixed", 3).rows(25),
        TableDesc::new("growing", 2),
        TableDesc::new("empty", 1),
    ]);
    let mut desc = TrainerDesc::new(DatasetDesc::new([SlotDesc::id("item")]))
        .model(model)
        .optimizer(OptimizerDesc::new(OptimizerType::Adam, 0.1));
    (desc.trainer.init_from, desc.trainer.seed) =
        (from.map(Path::to_owned), from.map_or(u64::MAX, |_| 9));
    desc.storage = storage.clone();
    let ids: Vec<u64> = (0..20).flat_map(|n| [n, u64::MAX - 977 * n]).collect();
    let save = |cluster: Cluster| {
        let trainer = MultiTrainer::builder(desc.clone()).cluster(&cluster).build()?;
        let (root, inputs, pool) =
            (trainer.root_scope(), InputProfiles::default(), Pool::default());
        let mut saver =
            Saver::new(root, (&inputs, &[]), cluster.init(GroupOptions::default())?, &pool);
        (saver.shard_bytes, saver.storage) = (300, Storage::checked(storage)?);
        for id in ids
            .iter()
            .filter(|id| from.is_none() && root.owner("growing", **id).unwrap() == cluster.rank())
        {
            root.write_rows(
                "growing",
                &[*id],
                &[&[*id as f32, 1.0], &[2.0, (id % 100) as f32], &[4.0, 5.0]],
            )?;
        }
        let base = saver.save_checkpoint(&to.join("base"), &desc, 0, None, None)?;
        root.set_rows("fixed", &(3..23).collect::<Vec<_>>(), &[7.0; 60])?;
        saver.save_checkpoint(&to.join("delta"), &desc, 0, None, Some(&base)).map(drop)
    };
    std::thread::scope(|scope| {
        Cluster::threads(ranks)
            .into_iter()
            .for_each(|cluster| _ = scope.spawn(|| save(cluster).unwrap()));
    });
}

fn tensor_files(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = folder
        .read_dir()
        .unwrap()
        .flatten()
        .map(|entry| (entry.file_name().into_string().unwrap(), entry.path()));
    entries
        .filter(|(name, _)| name.ends_with(".safetensors"))
        .map(|(name, path)| (name, std::fs::read(path).unwrap()))
        .collect()
}

#[test]
fn shards_are_the_same_bytes_on_any_number_of_ranks() {
    let temp = tempfile::tempdir().unwrap();
    let path = |name: &str| temp.path().join(name);
    save_on(1, None, &path("plain"));
    let expected = ["plain/base", "plain/delta"].map(|name| tensor_files(&path(name)));
    assert_eq!(expected.each_ref().map(BTreeMap::len), [2 + 4 + 5, 2 + 4]);
    for ranks in [1, 2, 3, 7] {
        for from in [None, Some(path("plain/base"))] {
            save_on(ranks, from.as_deref(), &path("fleet"));
            assert!(
                ["fleet/base", "fleet/delta"].map(|name| tensor_files(&path(name))) == expected,
                "{ranks} ranks"
            );
        }
    }
    let delta = SavedModel::open(path("fleet/delta")).unwrap();
    assert_eq!(delta.rows("growing", &[19, 20]).unwrap(), [Some(vec![19.0, 1.0]), None]);
    assert_eq!(delta.rows("fixed", &[22]).unwrap(), [Some(vec![7.0; 3])]);
    assert!(delta.to_string().contains("growing table, in 5 shards"));
    std::fs::remove_file(path("fleet/base/shard-00004.safetensors")).unwrap();
    assert!(SavedModel::open(delta.path()).unwrap_err().to_string().contains("shard-00004"));
}

#[test]
fn stored_shards_are_read_and_loaded() {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/shards-v1/delta");
    let temp = tempfile::tempdir().unwrap();
    save_on(2, Some(&stored), temp.path());
    for saved in [stored, temp.path().join("base")].map(|path| SavedModel::open(path).unwrap()) {
        saved.verify().unwrap();
        assert_eq!(saved.rows("growing", &[19, 20]).unwrap(), [Some(vec![19.0, 1.0]), None]);
        assert_eq!(saved.rows("fixed", &[22]).unwrap(), [Some(vec![7.0; 3])]);
    }
}

#[test]
fn an_open_model_keeps_its_shards_when_it_is_replaced() {
    let temp = tempfile::tempdir().unwrap();
    save_on(1, None, temp.path());
    let (base, ids) = (SavedModel::open(temp.path().join("base")).unwrap(), [3, 24]);
    let before = SavedModel::open(base.path()).unwrap().rows("fixed", &ids).unwrap();
    save_on(1, Some(&temp.path().join("delta")), temp.path());
    assert_ne!(SavedModel::open(base.path()).unwrap().rows("fixed", &ids).unwrap(), before);
    base.verify().unwrap();
    assert_eq!(base.rows("fixed", &ids).unwrap(), before);
}

#[test]
fn ranks_that_share_no_folder_upload_and_download_their_own_shards() {
    let temp = tempfile::tempdir().unwrap();
    let commands = SchemeDesc::default()
        .read(r#"cat "${1#far://}""#)
        .list(r#"if [ -d "${1#far://}" ]; then find "${1#far://}" -type f; fi"#)
        .write(r#"file=${1#far://}; mkdir -p "${file%/*}"; cat > "$file""#)
        .remove(r#"rm "${1#far://}""#);
    let storage = StorageDesc::default().scheme("far", commands);
    let far = |name: &str| PathBuf::from(format!("far://{}/{name}", temp.path().display()));
    let files =
        |name: &str| ["base", "delta"].map(|it| tensor_files(&temp.path().join(name).join(it)));
    save_on(1, None, &temp.path().join("plain"));
    save_through(&storage, 3, None, &far("first"));
    save_through(&storage, 2, Some(&far("first/base")), &far("second"));
    assert!(files("first") == files("plain") && files("second") == files("plain"));
    let delta = SavedModel::open_with(far("second/delta"), &storage).unwrap();
    assert_eq!(delta.rows("growing", &[19]).unwrap(), [Some(vec![19.0, 1.0])]);
}
