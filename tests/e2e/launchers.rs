//! Starting ranks: as threads, and as processes under each MPI. Nothing leaves loopback.

use std::ffi::OsStr;
use std::process::Command;

use oxteam::collective::Cluster;

use crate::support::*;

/// Runs `job` as each of `size` ranks on threads, and returns their results in order.
pub fn on_threads<T: Send + 'static>(
    size: usize,
    job: impl Fn(Cluster) -> T + Send + Sync + 'static,
) -> Vec<T> {
    within_deadline(move || {
        std::thread::scope(|scope| {
            let start = |cluster| scope.spawn(|| job(cluster));
            let threads: Vec<_> = Cluster::threads(size).into_iter().map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    })
}

/// A launcher's command line, up to the number of ranks. The names are Debian's.
#[derive(Clone, Copy)]
pub struct Launcher(pub &'static str);

pub const OPEN_MPI: Launcher = Launcher(
    "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,vader",
);
/// The path between separate machines.
pub const OPEN_MPI_OVER_TCP: Launcher = Launcher(
    "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo",
);
pub const MPICH: Launcher = Launcher("mpirun.mpich -launcher fork -hosts 127.0.0.1 -iface lo");

impl Launcher {
    pub fn start(self, folder: &Folder, ranks: usize, command: &[impl AsRef<OsStr>]) -> Running {
        let mut words = self.0.split(' ');
        let mut launcher = Command::new(words.next().unwrap());
        launcher.args(words).args(["-n", &ranks.to_string()]).env("UCX_TLS", "self,sm");
        folder.launch(launcher, command)
    }

    /// Runs `oxteam COMMAND run.toml --json`.
    pub fn run(self, folder: &Folder, ranks: usize, command: &str, overrides: &[&str]) -> Outcome {
        let words =
            [vec![OXTEAM.to_owned()], run_arguments(command, "run.toml", overrides)].concat();
        self.start(folder, ranks, &words).finish()
    }

    /// Runs `job` on each rank. The ranks are this test binary, running only the calling test.
    pub fn run_test(
        self,
        ranks: usize,
        env: &[(&'static str, &'static str)],
        job: impl FnOnce(Cluster),
    ) {
        const RANK_OF: &str = "OXTEAM_TEST_RANK_OF";
        const DONE: &str = "this rank has passed";
        let launch = format!("{} -n {ranks}", self.0);
        match std::env::var(RANK_OF) {
            Ok(own) if own == launch => {
                let cluster = Cluster::launched().unwrap();
                assert_eq!(cluster.size(), ranks);
                job(cluster);
                std::io::Write::write_all(&mut std::io::stdout(), format!("{DONE}\n").as_bytes())
                    .unwrap();
            }
            // The test goes on to other launches, whose ranks are other processes.
            Ok(_) => {}
            Err(_) => {
                let (binary, thread) = (std::env::current_exe().unwrap(), std::thread::current());
                let test = [
                    binary.to_str().unwrap(),
                    thread.name().unwrap(),
                    "--exact",
                    "--ignored",
                    "--nocapture",
                ];
                let folder = Folder::new().with_env(env).with_env(&[(RANK_OF, launch.leak())]);
                let outcome = self.start(&folder, ranks, &test).finish();
                assert_eq!(outcome.printed().matches(DONE).count(), ranks, "{outcome:?}");
            }
        }
    }
}
