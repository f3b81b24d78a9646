//! Every op against a naive reference in doubles, and every gradient against that reference's
//! finite differences, on odd sizes, empty slots and repeated ids.

mod candidates;
mod cases;
mod harness;
mod optimizers;

use std::collections::BTreeSet;

#[test]
fn every_op_has_a_case_and_is_documented() {
    let cases = cases::all();
    let mut tested: BTreeSet<&str> =
        cases.iter().flat_map(|case| &case.layers).map(|layer| layer.op.as_str()).collect();
    // The presets' tests compare these with PyTorch's, and the gradients too.
    tested.extend(["attention", "batch_norm", "bpr", "candidate_softmax", "gap_embedding", "gelu"]);
    tested.extend(["l2_normalize", "position_embedding", "sequence_softmax", "silu"]);
    let ops = oxteam_engine::builtin_ops();
    assert_eq!(tested, ops.names().collect());
    let manual = include_str!("../../../docs/models.md");
    for op in ops.names() {
        assert!(manual.contains(&format!("| `{op}` |")), "docs/models.md lacks `{op}`");
    }
}

#[test]
fn ops_and_gradients_match_their_references() {
    for case in cases::all() {
        // 37 rows cross the embedding's tiles; the smaller batches then reuse larger buffers.
        harness::check(&case, &[37, 1, 5]);
    }
}
