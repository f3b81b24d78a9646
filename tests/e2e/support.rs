//! A scratch folder with a small run in it, and ways to look at the outcome.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use oxteam::*;
use serde_json::Value;

/// Only a hang takes this long; it turns one into a failure.
const DEADLINE: Duration = Duration::from_secs(60);

pub const OXTEAM: &str = env!("CARGO_BIN_EXE_oxteam");

pub const CONFIG: &str = r#"
[dataset]
files = ["data.txt"]
batch_size = 16
readers = 2
ins_id = true
slots = [
  { name = "click", type = "label" },
  { name = "dense", type = "float", width = 2 },
  { name = "items", type = "id" },
]

[model]
loss = "loss"
outputs = ["pred"]
tables = [{ name = "emb", dim = 3, rows = 50 }]
layers = [
  { name = "vec", op = "embedding", inputs = ["items"], table = "emb" },
  { name = "features", op = "concat", inputs = ["vec", "dense"] },
  { name = "hidden", op = "linear", inputs = ["features"], units = 8, activation = "relu" },
  { name = "logit", op = "linear", inputs = ["hidden"], units = 1 },
  { name = "pred", op = "sigmoid", inputs = ["logit"] },
  { name = "loss", op = "sigmoid_cross_entropy", inputs = ["logit", "click"] },
]
metrics = [{ name = "auc", op = "auc", inputs = ["pred", "click"] }]

[optimizer]
type = "adagrad"
learning_rate = 0.1

[dump]
fields = ["pred"]
path = "dump"
"#;

pub const GROWING: &str = r#"model.tables=[{ name = "emb", dim = 3 }]"#;

