//! A wrong config is refused with exit code 2, its line, and the likely fix.

use crate::support::*;

#[test]
fn a_mistake_is_shown_on_its_line() {
    for (right, wrong, saying) in [
        (
            "batch_size",
            "batchsize",
            &["run.toml:4:1", "batchsize = 16\n  | ^^^^^^^^^^^^^^", "did you mean `batch_size`?"][..],
        ),
        ("batch_size = 16", "batch_size = \"16\"", &["run.toml:4:1", "a whole number"]),
        ("batch_size = 16", "batch_size = 0", &["run.toml:4:1", "from 1"]),
        ("batch_size = 16", "batch_size = ", &["not valid TOML", "run.toml:4:"]),
        ("[optimizer]", "[optimiser]", &["run.toml:27:2", "did you mean `optimizer`?"]),
        ("\"adagrad\"", "\"adagard\"", &["run.toml:28:1", "did you mean `adagrad`"]),
        ("learning_rate = 0.1", "learning_rate = -1", &["run.toml:29:1", "0 or more"]),
        ("learning_rate = 0.1", "", &["run.toml:27:", "`learning_rate` is missing"]),
        ("width = 2", "widht = 2", &["run.toml:9:", "did you mean `width`?"]),
        ("width = 2", "width = \"all\"", &["run.toml:9:", "a count or \"any\""]),
        (
            "type = \"id\"",
            "type = \"id\", scale = 2",
            &["run.toml:10:", "only a `float` or `weight` slot"],
        ),
        ("type = \"label\"", "type = \"id\"", &["run.toml:23:", "width = 1"]),
        (
            "inputs = [\"features\"]",
            "input = [\"features\"]",
            &["run.toml:20:", "did you mean `inputs`?"],
        ),
        ("units = 8", "unit = 8", &["run.toml:20:", "did you mean `units`?"]),
        ("units = 8", "units = 4000000000000", &["run.toml:20:", "from 1"]),
        ("activation =", "activaton =", &["run.toml:20:", "did you mean `activation`?"]),
        ("\"relu\"", "\"elu\"", &["run.toml:20:", "`relu`"]),
        ("op = \"concat\"", "op = \"concatenate\"", &["run.toml:19:", "did you mean `concat`?"]),
        (
            "op = \"concat\"",
            "op = \"add\"",
            &["run.toml:19:", "`vec` is floats [3], `dense` is floats [2]"],
        ),
        (
            "[\"vec\", \"dense\"]",
            "[\"vec\", \"dens\"]",
            &["run.toml:19:56", "did you mean `dense`?"],
        ),
        ("table = \"emb\"", "table = \"embs\"", &["run.toml:18:", "did you mean `emb`?"]),
        ("inputs = [\"items\"]", "inputs = [\"dense\"]", &["run.toml:18:", "`id` or `category`"]),
        ("name = \"pred\"", "name = \"dense\"", &["run.toml:22:", "already taken"]),
        ("loss = \"loss\"", "loss = \"hidden\"", &["run.toml:14:1", "one value per row"]),
        ("[\"pred\", \"click\"]", "[\"pred\"]", &["run.toml:25:", "a prediction and a label"]),
        (
            "fields = [\"pred\"]",
            "fields = [\"pred\", \"logits\"]",
            &["run.toml:32:19", "did you mean `logit`"],
        ),
        ("data.txt", "dta.txt", &["run.toml:3:10", "No such file"]),
    ] {
        let folder = Folder::with_rows(1);
        assert!(CONFIG.contains(right), "{right}");
        folder.write("run.toml", CONFIG.replace(right, wrong));
        folder.train(&[]).fails(2, saying);
    }
}

#[test]
fn a_wrong_override_is_quoted() {
    let folder = Folder::with_rows(1);
    for (change, saying) in [
        ("trainer.epoch=2", &["--> --set trainer.epoch=2", "did you mean `epochs`?"][..]),
        ("trainr.epochs=2", &["--> --set trainr.epochs=2", "did you mean `trainer`?"]),
        ("dataset.batch_size=many", &["--> --set dataset.batch_size=many", "a whole number"]),
        ("dump.fields=[pred]", &["a list in [brackets]"]),
        ("model.layers.hiden.units=2", &["did you mean `hidden`?"]),
        ("model.layers[2].units=0", &["model.layers[2].units", "--> --set"]),
        ("dataset.batch_size.x=1", &["a single value"]),
        ("epochs", &["section.key=VALUE"]),
        ("trainer.worker=hogwlid", &["did you mean `hogwild`?"]),
        ("trainer.device=gpu", &["trainer.device", "cuda:0,2"]),
        ("trainer.device=cuda:0,0", &["each GPU once"]),
        ("model.tables.emb.device=cuda", &["model.tables[0].device"]),
        ("trainer.mpi_size=0", &["trainer.mpi_size"]),
        ("trainer.mpi_rank=1", &["below trainer.mpi_size"]),
        ("trainer.fetch=los", &["did you mean `loss`"]),
    ] {
        folder.train(&[change]).fails(2, saying);
    }
}

#[test]
fn bad_usage_exits_with_2() {
    let folder = Folder::with_rows(1);
    folder.spawn(&["train"]).finish().fails(2, &["CONFIG"]);
    folder.spawn(&["train", "gone.toml"]).finish().fails(2, &["gone.toml"]);
    folder.spawn(&["synth", "."]).finish().fails(2, &["not empty"]);
}

#[test]
fn paths_are_relative_to_the_config_or_to_the_working_directory() {
    let folder = Folder::new();
    folder.write("sub/run.toml", format!("\u{feff}{}", CONFIG.replace('\n', "\r\n")));
    folder.write("sub/data.txt", lines(0..3));
    folder.write("data.txt", lines(0..5));
    assert_eq!(folder.start("train", "sub/run.toml", &[]).finish().report()["rows_used"], 3);
    assert_eq!(
        folder
            .start("train", "sub/run.toml", &["dataset.files=data.txt", "dump.path=dump"])
            .finish()
            .report()["rows_used"],
        5
    );
    assert_eq!(
        (folder.read("sub/dump/part-000-00000").lines().count(), folder.dump().len()),
        (3, 5)
    );
}

#[test]
fn a_character_that_passes_for_another_is_named() {
    for (right, wrong, saying) in [
        ("size = 16", "size =\u{a0}16", &["run.toml:4:", "no-break", "U+00A0"][..]),
        ("\"adagrad\"", "“adagrad”", &["run.toml:28:", "U+201C", "type a plain \""]),
        ("\"adagrad\"", "\"adagrad\u{200b}\"", &["run.toml:28:", "invisible", "U+200B"]),
    ] {
        let folder = Folder::with_rows(1);
        folder.write("run.toml", CONFIG.replace(right, wrong));
        folder.train(&[]).fails(2, saying);
    }
}
