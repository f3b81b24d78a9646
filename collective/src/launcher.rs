//! What a launcher, such as `mpirun` or `srun`, tells this process through the environment.

const OPEN_MPI: &[&str] = &["libmpi.so.40"];
const MPICH: &[&str] = &["libmpi.so.12", "libmpich.so.12"];
pub(crate) const ANY_LIBRARY: Libraries = &[&[OPEN_MPI[0], MPICH[0], MPICH[1]]];

/// Lists of MPI libraries' file names. Every folder is searched for one list before the next.
pub(crate) type Libraries = &'static [&'static [&'static str]];

struct Launcher {
    name: &'static str,
    libraries: Libraries,
    /// The launcher is recognised by this environment variable.
    variable: &'static str,
    /// Whether that variable holds the number of ranks.
    holds_size: bool,
    rank_variable: &'static str,
}

/// An inner launcher comes first, as its ranks inherit an outer one's variables.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        name: "Open MPI's mpirun",
        libraries: &[OPEN_MPI],
        variable: "OMPI_COMM_WORLD_SIZE",
        holds_size: true,
        rank_variable: "OMPI_COMM_WORLD_RANK",
    },
    // Also srun with --mpi=pmi2, which Open MPI may speak too.
    Launcher {
        name: "a PMI launcher",
        libraries: &[MPICH, OPEN_MPI],
        variable: "PMI_SIZE",
        holds_size: true,
        rank_variable: "PMI_RANK",
    },
    Launcher {
        name: "a PMI launcher",
        libraries: &[MPICH],
        variable: "PMI_PORT",
        holds_size: false,
        rank_variable: "PMI_ID",
    },
    Launcher {
        name: "srun",
        libraries: ANY_LIBRARY,
        variable: "SLURM_STEP_NUM_TASKS",
        holds_size: true,
        rank_variable: "SLURM_PROCID",
    },
    Launcher {
        name: "a PMIx launcher",
        libraries: ANY_LIBRARY,
        variable: "PMIX_RANK",
        holds_size: false,
        rank_variable: "PMIX_RANK",
    },
];

/// How this process was launched, as one of what may be several ranks.
#[derive(Clone, Copy)]
pub struct Launch {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks, unless the launcher tells it only to the MPI library.
    pub size: Option<usize>,
    pub(crate) launcher: &'static str,
    pub(crate) libraries: Libraries,
}

impl Launch {
    /// `None` without a launcher, or with one that says that it has started a single rank.
    pub fn detect() -> Option<Self> {
        let mut launches = LAUNCHERS.iter().filter_map(|it| {
            let text = std::env::var(it.variable).ok().filter(|text| !text.is_empty())?;
            let size = if it.holds_size { Some(text.parse().ok()?) } else { None };
            let rank = number(it.rank_variable).unwrap_or(0);
            Some(Self { size, rank, launcher: it.name, libraries: it.libraries })
        });
        launches.next().filter(|launch| launch.size.is_none_or(|size| size > 1))
    }

    /// If MPI cannot be right that there are `seen` ranks, says how many the launcher has started.
    pub(crate) fn contradicts(&self, seen: usize) -> Option<String> {
        // MPICH's launcher says how many are on this machine.
        let least = number("MPI_LOCALNRANKS").unwrap_or(0).max(self.rank.saturating_add(1));
        match self.size {
            Some(size) => (size != seen).then(|| size.to_string()),
            None => (least > seen).then(|| format!("{least} or more")),
        }
    }
}

fn number(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The cores that this process may run on, which a launcher narrows by pinning it.
pub fn allowed_cores() -> Option<usize> {
    #[cfg(target_os = "linux")]
    return rustix::thread::sched_getaffinity(None).ok().map(|cores| cores.count() as usize);
    #[cfg(not(target_os = "linux"))]
    None
}
