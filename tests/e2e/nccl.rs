//! Sums and process groups in GPU memory, on the NCCL stand-in. `tests/cuda/run.sh` runs these.

use oxteam::collective::{Array, ElementType, GroupOptions, Reduce};
use serde_json::Value;

use crate::conformance::{SIZES, conform};
use crate::launchers::*;
use crate::support::*;

const FOUR_GPUS: &[(&str, &str)] = &[("STANDIN_DEVICES", "4")];

#[test]
#[ignore = "needs the CUDA stand-in"]
fn nccl_conforms() {
    for size in SIZES {
        OPEN_MPI.run_test(size, FOUR_GPUS, |cluster| {
            conform(&cluster, GroupOptions::default().gpu(cluster.rank()))
        });
    }
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn threads_conform_over_nccl() {
    on_threads(2, |cluster| conform(&cluster, GroupOptions::default().gpu(cluster.rank())));
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn the_doctor_sums_over_a_launchers_gpus() {
    let outcome = OPEN_MPI.start(&Folder::new(), 2, &[OXTEAM, "doctor", "--require-gpu"]).finish();
    assert_says(outcome.printed(), &["the right sum over MPI and NCCL"]);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_shared_or_missing_gpu_is_an_error_on_every_rank() {
    for (gpus, saying) in [([1, 1], "do two ranks share a GPU"), ([0, 7], "there is no GPU 7")] {
        let init = move |cluster: oxteam::collective::Cluster| {
            cluster.init(GroupOptions::default().gpu(gpus[cluster.rank()]))
        };
        on_threads(2, init)
            .into_iter()
            .for_each(|outcome| assert_says(&outcome.err().unwrap().to_string(), &[saying]));
    }
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn gpus_of_one_process_or_many_sum_over_nccl_as_the_cpu_does() {
    let folder = Folder::with_rows(20 * 4 * 16 - 7)
        .with_env(FOUR_GPUS)
        .with_env(&[("STANDIN_LOG", "calls.json")]);
    let run = [
        "trainer.output=out",
        "trainer.overwrite=true",
        "trainer.worker=sync",
        "trainer.batches_per_step=4",
        "dataset.readers=4",
    ];
    let with = |change| [&run[..], &[change]].concat();
    let weights = |outcome: Outcome| (outcome.report(), saved_weights(&folder.path("out/model"))).1;
    let calls = |name: &str| {
        let calls: Value = serde_json::from_str(&folder.read("calls.json")).unwrap();
        assert!(calls["leaked"] == 0 && calls["nccl_aborts"].is_null());
        calls[name].as_u64().unwrap_or(0)
    };
    let expected = weights(folder.train(&with("trainer.device=cpu")));
    let on_one = weights(folder.train(&with("trainer.device=cuda:0")));
    assert_weights_close(&on_one, &expected);
    assert_eq!(calls("nccl_sends"), 0);
    assert!(weights(folder.train(&run)) == on_one && calls("nccl_sends") > 0);
    assert_weights_close(&weights(folder.train(&with("trainer.nccl=false"))), &expected);
    assert_eq!(calls("nccl_sends"), 0);
    for ranks in [2, 4] {
        assert_weights_close(&weights(OPEN_MPI.run(&folder, ranks, "train", &run)), &expected);
        assert_eq!(calls("nccl_collectives"), 20);
    }
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_call_that_nccl_never_ends_has_a_deadline() {
    for (fault, saying) in
        [("STANDIN_NCCL_STALLS", "the sum of"), ("STANDIN_NCCL_NEVER_CONNECTS", "the making of")]
    {
        let folder = Folder::with_rows(1000).with_env(&[(fault, "1")]);
        OPEN_MPI
            .run(&folder, 2, "train", &["trainer.timeout=5"])
            .fails(1, &["has waited 5 s for NCCL in", saying]);
    }
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn the_gpus_of_one_process_have_deadlines_too() {
    let run = ["trainer.worker=sync", "trainer.batches_per_step=2", "trainer.timeout=1"];
    let with = |fault| Folder::with_rows(1000).with_env(&[(fault, "1")]).train(&run);
    for (fault, saying) in [
        ("STANDIN_NCCL_NEVER_CONNECTS", "the connecting of"),
        ("STANDIN_NCCL_NEVER_REACHES_PEERS", "the gathering of"),
    ] {
        with(fault).fails(1, &["has waited 1 s for NCCL in", saying]);
    }
    with("STANDIN_NCCL_NEVER_CLOSES").report();
}

/// The stand-in aborts if two communicators have calls in flight on one device, or if memory is
/// freed while any has.
#[test]
#[ignore = "needs the CUDA stand-in"]
fn groups_that_share_gpus_may_be_called_at_once_and_in_any_order() {
    on_threads(2, |cluster| {
        let (rank, options) = (cluster.rank(), GroupOptions::default().gpu(cluster.rank()));
        let mut groups =
            [cluster.init(options).unwrap(), cluster.new_group(&[0, 1]).unwrap().unwrap()];
        groups.rotate_left(rank);
        for round in 1..=6 {
            // Each round's arrays outgrow the staging memory, which is then freed.
            let ones = Array::from(vec![1i32; 100_000 << (round / 2)]);
            let sums =
                groups.each_ref().map(|group| group.all_reduce_async(&ones, Reduce::Sum).unwrap());
            let sent = groups[0].send_async(&ones, 1 - rank).unwrap();
            assert_eq!(groups[1].recv(ElementType::I32, None, 1 - rank).unwrap(), ones);
            sent.wait().unwrap();
            for sum in sums {
                assert!(sum.wait().unwrap() == Array::from(vec![2i32; 100_000 << (round / 2)]));
            }
        }
    });
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn the_real_library_has_every_call() {
    let folder = std::env::var("OXTEAM_TEST_REAL_NCCL").unwrap().leak();
    let outcome =
        Folder::new().with_env(&[("LD_LIBRARY_PATH", folder)]).spawn(&["doctor"]).finish();
    assert_says(outcome.printed(), &["NCCL      2.32."]);
}
