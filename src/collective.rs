//! Process groups: ranks that exchange arrays, as threads of one process or as an MPI job.
//!
//! A [`Cluster`] is one rank's handle. [`Cluster::launched`] gives that of this process under
//! `mpirun` or `srun`, and [`Cluster::threads`] needs nothing installed:
//!
//! ```
//! use oxteam::collective::*;
//!
//! let run = |cluster: Cluster| -> oxteam::Result<()> {
//!     let world = cluster.init(GroupOptions::default())?;
//!     let own = Array::from(vec![world.rank() as i64 + 1, 10]);
//!     let sum = world.all_reduce_async(&own, Reduce::Sum)?;
//!     if world.rank() == 0 {
//!         world.send(&Array::new([1, 3], vec![0f32, 1.0, 2.0])?, 1)?;
//!     } else {
//!         assert_eq!(world.recv(ElementType::F32, None, 0)?.shape(), [1, 3]);
//!     }
//!     assert_eq!(sum.wait()?.values::<i64>()?, [3, 20]);
//!     cluster.destroy_all();
//!     Ok(())
//! };
//! let threads: Vec<_> = Cluster::threads(2).into_iter().map(|rank| std::thread::spawn(move || run(rank))).collect();
//! threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
//! # Ok::<(), oxteam::Error>(())
//! ```

pub use oxteam_collective::{
    Array, Cluster, Element, ElementType, Group, GroupOptions, Reduce, Task,
};
