//! The thread pool for bulk work, such as loading, sorting and saving.

use std::sync::{Arc, OnceLock};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::cancel::Cancel;
use crate::debug::opaque_debug;
use crate::error::{Error, ErrorKind, Result};
use crate::supervisor::{Threads, catch_panic, cores, supervise};

/// A `rayon` pool with a thread for each core. Clones share the threads, which start at the first
/// use and are joined when the last clone is dropped.
///
/// A job must never wait for another job, because there may be no thread free to run that one.
#[derive(Clone, Default)]
pub struct Pool(Arc<OnceLock<Result<Running>>>);

opaque_debug!(Pool);

impl Pool {
    /// Runs `job` with this pool behind `rayon`'s parallel iterators. Outside this call they would
    /// start `rayon`'s global pool, which a library must not do. A panic becomes an error.
    pub fn install<T: Send>(&self, job: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let running = self.0.get_or_init(Running::start).as_ref().map_err(Error::clone)?;
        running.pool.install(|| catch_panic(job))
    }

    /// Runs all `jobs` and waits for them. The first error or panic goes to `cancel` and is
    /// returned; jobs that have not started by then are dropped.
    pub fn run<J: FnOnce() -> Result<()> + Send>(
        &self,
        cancel: &Cancel,
        jobs: impl IntoIterator<Item = J>,
    ) -> Result<()> {
        self.run_boxed(cancel, jobs.into_iter().map(|job| Box::new(job) as Job<'_>).collect())
    }

    /// Not generic, so that `rayon`'s machinery is compiled only once.
    fn run_boxed(&self, cancel: &Cancel, jobs: Vec<Job<'_>>) -> Result<()> {
        self.install(|| {
            rayon::scope_fifo(|scope| {
                for job in jobs {
                    scope.spawn_fifo(|_| supervise(cancel, || cancel.check().and_then(|()| job())));
                }
            });
            cancel.check()
        })
    }
}

type Job<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

/// Fields drop in order: the pool tells its threads to end, and then they are joined.
struct Running {
    pool: ThreadPool,
    _threads: Threads,
}

impl Running {
    fn start() -> Result<Self> {
        // Nothing watches this signal, because a job's failure is caught before it ends a thread.
        let mut threads = Threads::new(&Cancel::default());
        let builder = ThreadPoolBuilder::new().num_threads(cores()).spawn_handler(|thread| {
            let name = format!("pool-{}", thread.index());
            let run = move || {
                thread.run();
                Ok(())
            };
            threads.spawn(name, run).map_err(std::io::Error::other)
        });
        let pool = builder.build().map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?;
        Ok(Self { pool, _threads: threads })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_jobs_than_threads_all_run() {
        let mut squares = vec![0; 1000];
        let jobs = squares.iter_mut().enumerate().map(|(n, square)| {
            move || {
                *square = n * n;
                Ok(())
            }
        });
        Pool::default().run(&Cancel::default(), jobs).unwrap();
        assert!(squares.iter().enumerate().all(|(n, square)| *square == n * n));
    }

    #[test]
    fn a_panic_is_an_error_and_the_pool_lives_on() {
        let (pool, cancel) = (Pool::default(), Cancel::default());
        let error = pool.run(&cancel, [|| panic!("boom")]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Panic);
        assert!(cancel.check().is_err());
        assert_eq!(pool.install(|| Ok(rayon::current_num_threads())).unwrap(), cores());
    }
}