/// Where the tests train. `tests/cuda/run.sh` runs them all again on the CUDA stand-in.
pub fn device() -> String {
    std::env::var("OXTEAM_TEST_DEVICE").unwrap_or_else(|_| "cpu".to_owned())
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn fixture(name: &str) -> Value {
    serde_json::from_slice(&fs::read(repository("tests/fixtures").join(name)).unwrap()).unwrap()
}

/// The strings of a JSON list, as lines.
pub fn text_of(lines: &Value) -> String {
    lines.as_array().unwrap().iter().map(|line| format!("{}\n", line.as_str().unwrap())).collect()
}

/// Row `n` of the data of [`CONFIG`]. It is clicked if its first item is even.
pub fn line(n: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(n as u64);
    let items: Vec<String> = (0..rng.usize(1..=3)).map(|_| rng.usize(..50).to_string()).collect();
    let click = u8::from(items[0].ends_with(['0', '2', '4', '6', '8']));
    format!(
        "1 r{n:06} 1 {click} 2 {:.3} {:.3} {} {}\n",
        rng.f32(),
        -rng.f32(),
        items.len(),
        items.join(" ")
    )
}

pub fn lines(rows: std::ops::Range<usize>) -> String {
    rows.map(line).collect()
}

pub fn ins_ids(rows: impl IntoIterator<Item = usize>) -> Vec<String> {
    rows.into_iter().map(|n| format!("r{n:06}")).collect()
}

pub fn gzip(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < DEADLINE, "still waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Runs `job`, and fails instead of hanging with it.
pub fn within_deadline<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    let thread = std::thread::spawn(job);
    wait_until("the run to end", || thread.is_finished());
    thread.join().unwrap()
}

#[derive(Clone)]
pub struct Folder {
    root: std::sync::Arc<tempfile::TempDir>,
    env: Vec<(&'static str, &'static str)>,
}

impl Folder {
    /// Its name would break any shell line or glob that it were spliced into.
    pub fn new() -> Self {
        Self {
            root: tempfile::Builder::new().prefix("ox $(false) [a]'\"").tempdir().unwrap().into(),
            env: Vec::new(),
        }
    }

    /// The same folder, where the binary gets these variables too.
    pub fn with_env(&self, env: &[(&'static str, &'static str)]) -> Self {
        Self { env: [&self.env, env].concat(), ..self.clone() }
    }

    /// With [`CONFIG`] as `run.toml`, and so many rows in `data.txt`.
    pub fn with_rows(rows: usize) -> Self {
        let folder = Self::new();
        folder.write("run.toml", CONFIG);
        folder.write("data.txt", lines(0..rows));
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(self.path(name))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    /// The lines of all part files in `dump`, file by file.
    pub fn dump(&self) -> Vec<String> {
        let parts = self.list("dump").into_iter().filter(|name| name.starts_with("part-"));
        parts
            .map(|name| self.read(&format!("dump/{name}")))
            .collect::<String>()
            .lines()
            .map(str::to_owned)
            .collect()
    }

    pub fn dumped_ins_ids(&self) -> Vec<String> {
        let mut ids: Vec<String> =
            self.dump().iter().map(|line| line.split('\t').next().unwrap().to_owned()).collect();
        ids.sort();
        ids
    }

    /// As the library reads them, through any gzip and by the markers.
    pub fn read_ins_ids(&self) -> Vec<String> {
        let lines = DumpReader::open(self.path("dump")).unwrap();
        let mut ids: Vec<String> = lines.map(|line| line.unwrap().ins_id().to_owned()).collect();
        ids.sort();
        ids
    }

    fn dumped<T>(&self, field: &str, values: impl Fn(&DumpField) -> T) -> Vec<T> {
        let lines = DumpReader::open(self.path("dump")).unwrap();
        lines.map(|line| values(line.unwrap().field(field).unwrap())).collect()
    }

    /// One field of each line of the dump.
    pub fn dumped_ids(&self, field: &str) -> Vec<Vec<u64>> {
        self.dumped(field, |field| field.ids().unwrap())
    }

    pub fn dumped_floats(&self, field: &str) -> Vec<Vec<f32>> {
        self.dumped(field, DumpField::floats)
    }

    pub fn is_dump_complete(&self) -> bool {
        self.path("dump/_SUCCESS-000").exists()
    }

    pub fn desc(&self, overrides: &[&str]) -> TrainerDesc {
        let device = format!("trainer.device={}", device());
        TrainerDesc::from_file_with(self.path("run.toml"), [&[device.as_str()], overrides].concat())
            .unwrap()
    }

    /// Starts the binary in this folder.
    pub fn spawn(&self, args: &[&str]) -> Running {
        self.launch(Command::new(OXTEAM), args)
    }

    /// Runs a shell script in this folder, in which `"$0"` is the binary.
    pub fn shell(&self, script: &str) -> Outcome {
        self.launch(Command::new("sh"), &["-c", script, OXTEAM]).finish()
    }

    pub fn launch(&self, mut command: Command, args: &[impl AsRef<OsStr>]) -> Running {
        let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        command
            .current_dir(self.root.path())
            .args(args)
            .envs(self.env.iter().copied())
            .stdin(Stdio::null());
        let child = command
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap())
            .spawn()
            .unwrap();
        Running { child, outputs: [stdout, stderr] }
    }

    pub fn start(&self, command: &str, config: &str, overrides: &[&str]) -> Running {
        self.launch(Command::new(OXTEAM), &run_arguments(command, config, overrides))
    }

    pub fn train(&self, overrides: &[&str]) -> Outcome {
        self.start("train", "run.toml", overrides).finish()
    }

    pub fn infer(&self, overrides: &[&str]) -> Outcome {
        self.start("infer", "run.toml", overrides).finish()
    }
}

pub fn run_arguments(command: &str, config: &str, overrides: &[&str]) -> Vec<String> {
    let device = format!("trainer.device={}", device());
    let sets = [device.as_str()]
        .into_iter()
        .chain(overrides.iter().copied())
        .flat_map(|change| ["--set", change]);
    [command, config, "--json"].into_iter().chain(sets).map(str::to_owned).collect()
}

pub struct Running {
    pub child: Child,
    outputs: [fs::File; 2],
}

impl Running {
    /// What it has logged so far.
    pub fn log(&self) -> String {
        let mut bytes = vec![0; self.outputs[1].metadata().unwrap().len() as usize];
        std::os::unix::fs::FileExt::read_exact_at(&self.outputs[1], &mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Sends it a signal such as `TERM`, and waits for its end.
    pub fn signal(mut self, name: &str) -> Outcome {
        if !self.has_ended() {
            assert!(
                Command::new("kill")
                    .args([format!("-{name}"), self.child.id().to_string()])
                    .status()
                    .unwrap()
                    .success()
            );
        }
        self.finish()
    }

    pub fn finish(mut self) -> Outcome {
        wait_until("oxteam to exit", || self.child.try_wait().unwrap().is_some());
        let [stdout, stderr] = self.outputs.each_ref().map(|mut file| {
            std::io::Seek::rewind(&mut file).unwrap();
            std::io::read_to_string(file).unwrap()
        });
        Outcome { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Only this signal lets a launcher end its ranks.
        if let Ok(None) = self.child.try_wait() {
            let _ = Command::new("kill").arg(self.child.id().to_string()).status();
            std::thread::sleep(Duration::from_secs(2));
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[must_use]
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// The one JSON line of a run that succeeded.
    #[track_caller]
    pub fn report(&self) -> Value {
        assert_eq!((self.code, self.stdout.lines().count()), (Some(0), 1), "{self:?}");
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The stdout of a command that succeeded.
    #[track_caller]
    pub fn printed(&self) -> &str {
        assert_eq!(self.code, Some(0), "{self:?}");
        &self.stdout
    }

    #[track_caller]
    pub fn fails(&self, code: i32, saying: &[&str]) {
        assert_eq!((self.code, self.stdout.as_str()), (Some(code), ""), "{}", self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        assert_says(&self.stderr, saying);
    }
}

#[track_caller]
pub fn assert_says(message: &str, saying: &[&str]) {
    for part in saying {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}

/// All parameters as bits, by name.
pub fn weight_bits(trainer: &MultiTrainer) -> Vec<(String, Vec<u32>)> {
    let root = trainer.root_scope();
    root.names()
        .map(|name| {
            (
                name.to_owned(),
                root.get(name).unwrap().floats().iter().map(|w| w.to_bits()).collect(),
            )
        })
        .collect()
}

/// The bytes of each tensor, by name.
pub type Weights = BTreeMap<String, Vec<u8>>;

pub fn saved_weights(model: &Path) -> Weights {
    let bytes = fs::read(model.join("weights.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    tensors.iter().map(|(name, tensor)| (name.to_owned(), tensor.data().to_vec())).collect()
}

/// To 1e-5, with the same ids.
#[track_caller]
pub fn assert_weights_close(found: &Weights, expected: &Weights) {
    assert!(found.keys().eq(expected.keys()));
    for ((name, found), expected) in found.iter().zip(expected.values()) {
        let floats = |bytes: &[u8]| -> Vec<f32> {
            bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
        };
        let close =
            floats(found).into_iter().zip(floats(expected)).all(|(a, b)| (a - b).abs() < 1e-5);
        assert!(
            found == expected
                || (close && found.len() == expected.len() && !name.ends_with(".keys")),
            "{name}"
        );
    }
}

/// A run with no model that dumps its slots in input order.
pub fn echo(slots: &str, fields: &str, data: impl AsRef<[u8]>) -> Folder {
    let folder = Folder::new();
    let dump =
        format!("[dump]\nfields = [{fields}]\npath = \"dump\"\nordered = true\nformat = \"exact\"");
    folder.write(
        "run.toml",
        format!(
            "[dataset]\nfiles = [\"data\"]\nbatch_size = 3\nreaders = 2\nslots = [{slots}]\n{dump}"
        ),
    );
    folder.write("data", data);
    folder
}
