//! The `oxteam` command. The Python package builds it as a library too, and calls [`run`].

mod console;
mod limits;
mod progress;
mod signals;
mod storage;
mod summary;

mod compare;
mod doctor;
mod dump;
mod follow;
mod importance;
mod init;
mod recommend;
mod run;
mod saved;
mod serve;
mod setup;
mod synth;
mod tune;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use oxteam::ErrorKind;

/// Trains click-through-rate and recommender models from files, and dumps any per-row value.
#[derive(Parser)]
#[command(
    name = "oxteam",
    version,
    after_help = "\
Examples:
  oxteam init clicks.csv --label clicked > ctr.toml && oxteam train ctr.toml
  oxteam synth demo && oxteam train demo/train.toml
  oxteam train demo/train.toml --set trainer.epochs=5 --set checkpoint.every_seconds=60 --resume
  oxteam predict demo/out/model demo/test
  oxteam infer demo/train.toml --set dataset.files=demo/test --set dump.path=scores

Exit codes: 0 done, 1 the run failed, 2 bad usage or config."
)]
enum Command {
    /// Look at data files, and print a commented config that trains on them
    #[command(
        after_help = "Examples:\n  oxteam init clicks.csv --label clicked > ctr.toml\n  oxteam init 'logs/*.parquet' --label clicked --model deepfm > ctr.toml\n  oxteam init log.csv --model sasrec --user user --item item --time ts > next.toml"
    )]
    Init(init::InitArgs),
    /// Train, evaluate and dump
    #[command(
        after_help = "Examples:\n  oxteam train ctr.toml --set trainer.epochs=3 --set checkpoint.every_seconds=600 --resume\n  oxteam train ctr.toml --follow\n  mpirun -n 4 --bind-to none oxteam train ctr.toml"
    )]
    Train(run::TrainArgs),
    /// Run forward only over labelled rows, with the weights of trainer.init_from or else OUTPUT/model
    #[command(
        after_help = "Example:\n  oxteam infer ctr.toml --set dataset.files=yesterday.csv --set dump.fields=pred --set dump.path=scores"
    )]
    Infer(run::RunArgs),
    /// Check a config and read all its data; show shapes, placement, stages and a memory estimate
    #[command(after_help = "Examples:\n  oxteam check ctr.toml\n  oxteam check ctr.toml --expand")]
    Check(run::CheckArgs),
    /// Train a config with many settings, and print the config that scores best on held-out rows
    #[command(
        after_help = "Example:\n  oxteam tune ctr.toml --metric auc --minutes 30 > best.toml"
    )]
    Tune(tune::TuneArgs),
    /// Show runs' metrics beside the settings that differ, and whether their AUCs differ beyond noise
    #[command(after_help = "Example:\n  oxteam compare out tuned --page comparison.html")]
    Compare(compare::CompareArgs),
    /// Rank the slots by how much worse the trained model scores when each is shuffled
    #[command(after_help = "Example:\n  oxteam importance ctr.toml --set eval.files=yesterday.csv")]
    Importance(importance::ImportanceArgs),
    /// Score files with a saved model: one line for each row, in order
    #[command(after_help = "Example:\n  oxteam predict out/model new.csv > scores.tsv")]
    Predict(saved::PredictArgs),
    /// Print each user's best items from a retrieval model: user, item and score, between tabs
    #[command(after_help = "Example:\n  oxteam recommend out/model log.csv --top 10 > items.tsv")]
    Recommend(recommend::RecommendArgs),
    /// List what `train --follow` has done with each period, or accept or skip one
    #[command(
        after_help = "Examples:\n  oxteam periods out\n  oxteam periods out --accept 2026-03-01/14"
    )]
    Periods(follow::PeriodsArgs),
    /// Make an older published version the current one, or end that
    #[command(
        after_help = "Examples:\n  oxteam rollback out/published --to 41\n  oxteam rollback out/published --release"
    )]
    Rollback(follow::RollbackArgs),
    /// Answer requests for scores over HTTP, and take each new version as it is published
    #[command(
        after_help = "Example:\n  oxteam serve out/published --port 8000\n  curl localhost:8000/predict -d '{\"user\": \"u7\", \"rows\": [{\"ad\": \"a1\"}, {\"ad\": \"a2\"}]}'"
    )]
    Serve(serve::ServeArgs),
    /// Show what a model or checkpoint holds, or the rows of some ids
    #[command(after_help = "Example:\n  oxteam inspect out/checkpoints")]
    Inspect(saved::InspectArgs),
    /// Write a model or checkpoint as ONNX, PaddlePaddle's parameters or TSV, or its items' vectors
    #[command(after_help = "Example:\n  oxteam export out/model --format onnx --output ctr.onnx")]
    Export(saved::ExportArgs),
    /// Work with dump folders
    #[command(subcommand)]
    Dump(dump::DumpCommand),
    /// Write generated click data, and a config that trains on it
    #[command(after_help = "Example:\n  oxteam synth demo && oxteam train demo/train.toml")]
    Synth(synth::SynthArgs),
    /// Report the CPU, GPUs, CUDA libraries and MPI, and test every op on each GPU; under mpirun,
    /// test that the ranks reach each other
    #[command(after_help = "Examples:\n  oxteam doctor --require-gpu\n  mpirun -n 2 oxteam doctor")]
    Doctor(doctor::DoctorArgs),
    /// Print a JSON schema of the config, for editors
    #[command(
        after_help = "Example:\n  oxteam schema > oxteam.json    # and start a config with: #:schema ./oxteam.json"
    )]
    Schema,
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "Example:\n  source <(oxteam completions bash)")]
    Completions(setup::CompletionsArgs),
}

