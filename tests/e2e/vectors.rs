//! `trainer.init_vectors`.

use oxteam::*;

use crate::support::*;

const GIVEN: &str = r#"trainer.init_vectors=[{ files = ["FILE"], slot = "items" }]"#;

fn trainer(folder: &Folder, content: &str, overrides: &[&str]) -> Result<MultiTrainer> {
    let mut desc = folder.desc(overrides);
    desc.trainer.init_vectors = vec![VectorsDesc::new([folder.write("vectors", content)], "items")];
    MultiTrainer::builder(desc).build()
}

#[test]
fn rows_start_from_vectors_in_the_usual_forms() {
    let (folder, floats) = (Folder::with_rows(20), [0.5, -1.0, 2.0, 3.0, 4.5, 5.0]);
    for content in [
        "7\t0.5\t-1\t2\n9\t3\t4.5\t5\n",
        "2 3\n7 0.5 -1 2 \n9 3 4.5 5 \n",
        "items,0,1,2\n7,0.5,-1,2\n9,3,4.5,5\n",
        "vector,items\n\"[0.5, -1, 2]\",7\n\"[3, 4.5, 5]\",9\n",
        "{\"id\": 7, \"vector\": [0.5, -1, 2]}\n{\"id\": 9, \"vector\": [3, 4.5, 5]}\n",
    ] {
        let by_id = trainer(&folder, content, &[]).unwrap();
        assert_eq!(by_id.root_scope().rows("emb", &[7, 9]).unwrap().floats(), floats, "{content}");
    }
    let words = ["\"", "café"].map(|word| category_id("words", word));
    let texts =
        ["dataset.slots.items.type=category", "dataset.slots.items.namespace=words", GROWING];
    for (overrides, ids) in [(&texts[..], words), (&texts[..2], words.map(|id| id % 50))] {
        let by_text = trainer(&folder, "\" 0.5 -1 2\ncafé 3 4.5 5\n", overrides).unwrap();
        assert_eq!(by_text.root_scope().rows("emb", &ids).unwrap().floats(), floats);
    }
}

#[test]
fn vectors_that_do_not_fit_are_refused() {
    let folder = Folder::with_rows(20);
    for (content, saying) in [
        ("7,0.5,1\n9,1,1\n", "the vectors have 2 numbers, and `emb` has dim = 3"),
        ("7,0.5,1,1\n7,1,1,1\n", "vectors:2: the key \"7\" is a duplicate"),
        ("7,0.5,1,1\n9,1,inf,1\n", "vectors:2: expected a finite number"),
        ("7,0.5,1,1\n9,1,,1\n", "vectors:2: the vector has 2 numbers"),
        ("7,0.5,1,1\n50,1,1,1\n", "no id 50"),
    ] {
        assert_says(
            &trainer(&folder, content, &[]).unwrap_err().to_string(),
            &["trainer.init_vectors[0]", saying],
        );
    }
}

#[test]
fn saved_weights_come_before_the_vectors() {
    let (folder, given) = (Folder::with_rows(200), GIVEN.replace("FILE", "vectors"));
    folder.write("vectors", "7,0.5,1,1\n9,1,1,1\n");
    let first = folder.train(&[&given, "trainer.output=out"]);
    assert_says(&first.stderr, &["2 rows of the table `emb` start from"]);
    let model = folder.path("out/model");
    let next =
        trainer(&folder, "7,0.5,1,1\n", &[&format!("trainer.init_from={}", model.display())])
            .unwrap();
    let saved = SavedModel::open(model).unwrap().rows("emb", &[7]).unwrap().remove(0).unwrap();
    assert!(
        saved != [0.5, 1.0, 1.0] && next.root_scope().rows("emb", &[7]).unwrap().floats() == saved
    );
}

#[test]
fn a_vector_that_no_row_uses_catches_up_on_its_decay() {
    let (folder, decay) = (Folder::with_rows(20), "optimizer.weight_decay=0.1");
    let [exact, caught_up] = ["optimizer.lazy=false", "optimizer.catch_up=true"].map(|how| {
        let keys = [GROWING, "optimizer.type=sgd", "dataset.readers=1", decay, how];
        let mut trainer = trainer(&folder, "7,1,1,1\n1000,1,1,1\n", &keys).unwrap();
        trainer.train().unwrap();
        trainer.root_scope().rows("emb", &[1000]).unwrap().floats()[0]
    });
    assert!(exact < 0.9999 && (exact - caught_up).abs() < 1e-6, "{exact} {caught_up}");
}
