//! Standard input, pipe commands, and other systems' files, through clients that the tests write.

use crate::support::*;

#[test]
fn standard_input_serves_several_epochs_and_a_holdout() {
    let folder = Folder::with_rows(0);
    folder.write("rows.gz", gzip(lines(0..500)));
    let train = |more: &str| {
        folder.shell(&format!(
            "cat rows.gz | \"$0\" train run.toml --json --set dataset.files=- {more}"
        ))
    };
    assert_eq!(train("").report()["rows_used"], 500);
    assert_eq!(folder.dumped_ins_ids(), ins_ids(0..500));
    let report = train("--set trainer.epochs=2 --set eval.holdout=0.2").report();
    assert_eq!(
        report["rows_used"].as_u64().unwrap() / 2 + report["eval"]["rows"].as_u64().unwrap(),
        500
    );
    folder.train(&["dataset.files=-"]).fails(1, &["no rows"]);
}

#[test]
fn a_pipe_command_gets_its_path_as_an_argument_and_may_not_idle() {
    let folder = Folder::with_rows(20);
    let absolute = format!("dataset.files={}", folder.path("data.txt").display());
    assert_eq!(
        folder.train(&[&absolute, r#"dataset.pipe_command=cat - "$1""#]).report()["rows_used"],
        40
    );
    let stuck =
        ["dataset.pipe_command=head -1; echo waiting >&2; sleep 600", "dataset.pipe_timeout=0.3"];
    folder
        .train(&stuck)
        .fails(1, &["data.txt", "no progress for 0.3 s", "dataset.pipe_timeout", "waiting"]);
}

/// Answers as `hadoop fs` does, for the folder `store`.
pub const HADOOP: &str = r#"
for last; do :; done
file=store/${last#*://nn/}
case $1 in
  -ls) pattern=$file; IFS='
'; found=$(find $pattern) || { echo "ls: \`$last': No such file or directory" >&2; exit 1; }
    for f in $found; do
      [ -d "$f" ] && kind=drwxr-xr-x || kind=-rw-r--r--
      echo "$kind   3 etl users        100 2024-01-31 12:00 ${last%%://*}://nn/${f#store/}"
    done ;;
  -cat) cat "$file" ;;
  -mkdir) mkdir -p "$file" ;;
  -put) [ ! -e "$file" ] && [ ! -e "full-${file##*/}" ] || { echo "put: refused" >&2; exit 1; }; cat > "$file" ;;
  -rm) rm "$file" ;;
esac
"#;

fn with_store() -> Folder {
    let folder = Folder::with_rows(0);
    folder.write("hadoop.sh", HADOOP);
    folder.write("store/in $(x)/part-0", lines(0..100));
    folder.write("store/in $(x)/day2/part-1.gz", gzip(lines(100..200)));
    folder.write("store/in $(x)/_SUCCESS", "no data");
    folder.write("store/in $(x)/.part-0.crc", "no data");
    folder
}

#[test]
fn hadoop_folders_are_read_and_dumped_to_through_the_client() {
    let folder = with_store();
    let train = |more: &[&str]| {
        folder.train(
            &[
                &[
                    "storage.hadoop=sh hadoop.sh",
                    "dataset.files=hdfs://nn/in $(x)",
                    "dump.path=afs://nn/out",
                ],
                more,
            ]
            .concat(),
        )
    };
    assert_eq!(train(&["dump.file_num=3", "dump.converter=gzip"]).report()["dump_lines"], 200);
    assert_eq!(
        oxteam::DumpReader::open(folder.path("store/out")).unwrap().map(Result::unwrap).count(),
        200
    );
    assert_eq!(train(&["dataset.files=hdfs://nn/in*/part-*"]).report()["dump_lines"], 100);
    assert_eq!(folder.list("store/out"), ["_SUCCESS-000", "part-000-00000"]);
    assert_says(&folder.read("store/out/_SUCCESS-000"), &["\"lines\": 100"]);

    train(&["dataset.files=hdfs://nn/gone"])
        .fails(1, &["dataset.files[0]", "No such file or directory"]);
    train(&["storage.hadoop=no-such-client fs"]).fails(1, &["no-such-client", "exit status: 127"]);
    train(&["dataset.files=afs://nn/out"]).fails(2, &["would overwrite the input"]);
    train(&["dump.append=true"]).fails(2, &["dump.append"]);
    train(&["dump.converter=cat; exit 4"])
        .fails(1, &["afs://nn/out/part-000-00000", "exit status: 4"]);
    folder.write("full-part-000-00000", "");
    train(&[]).fails(1, &["afs://nn/out/part-000-00000", "put: refused"]);
    assert_eq!(folder.list("store/out"), ["_INCOMPLETE-000"]);
}

#[test]
fn any_other_scheme_goes_through_its_own_commands() {
    let folder = with_store();
    let read = r#"storage.schemes.s3.read=cat "store/${1#s3://b/}""#;
    let list =
        r#"storage.schemes.s3.list=mkdir -p store/out; cd "store/${1#s3://b/}" && find . -type f"#;
    let rows = |overrides: &[&str]| folder.train(overrides).report()["rows_used"].clone();
    folder.train(&["dataset.files=gs://b/x"]).fails(2, &["storage.schemes.gs.read"]);
    assert_eq!(rows(&[read, "dataset.files=s3://b/in $(x)/part-0"]), 100);
    assert_eq!(rows(&[read, list, "dataset.files=s3://b/in $(x)/part-0"]), 100);
    assert_eq!(rows(&[read, list, "dataset.files=s3://b/in $(x)"]), 200);
    let lenient = [&format!("{read} || true"), r#"storage.schemes.s3.list=basename "$1""#];
    assert_eq!(rows(&[lenient[0], lenient[1], "dataset.files=s3://b/in $(x)/part-0"]), 100);
    folder
        .train(&[lenient[0], lenient[1], "dataset.files=s3://b/gone"])
        .fails(2, &["no file matches"]);
    assert_eq!(rows(&[read, list, "dataset.files=s3://b/in*/day?"]), 100);
    folder.train(&[read, list, "dataset.files=s3://b/z*"]).fails(2, &["no file matches"]);
    folder.train(&[read, "dataset.files=s3://b/gone"]).fails(1, &["s3://b/gone", "No such file"]);
    folder
        .train(&[
            "storage.schemes.s3.read=sleep 600",
            "storage.timeout=0.2",
            "dataset.files=s3://b/x",
        ])
        .fails(1, &["storage.timeout"]);

    let dump = [read, list, "dataset.files=s3://b/in $(x)", "dump.path=s3://b/out"];
    folder.train(&dump).fails(2, &["storage.schemes.s3.write"]);
    let write = [
        r#"storage.schemes.s3.write=cat > "store/${1#s3://b/}""#,
        r#"storage.schemes.s3.remove=rm "store/${1#s3://b/}""#,
    ];
    for files in ["dump.file_num=2", "dump.file_num=1"] {
        folder.train(&[&dump[..], &write, &[files]].concat()).report();
    }
    assert_eq!(folder.list("store/out"), ["_SUCCESS-000", "part-000-00000"]);
    assert_eq!(folder.read("store/out/part-000-00000").lines().count(), 200);
}
