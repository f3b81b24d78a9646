//! What `mpirun` or `srun` says of this process.

/// The launchers: the MPI libraries that may go with each, and its variables for the number of
/// ranks and this one's.
const LAUNCHERS: [(&str, &[&str], &str, &str); 3] = [
    ("Open MPI's mpirun", &[OPEN_MPI], "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    // Also srun with --mpi=pmi2, which Open MPI may speak too.
    ("a PMI launcher", &[MPICH[0], MPICH[1], OPEN_MPI], "PMI_SIZE", "PMI_RANK"),
    ("srun", LIBRARIES, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
];
const OPEN_MPI: &str = "libmpi.so.40";
const MPICH: [&str; 2] = ["libmpi.so.12", "libmpich.so.12"];
pub(crate) const LIBRARIES: &[&str] = &[OPEN_MPI, MPICH[0], MPICH[1]];

/// A launcher's start of several ranks.
#[derive(Clone, Copy)]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    pub(crate) launcher: &'static str,
    pub(crate) libraries: &'static [&'static str],
}

impl Launch {
    /// `None` without a launcher, or with one that has started a single rank.
    pub fn detect() -> Option<Self> {
        let number = |name: &str| std::env::var(name).ok()?.parse().ok();
        let mut launches = LAUNCHERS.into_iter().filter_map(|(launcher, libraries, size, rank)| {
            Some(Self { size: number(size)?, rank: number(rank).unwrap_or(0), launcher, libraries })
        });
        launches.next().filter(|launch| launch.size > 1)
    }
}

/// The cores that this process may run on, which a launcher narrows by pinning it.
pub fn allowed_cores() -> Option<usize> {
    #[cfg(target_os = "linux")]
    return rustix::thread::sched_getaffinity(None).ok().map(|cores| cores.count() as usize);
    #[cfg(not(target_os = "linux"))]
    None
}
