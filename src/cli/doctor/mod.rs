//! `oxteam doctor`: what this machine offers, and whether it works.

mod cases;
mod trials;

use oxteam::collective::Cluster;
use oxteam::{Error, ErrorKind, Result};

use crate::console;

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// Fail if there is no GPU. Under mpirun, also sum over NCCL, with a GPU for each rank
    #[arg(long)]
    require_gpu: bool,
}

/// Prints findings as they come, and counts the faults.
#[derive(Default)]
struct Findings {
    faults: usize,
}

impl Findings {
    fn note(&mut self, subject: &str, finding: Result<String>) -> Result<()> {
        self.faults += usize::from(finding.is_err());
        let text = finding.unwrap_or_else(|error| format!("FAILED: {error}"));
        console::print(&format!("{subject:9} {text}"))
    }
}

pub fn run(args: &DoctorArgs) -> Result<()> {
    let (mut findings, cluster) = (Findings::default(), Cluster::launched()?);
    if cluster.size() > 1 {
        let finding = trials::exchange(&cluster, args.require_gpu)?;
        return if cluster.rank() == 0 { findings.note("ranks", Ok(finding)) } else { Ok(()) };
    }
    findings.note("oxteam", Ok(env!("CARGO_PKG_VERSION").to_owned()))?;
    findings.note("CPU", Ok(describe_cpu()))?;
    findings.note("", trials::train("cpu"))?;

    // Only a job of several processes needs MPI, and only one of several GPUs needs NCCL.
    let optional =
        |found: Result<String>| Ok(found.unwrap_or_else(|error| format!("none: {error}")));
    findings.note("MPI", optional(oxteam_collective::probe_mpi()))?;
    findings.note("NCCL", optional(oxteam_collective::probe_nccl()))?;

    let cuda = oxteam_engine::probe_cuda();
    if cuda.gpus.is_none() && !args.require_gpu {
        findings
            .note("CUDA", Ok("no NVIDIA driver was found, so only the CPU can train".to_owned()))?;
    } else {
        let usable = cuda.libraries.iter().all(|(_, found)| found.is_ok());
        cuda.libraries.into_iter().try_for_each(|(name, found)| findings.note(name, found))?;
        match cuda.gpus {
            Some(Ok(gpus)) => examine_gpus(&mut findings, gpus, usable)?,
            Some(Err(error)) => findings.note("GPUs", Err(error))?,
            None => {}
        }
    }
    match findings.faults {
        0 => console::print("everything that was found works"),
        faults => Err(Error::new(ErrorKind::Device, format!("{faults} check(s) failed"))),
    }
}

fn examine_gpus(findings: &mut Findings, gpus: Vec<String>, usable: bool) -> Result<()> {
    let several = gpus.len() > 1;
    for (ordinal, description) in gpus.into_iter().enumerate() {
        findings.note(&format!("GPU {ordinal}"), Ok(description))?;
        if usable {
            let device = format!("cuda:{ordinal}");
            for finding in trials::compare_paths(&device, 0) {
                findings.note("", finding)?;
            }
            if ordinal > 0 {
                let [plain, fast] = trials::compare_paths(&format!("cuda:0,{ordinal}"), 1);
                let passed = "and so they do with the layers on GPU 0, and the tables on both";
                findings.note("", plain.and(fast).map(|_| passed.to_owned()))?;
            }
            findings.note("", trials::try_bf16(&device))?;
            findings.note("", trials::train(&device))?;
        }
    }
    if usable && several { findings.note("all GPUs", trials::train("cuda")) } else { Ok(()) }
}

fn describe_cpu() -> String {
    let (cores, vectors) = (oxteam_base::cores(), oxteam_engine::vector_instructions());
    let has = if oxteam::Precision::Bf16.is_supported() { "has" } else { "lacks" };
    let arch = std::env::consts::ARCH;
    format!("{arch}, {cores} core(s) available, kernels use {vectors}, and it {has} AVX-512 BF16")
}
