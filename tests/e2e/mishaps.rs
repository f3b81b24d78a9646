//! The ordinary mishaps on which PaddlePaddle 2.6.2 loses rows, crashes or hangs. In each one we
//! train on every row, or fail and name the cause; streaming and in memory, and with a dump.

use oxteam::MultiTrainer;

use crate::support::*;

enum Expected {
    /// So many rows are trained on and dumped.
    Works(u64),
    /// With this exit code and these words.
    Fails(i32, &'static [&'static str]),
}

use Expected::{Fails, Works};

#[track_caller]
fn expect(folder: &Folder, overrides: &[&str], expected: &Expected) {
    for memory in ["dataset.in_memory=false", "dataset.in_memory=true"] {
        let outcome = folder.train(&[&["dataset.batch_size=4", memory], overrides].concat());
        match *expected {
            Works(rows) => assert_eq!(
                ["rows_read", "rows_used", "dump_lines"].map(|key| outcome.report()[key].clone()),
                [rows; 3]
            ),
            Fails(code, saying) => outcome.fails(code, saying),
        }
    }
}

#[test]
fn in_dumping() {
    for rows in [10, 20_000] {
        for (overrides, expected) in [
            (&["dump.converter=exit 1"][..], Fails(1, &["converter `exit 1`", "exit status: 1"])),
            (&["dump.converter=no-such-program"], Fails(1, &["exit status: 127", "not found"])),
            (&["dump.converter=cat; exit 1"], Fails(1, &["exit status: 1"])),
            (&["dump.path=full"], Fails(1, &["full/part-000-00000", "No space left"])),
            (&["dump.path=full", "dump.converter=cat"], Fails(1, &["No space left"])),
        ] {
            let folder = Folder::with_rows(rows);
            std::fs::create_dir(folder.path("full")).unwrap();
            std::os::unix::fs::symlink("/dev/full", folder.path("full/part-000-00000")).unwrap();
            expect(&folder, overrides, &expected);
            assert!(!folder.is_dump_complete() && !folder.path("full/_SUCCESS-000").exists());
        }
    }
    for (overrides, expected) in [
        // Neither the rank nor the size is set.
        (&[][..], Works(10)),
        (&["dump.converter=gzip", "dump.append=true"], Works(10)),
        (&["dump.path=new/folder"], Works(10)),
        (&["dump.path=new/with a space"], Works(10)),
        (&["dump.path=data.txt"], Fails(1, &["cannot create the dump folder data.txt"])),
        (&["dump.fields=perd"], Fails(2, &["no value is named `perd`", "`pred`"])),
        (&["dump.fields=hidden.w"], Fails(2, &["dump.params"])),
        (&["dump.fields=emb@GRAD"], Fails(2, &["only the rows of one batch"])),
        (&["dump.fields=dense", "dataset.slots.dense.shape=[1, 2, 1]"], Works(10)),
        (&["dump.fields=items"], Works(10)),
        (&["trainer.mpi_size=0"], Fails(2, &["trainer.mpi_size"])),
        (&["dump.sample=random", "dump.interval=0"], Fails(2, &["dump.interval"])),
        (&["dump.sample=ins_id", "dataset.ins_id=false"], Fails(2, &["the rows have no ins_id"])),
        (
            &["dump.path=.", "dataset.files=part-000-00000"],
            Fails(2, &["would overwrite the input"]),
        ),
    ] {
        let folder = Folder::with_rows(10);
        folder.write("part-000-00000", lines(0..10));
        expect(&folder, overrides, &expected);
    }
}

#[test]
fn a_second_pass_keeps_the_first_ones_dump_if_asked_to() {
    let folder = Folder::with_rows(10);
    for (overrides, lines) in
        [(&["trainer.epochs=2", "dump.epochs=all"][..], 20), (&["dump.append=true"], 30), (&[], 10)]
    {
        folder.train(overrides).report();
        assert_eq!(folder.dump().len(), lines);
        assert_says(&folder.read("dump/_SUCCESS-000"), &[&format!("\"lines\": {lines}")]);
    }
}