#[allow(dead_code, reason = "the Python package has its own")]
fn main() -> ExitCode {
    run(std::env::args_os().collect()).into()
}

/// Runs a command, and returns its exit code. It takes over the process's signals and logging, and
/// exits by itself on bad usage.
pub fn run(arguments: Vec<OsString>) -> u8 {
    hide_decoder_panics();
    if let Err(error) = limits::report_as_errors() {
        return finish(Err(error));
    }
    let outcome = match Command::parse_from(arguments) {
        Command::Train(args) => run::train(&args),
        Command::Periods(args) => follow::periods(&args),
        Command::Rollback(args) => follow::rollback(&args),
        Command::Serve(args) => serve::run(args),
        Command::Infer(args) => run::infer(&args),
        Command::Predict(args) => saved::predict(args),
        Command::Recommend(args) => recommend::run(args),
        Command::Inspect(args) => saved::inspect(&args),
        Command::Export(args) => saved::export(args),
        Command::Init(args) => init::run(args),
        Command::Check(args) => run::check(&args),
        Command::Tune(args) => tune::run(&args),
        Command::Compare(args) => compare::run(&args),
        Command::Importance(args) => importance::run(&args),
        Command::Dump(command) => return finish(dump::run(&command)),
        Command::Synth(args) => synth::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Schema => setup::schema(),
        Command::Completions(args) => setup::completions(&args, Command::command()),
    };
    finish(outcome.map(|()| 0))
}

fn finish(outcome: oxteam::Result<u8>) -> u8 {
    let error = match outcome {
        Ok(code) => return code,
        Err(error) => error,
    };
    // With stderr closed, the exit code is all that can be said.
    let _ = std::io::stderr().write_all(format!("error: {error}\n").as_bytes());
    if error.kind() == ErrorKind::Config { 2 } else { 1 }
}

/// The Parquet decoder panics on some damaged files, which the reader then reports as an error.
pub fn hide_decoder_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let in_decoder =
            |file: &str| ["/parquet-", "/bytes-"].iter().any(|name| file.contains(name));
        if !panic.location().is_some_and(|location| in_decoder(location.file())) {
            report(panic);
        }
    }));
}
