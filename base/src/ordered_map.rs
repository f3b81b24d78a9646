//! Running jobs on several threads, and taking their results in the order of the jobs.

use std::collections::VecDeque;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};

use crate::cancel::Cancel;
use crate::error::{Error, Result};
use crate::supervisor::{Threads, catch_panic};

type Work<J, R> = dyn Fn(J) -> Result<R> + Send + Sync;

/// Maps a stream of jobs to results, with a bounded number under way. It has threads of its own,
/// because a job of the [`Pool`](crate::Pool) may be what waits for it.
pub struct OrderedMap<J, R> {
    work: Arc<Work<J, R>>,
    /// `None` if the caller's thread does the work. Dropping it ends the threads.
    jobs: Option<Sender<(J, Sender<Result<R>>)>>,
    results: VecDeque<Receiver<Result<R>>>,
    most: usize,
    _threads: Threads,
}

impl<J: Send + 'static, R: Send + 'static> OrderedMap<J, R> {
    /// With fewer than two `threads`, none is started.
    pub fn new(
        name: &str,
        threads: usize,
        work: impl Fn(J) -> Result<R> + Send + Sync + 'static,
    ) -> Result<Self> {
        let work: Arc<Work<J, R>> = Arc::new(work);
        // Nothing watches this signal, because a job's failure becomes its result.
        let mut started = Threads::new(&Cancel::default());
        let (jobs, queue) = unbounded::<(J, Sender<Result<R>>)>();
        for index in 0..if threads > 1 { threads } else { 0 } {
            let (queue, work) = (queue.clone(), Arc::clone(&work));
            started.spawn(format!("{name}-{index}"), move || {
                queue.iter().for_each(|(job, result)| drop(result.send(catch_panic(|| work(job)))));
                Ok(())
            })?;
        }
        let jobs = (threads > 1).then_some(jobs);
        Ok(Self { work, jobs, results: VecDeque::new(), most: threads, _threads: started })
    }

    /// Starts a job. Once every thread has one, this waits for the oldest result and returns it.
    pub fn push(&mut self, job: J) -> Option<Result<R>> {
        let Some(jobs) = &self.jobs else { return Some((self.work)(job)) };
        let (sender, result) = bounded(1);
        // If the threads were gone, `pop` would say so.
        let _ = jobs.send((job, sender));
        self.results.push_back(result);
        if self.results.len() > self.most { self.pop() } else { None }
    }

    /// Waits for the oldest result, if a job is under way.
    pub fn pop(&mut self) -> Option<Result<R>> {
        Some(self.results.pop_front()?.recv().unwrap_or_else(|error| Err(Error::other(error))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_and_failures_come_in_the_order_of_their_jobs() {
        for threads in [0, 1, 2, 7] {
            let square = |n: u64| {
                std::thread::sleep(std::time::Duration::from_micros(n * 37 % 11 * 50));
                if n == 33 { Err(Error::data("no")) } else { Ok(n * n) }
            };
            let mut map = OrderedMap::new("test", threads, square).unwrap();
            let mut results: Vec<_> = (0..50).filter_map(|n| map.push(n)).collect();
            assert!(results.len() >= 50 - threads);
            results.extend(std::iter::from_fn(|| map.pop()));
            let expected = (0..50).map(|n| (n != 33).then_some(n * n));
            assert!(results.into_iter().map(Result::ok).eq(expected));
        }
    }
}