#[test]
fn in_the_sixth_line() {
    for (line, expected) in [
        (
            "1 x 1 0 2 0 0",
            Fails(1, &["data.txt:6: slot `items`: expected its count of values, found nothing"]),
        ),
        ("1 x 1 0 2 0 0 3 7", Fails(1, &["data.txt:6: slot `items`", "found the end of the line"])),
        ("1 x 1 0 2 0 0 0", Works(10)),
        ("1 x 1 0 2 0 0 2 abc 3", Fails(1, &["data.txt:6: slot `items`", "found \"abc\""])),
        (
            "1 x 1 0 3 0 0 0 1 7",
            Fails(1, &["data.txt:6: slot `dense`: expected 2 value(s)", "found 3"]),
        ),
        (
            "1 x 1 0 1 0 1 7",
            Fails(1, &["data.txt:6: slot `dense`: expected 2 value(s)", "found 1"]),
        ),
        (
            "1 x 1 0 2 0 0 1 7 1 8",
            Fails(1, &["data.txt:6: expected nothing after the last slot, found \"1 8\""]),
        ),
        ("", Works(9)),
        (
            "1 x 1 0 2 nan 0 1 7",
            Fails(1, &["data.txt:6: slot `dense`: expected a finite number, found NaN"]),
        ),
        (
            "1 x 1 0 2 0 0 1 500",
            Fails(1, &["data.txt:6: slot `items`: expected an id below 50", "found 500"]),
        ),
    ] {
        let folder = Folder::with_rows(0);
        folder.write("data.txt", format!("{}{line}\n{}", lines(0..5), lines(6..10)));
        expect(&folder, &[], &expected);
    }
}

#[test]
fn in_files_commands_and_set_up() {
    let (folder, ten) = (Folder::with_rows(10), lines(0..10));
    let packed = gzip(lines(0..20_000));
    folder.write("crlf", ten.replace('\n', "\r\n").trim_end());
    folder.write("marked", format!("\u{feff}{ten}\n"));
    folder.write("cut-in-a-line", &packed[..packed.len() / 2]);
    folder.write("cut-at-a-line-end", gzip(lines(0..6)).split_last_chunk::<8>().unwrap().0);
    folder.write("empty", "");
    for (overrides, expected) in [
        (&["dataset.files=crlf"][..], Works(10)),
        (&["dataset.files=marked"], Works(10)),
        (&["dataset.files=cut-in-a-line"], Fails(1, &["cut-in-a-line", "truncated"])),
        (&["dataset.files=cut-at-a-line-end"], Fails(1, &["cut-at-a-line-end", "truncated"])),
        (
            &["dataset.pipe_command=exit 1"],
            Fails(1, &["data.txt", "pipe_command `exit 1`", "exit status: 1"]),
        ),
        (
            &["dataset.pipe_command=head -4; echo oops >&2; exit 3"],
            Fails(1, &["exit status: 3", "oops"]),
        ),
        (
            &["dataset.pipe_command=no-such-program | cat"],
            Fails(1, &["exit status: 127", "not found"]),
        ),
        (
            &[r#"dataset.files=["data.txt", "gone"]"#],
            Fails(2, &["dataset.files[1]", "gone", "No such file"]),
        ),
        (&["dataset.files=*.csv"], Fails(2, &["no file matches *.csv"])),
        (&["eval.files=gone"], Fails(2, &["eval.files[0]", "gone"])),
        (
            &["dataset.files=hdfs:/data", "storage.hadoop=no-such-client"],
            Fails(1, &["hdfs:/data", "not found"]),
        ),
        (&["dataset.files=[]"], Fails(2, &["the file list is empty"])),
        (&["dataset.files=empty"], Fails(1, &["no rows"])),
        (&["dataset.readers=4"], Works(10)),
        (&["dataset.shuffle=global"], Works(10)),
    ] {
        expect(&folder, overrides, &expected);
        assert_eq!(folder.is_dump_complete(), matches!(expected, Works(_)));
        let _ = std::fs::remove_dir_all(folder.path("dump"));
    }
}

#[test]
fn nothing_need_be_loaded_first_and_later_passes_take_any_thread_count() {
    let folder = Folder::with_rows(10);
    let mut trainer = MultiTrainer::new(folder.desc(&["dataset.in_memory=true"])).unwrap();
    for readers in [1, 3] {
        trainer.set_readers(readers).unwrap();
        assert_eq!(trainer.train().unwrap().dump_lines, 10);
    }
}
