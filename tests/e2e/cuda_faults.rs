//! Cards, libraries and drivers that are not as usual, on the stand-in. `tests/cuda/run.sh` runs these.

use crate::cuda::counted;
use crate::support::*;

const ONE_STREAM: [&str; 2] = ["dataset.readers=1", "trainer.device=cuda:0"];

/// The folders of the wheels for CUDA 13 and for CUDA 12.
fn wheels() -> (&'static str, &'static str) {
    std::env::var("PYTHONPATH").unwrap().leak().split_once(':').unwrap()
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn what_is_missing_is_named_and_nothing_falls_back_to_the_cpu() {
    let folder = Folder::with_rows(10);
    let only_driver = folder.path("driver");
    std::fs::create_dir(&only_driver).unwrap();
    let libraries =
        std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap()).collect::<Vec<_>>();
    let standin = libraries
        .iter()
        .map(|folder| folder.join("libcuda.so.1"))
        .find(|path| path.exists())
        .unwrap();
    std::os::unix::fs::symlink(standin, only_driver.join("libcuda.so.1")).unwrap();
    for (variable, value, saying) in [
        ("STANDIN_DEVICES", "0", &["sees no GPU", "CUDA_VISIBLE_DEVICES"][..]),
        ("STANDIN_DRIVER_VERSION", "11080", &["only CUDA 11.8", "update"]),
        (
            "STANDIN_MEMORY",
            "20000000",
            &["GPU 0 (Stand-in 0)", "OUT_OF_MEMORY", "lower dataset.batch_size"],
        ),
        ("LD_LIBRARY_PATH", "", &["no NVIDIA driver", "trainer.device = \"cpu\""]),
        ("LD_LIBRARY_PATH", "driver", &["cuBLAS (libcublas.so.13) was not found", "pip install"]),
        (
            "PYTHONPATH",
            "",
            &["NVRTC (libnvrtc.so.13) was not found", "pip install 'nvidia-cuda-nvrtc==13.*'"],
        ),
    ] {
        let machine = folder.with_env(&[(variable, value)]);
        machine.train(&[]).fails(1, saying);
        assert!(!folder.is_dump_complete());
        let doctor = machine.spawn(&["doctor", "--require-gpu"]).finish();
        assert_eq!(doctor.code, Some(1), "{doctor:?}");
        assert_says(&doctor.stdout, &["FAILED", saying[0]]);
    }
    let too_new = [("PYTHONPATH", wheels().0), ("STANDIN_DRIVER_VERSION", "12040")];
    folder.with_env(&too_new).train(&[]).fails(1, &["NVRTC", "pip install nvidia-cuda-nvrtc-cu12"]);
    folder.train(&["trainer.device=cuda:0,2"]).fails(2, &["trainer.device", "no GPU 2", "sees 2"]);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_volta_card_gets_cuda_12_although_its_driver_has_13() {
    let folder = Folder::with_rows(100).with_env(&[("STANDIN_CAPABILITY", "70")]);
    let outcome = folder.train(&["trainer.precision=bf16"]);
    outcome.report();
    assert_says(&outcome.stderr, &["trainer.precision has no effect on sm_70"]);
    folder.with_env(&[("PYTHONPATH", wheels().0)]).train(&[]).fails(
        1,
        &["libnvrtc.so.12", "CUDA 13 has dropped sm_70", "pip install nvidia-cuda-nvrtc-cu12"],
    );
    folder.with_env(&[("STANDIN_CAPABILITY", "61")]).train(&[]).fails(1, &["sm_61", "needs sm_70"]);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_library_that_is_too_new_for_the_driver_does_not_hide_one_that_suits_it() {
    let folder = Folder::with_rows(10);
    let newer = format!("{}/nvidia/cu13/lib", wheels().0);
    std::os::unix::fs::symlink(format!("{newer}/libnvrtc.so.13"), folder.path("libnvrtc.so"))
        .unwrap();
    let path = format!(".:{newer}:{}", std::env::var("LD_LIBRARY_PATH").unwrap()).leak();
    let machine = [
        ("LD_LIBRARY_PATH", &*path),
        ("STANDIN_DRIVER_VERSION", "12040"),
        ("OXTEAM_CACHE_DIR", "cache"),
    ];
    folder.with_env(&machine).train(&ONE_STREAM).report();
    assert_says(&folder.list("cache")[0], &["sm80-nvrtc12.0"]);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_code_from_a_newer_driver_is_an_error_like_any_other() {
    let folder = Folder::with_rows(10).with_env(&[("STANDIN_LAUNCHES_FAIL_WITH", "987")]);
    folder.train(&[]).fails(1, &["cannot launch a kernel: code 987", "oxteam doctor"]);
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_broken_capture_costs_no_batch() {
    let folder = Folder::with_rows(400);
    let (intact, _) = counted(&folder, "train", &ONE_STREAM);
    for (broken, gives_up) in [("2", false), ("1000", true)] {
        let folder = folder.with_env(&[("STANDIN_BREAKS_CAPTURES", broken)]);
        let (report, calls) = counted(&folder, "train", &ONE_STREAM);
        assert_eq!(report["train"], intact["train"]);
        assert_eq!(
            (calls("broken_captures"), calls("graph_launches") == 0),
            (2 + u64::from(gives_up), gives_up)
        );
        assert_eq!(folder.train(&ONE_STREAM).stderr.contains("without CUDA graphs"), gives_up);
    }
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn a_product_for_which_cublaslt_has_no_kernel_is_made_without_it() {
    let (folder, run) =
        (Folder::with_rows(400), [&ONE_STREAM[..], &["trainer.precision=bf16"]].concat());
    let (in_f32, calls) = counted(&folder, "train", &ONE_STREAM);
    assert!(calls("lt_products") > 0 && counted(&folder, "train", &run).1("bf16_products") > 0);
    let (report, calls) =
        counted(&folder.with_env(&[("STANDIN_NO_LT_KERNELS", "1")]), "train", &run);
    assert_eq!((&report["train"], calls("bf16_products")), (&in_f32["train"], 0));
}

#[test]
#[ignore = "needs the CUDA stand-in"]
fn the_plain_path_uses_nothing_of_the_fast_one() {
    let (folder, run) =
        (Folder::with_rows(400), ["trainer.plain_gpu=true", GROWING, "dataset.readers=1"]);
    let (plain, calls) = counted(&folder, "train", &run);
    assert_eq!(["warp_calls", "lt_products", "captures"].map(calls), [0; 3]);
    let (fast, calls) = counted(&folder, "train", &run[1..]);
    assert!(["warp_calls", "lt_products", "captures"].map(calls).iter().all(|count| *count > 0));
    let [plain, fast] = [plain, fast].map(|report| report["train"]["loss"].as_f64().unwrap());
    assert!((plain - fast).abs() < 1e-5, "{plain} and {fast}");
}
