//! `trainer.precision`.

use oxteam::Precision;

use crate::support::*;

#[test]
fn bf16_trains_as_well_as_f32_or_says_that_it_has_no_effect() {
    let folder = Folder::with_rows(4000);
    let train = |precision: &str| {
        // From an empty accumulator, the first steps would magnify any rounding.
        folder.train(&["dataset.readers=1", "optimizer.initial_accumulator=0.01", precision])
    };
    let [plain, rounded] = ["trainer.precision=f32", "trainer.precision=bf16"].map(train);
    let [exact, rough] =
        [&plain, &rounded].map(|it| it.report()["train"]["loss"].as_f64().unwrap());
    let has_effect = Precision::Bf16.is_supported() || device() != "cpu";
    assert!((exact - rough).abs() < 5e-4 && (exact != rough) == has_effect, "{exact} and {rough}");
    assert_eq!(rounded.stderr.contains("trainer.precision has no effect"), !has_effect);
    assert!(!plain.stderr.contains("precision"));
    let narrow = folder.train(&["trainer.precision=bf16", "model.layers.hidden.units=1"]);
    assert_says(&narrow.stderr, &["trainer.precision has no effect without"]);
    train("trainer.precision=f16").fails(2, &["trainer.precision", "bf16"]);
}
