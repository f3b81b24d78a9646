//! What process groups do on every back end. `mpi` and `nccl` run the same cases.

use std::fmt::Debug;
use std::time::Duration;

use oxteam::collective::*;
use oxteam::{ErrorKind, Result};

use crate::launchers::on_threads;
use crate::support::assert_says;

pub const SIZES: [usize; 3] = [2, 3, 4];

#[test]
fn threads_conform() {
    for size in SIZES {
        on_threads(size, |cluster| conform(&cluster, GroupOptions::default()));
    }
}

#[test]
fn a_lone_rank_needs_no_launcher() {
    let world = Cluster::launched().unwrap().init(GroupOptions::default()).unwrap();
    let array = Array::from(vec![1u8, 2]);
    assert_eq!((world.size(), world.all_reduce(&array, Reduce::Sum).unwrap()), (1, array));
}

#[test]
fn a_stall_says_who_waits_for_what_and_ends_every_rank() {
    let errors = on_threads(3, |cluster| {
        let seconds = if cluster.rank() == 0 { 1 } else { 600 };
        let world = cluster.init(GroupOptions::default().timeout(Duration::from_secs(seconds)))?;
        match cluster.rank() {
            2 => world.recv(ElementType::U8, None, 1).map(drop),
            _ => world.barrier(),
        }
    });
    for error in errors {
        fails(error, &["rank 0 has waited 1 s for rank 2 in barrier (call 1 of ring 0)"]);
    }
}

/// One rank's part in the whole suite.
pub fn conform(cluster: &Cluster, options: GroupOptions) {
    let options = options.timeout(Duration::from_secs(50));
    for case in [
        paddles_tensor_array,
        paddles_all_to_all,
        every_type,
        long_arrays,
        uneven_all_to_all,
        dynamic_shapes,
        tasks_overlap,
        rings,
        disagreements,
    ] {
        assert!(!cluster.is_initialized());
        let world = cluster.init(options.clone()).unwrap();
        assert!(cluster.is_initialized());
        assert_eq!(
            (world.rank(), world.size(), world.ring_id()),
            (cluster.rank(), cluster.size(), 0)
        );
        case(cluster, &world).unwrap();
        world.barrier().unwrap();
        cluster.destroy_all();
        assert!(!cluster.is_initialized());
        fails(world.barrier(), &["ring 0 has been destroyed"]);
    }
}

#[track_caller]
fn fails<T>(outcome: Result<T>, saying: &[&str]) {
    assert_says(&outcome.err().expect("the call must fail").to_string(), saying);
}

fn paddles_tensor_array(_: &Cluster, world: &Group) -> Result<()> {
    let list =
        [Array::new([1, 3], vec![0f32, 1.0, 2.0])?, Array::new([1, 3], vec![3f32, 4.0, 5.0])?];
    match world.rank() {
        0 => world.send_list(&list, 1)?,
        1 => assert_eq!(world.recv_list(ElementType::F32, Some(&[&[1, 3], &[1, 3]]), 0)?, list),
        _ => {}
    }
    Ok(())
}

fn paddles_all_to_all(cluster: &Cluster, _: &Group) -> Result<()> {
    let rank = cluster.rank();
    if let Some(pair) = cluster.new_group(&[0, 1])? {
        let output =
            pair.alltoall_single(&Array::new([2, 2], vec![rank as i64; 4])?, None, None)?;
        assert_eq!(output, Array::new([2, 2], vec![0i64, 0, 1, 1])?);
        cluster.destroy_group(&pair)?;
    }
    if let Some(pair) = cluster.new_group(&[0, 1])? {
        let input = Array::new([3, 2], vec![rank as f32; 6])?;
        let task =
            pair.alltoall_single_async(&input, Some(&[1, 2]), Some(&[rank + 1, rank + 1]))?;
        let expected = [vec![0f32; 2 * (rank + 1)], vec![1.0; 2 * (rank + 1)]].concat();
        assert_eq!(task.wait()?, Array::new([2 * (rank + 1), 2], expected)?);
        cluster.destroy_group(&pair)?;
    }
    assert!(cluster.is_initialized());
    Ok(())
}

fn every_type(_: &Cluster, world: &Group) -> Result<()> {
    every_call(world, 3, |n| n as f32)?;
    every_call(world, 3, |n| n as f64)?;
    every_call(world, 3, |n| n as i32)?;
    every_call(world, 3, |n| n)?;
    every_call(world, 3, |n| n as u64)?;
    every_call(world, 3, |n| n as u8)?;
    every_call(world, 0, |n| n as f32)?;
    // Signs and the top bit tell the types apart.
    let last = world.rank() + 1 == world.size();
    let signed = Array::from(vec![if last { -1i64 } else { 1 }]);
    assert_eq!(world.all_reduce(&signed, Reduce::Min)?.values::<i64>()?, [-1]);
    let unsigned = Array::from(vec![if last { u64::MAX } else { 1 }]);
    assert_eq!(world.all_reduce(&unsigned, Reduce::Max)?.values::<u64>()?, [u64::MAX]);
    assert_eq!(
        world.all_reduce(&unsigned, Reduce::Sum)?.values::<u64>()?,
        [world.size() as u64 - 2]
    );
    Ok(())
}

/// These are reduced in slices, and are too long for MPI to send unasked.
fn long_arrays(_: &Cluster, world: &Group) -> Result<()> {
    every_call(world, 20_011, |n| n as f32)?;
    let odd = Array::from(vec![1u8; 300_007]);
    assert!(world.all_reduce(&odd, Reduce::Sum)? == Array::from(vec![world.size() as u8; 300_007]));
    Ok(())
}

/// On arrays with a row of `width` for each rank.
fn every_call<T: Element + PartialEq + Debug>(
    world: &Group,
    width: usize,
    from: fn(i64) -> T,
) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let value = |rank: usize, at: usize| ((rank * 3 + at) % 7 + 1) as i64;
    let rows = |rows: usize, value: &dyn Fn(usize) -> i64| {
        Array::new([rows, width], (0..rows * width).map(|at| from(value(at))).collect())
    };
    let of = |rank: usize| rows(size, &|at| value(rank, at));
    let (own, len) = (of(rank)?, size * width);
    type Fold = fn(i64, i64) -> i64;
    let folds: [(Reduce, Fold); 4] = [
        (Reduce::Sum, |a, b| a + b),
        (Reduce::Product, |a, b| a * b),
        (Reduce::Max, i64::max),
        (Reduce::Min, i64::min),
    ];
    for (how, fold) in folds {
        let reduced = |at: usize| (0..size).map(|rank| value(rank, at)).reduce(fold).unwrap();
        assert_eq!(world.all_reduce(&own, how)?, rows(size, &reduced)?, "{how:?}");
        assert_eq!(
            world.reduce_scatter(&own, how)?,
            rows(1, &|at| reduced(rank * width + at))?,
            "{how:?}"
        );
    }
    assert_eq!(world.broadcast(&own, size - 1)?, of(size - 1)?);
    assert_eq!(world.all_gather(&own)?, rows(size * size, &|at| value(at / len, at % len))?);
    let exchanged = rows(size, &|at| value(at / width, rank * width + at % width))?;
    assert_eq!(world.alltoall_single(&own, None, None)?, exchanged);
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let sending = world.send_async(&own, next)?;
    assert_eq!(world.recv(own.element_type(), Some(own.shape()), previous)?, of(previous)?);
    sending.wait()
}

/// Rank `i` gives rank `j` `i * j` rows, so the first gives and gets none.
fn uneven_all_to_all(_: &Cluster, world: &Group) -> Result<()> {
    let (rank, ranks) = (world.rank(), 0..world.size());
    let sizes: Vec<usize> = ranks.clone().map(|peer| rank * peer).collect();
    let rows = |tag: &dyn Fn(usize) -> usize| {
        Array::from(
            ranks.clone().flat_map(|peer| vec![tag(peer) as i32; rank * peer]).collect::<Vec<_>>(),
        )
    };
    for expected in [None, Some(&sizes[..])] {
        let output =
            world.alltoall_single(&rows(&|peer| 10 * rank + peer), Some(&sizes), expected)?;
        assert_eq!(output, rows(&|peer| 10 * peer + rank));
    }
    Ok(())
}

fn dynamic_shapes(_: &Cluster, world: &Group) -> Result<()> {
    let list = [
        Array::new([], vec![7u64])?,
        Array::new([2, 0, 3], Vec::<u64>::new())?,
        Array::new([2, 1], vec![1u64, 2])?,
    ];
    if world.rank() > 0 {
        world.send(&list[2], 0).and(world.send_list(&list, 0)).and(world.send_list(&[], 0))?;
    }
    for peer in (1..world.size()).rev().filter(|_| world.rank() == 0) {
        assert_eq!(world.recv(ElementType::U64, None, peer)?, list[2]);
        assert_eq!(world.recv_list(ElementType::U64, None, peer)?, list);
        assert_eq!(world.recv_list(ElementType::U64, None, peer)?, []);
    }
    Ok(())
}

/// Calls match in the order of their starts, whatever the order of their waits.
fn tasks_overlap(_: &Cluster, world: &Group) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let number = |n: usize| Array::from(vec![n as i32]);
    let receives = (0..4).map(|_| world.recv_async(ElementType::I32, None, (rank + 1) % size));
    let receives: Vec<_> = receives.collect::<Result<_>>()?;
    // Nobody sends before the barrier.
    assert!(!receives[0].is_completed());
    world.barrier_async()?.wait()?;
    let sums: Vec<_> =
        (0..4).map(|n| world.all_reduce_async(&number(n), Reduce::Sum)).collect::<Result<_>>()?;
    (0..4).try_for_each(|n| world.send(&number(n), (rank + size - 1) % size))?;
    for (n, (sum, received)) in sums.into_iter().zip(receives).enumerate().rev() {
        assert_eq!((sum.wait()?, received.wait()?), (number(n * size), number(n)));
    }
    Ok(())
}

fn rings(cluster: &Cluster, world: &Group) -> Result<()> {
    let (rank, last) = (cluster.rank(), cluster.size() - 1);
    let (ends, lone) = (cluster.new_group(&[last, 0])?, cluster.new_group(&[1])?);
    assert_eq!((ends.is_some(), lone.is_some()), (rank == 0 || rank == last, rank == 1));
    let own = Array::from(vec![rank as u64]);
    if let Some(lone) = lone {
        assert_eq!((lone.ring_id(), lone.rank(), lone.all_gather(&own)?), (2, 0, own.clone()));
    }
    if let Some(ends) = ends {
        assert_eq!((ends.ring_id(), ends.ranks()), (1, &[0, last][..]));
        // A peer is a place in the group, and the rings' messages stay apart.
        if rank == 0 {
            let first = world.send_async(&Array::from(vec![9u64]), last)?;
            cluster.group(1)?.send(&own, 1).and(first.wait())?;
        } else {
            assert_eq!(cluster.group(1)?.recv(ElementType::U64, None, 0)?.values::<u64>()?, [0]);
            assert_eq!(world.recv(ElementType::U64, None, 0)?.values::<u64>()?, [9]);
        }
        cluster.destroy_group(&ends)?;
        fails(cluster.destroy_group(&ends), &["ring 1 has been destroyed"]);
    }
    fails(cluster.group(1), &["no group with ring id 1"]);
    fails(cluster.init(GroupOptions::default()), &["initialised already"]);
    fails(cluster.new_group(&[0, 0]), &["each once"]);
    fails(cluster.new_group(&[0, 9]), &["below"]);
    fails(
        cluster.new_group(&[rank.min(1)]),
        &["rank 0 calls new_group of [0], but rank 1 calls new_group of [1]"],
    );
    Ok(())
}

/// Every rank gets the error, and the group goes on working.
fn disagreements(_: &Cluster, world: &Group) -> Result<()> {
    let (size, last) = (world.size(), world.size() - 1);
    let (odd, theirs) = (world.rank() == last, format!("but rank {last} calls"));
    let floats = Array::from(vec![0f32; size]);
    let sum = |array: &Array| world.all_reduce(if odd { array } else { &floats }, Reduce::Sum);
    let ours = format!("rank 0 calls all_reduce (Sum) of f32 [{size}]");
    fails(sum(&Array::from(vec![0i32; size])), &[&ours, &theirs, "of i32"]);
    fails(
        sum(&Array::new([1, size], vec![0f32; size])?),
        &[&ours, &theirs, &format!("[1, {size}]")],
    );
    fails(
        if odd { world.all_gather(&floats) } else { sum(&floats) },
        &[&ours, &theirs, "all_gather"],
    );
    fails(
        if odd { world.all_reduce(&floats, Reduce::Max) } else { sum(&floats) },
        &[&ours, "(Max)"],
    );
    fails(world.broadcast(&floats, odd.into()), &["broadcast from 0", "broadcast from 1"]);
    fails(world.broadcast(&floats, size), &["the group has"]);
    let expected = vec![if odd { 2 } else { 1 }; size];
    let splits = format!("rank 0 sends 1 row(s) to rank {last}, but rank {last} expects 2");
    fails(world.alltoall_single(&floats, None, Some(&expected)), &[&splits]);
    fails(
        world.alltoall_single(&floats, Some(&expected), None),
        &[&format!("rank {last} cannot"), "add up to"],
    );
    fails(
        world.reduce_scatter(&Array::from(vec![0f32; size + 1]), Reduce::Sum),
        &["do not split evenly"],
    );

    let sent = format!("rank 0 sends (f32 [{size}]), but rank 1 expects");
    for (of, shape, wanted) in [
        (ElementType::F32, Some(&[9][..]), "(f32 [9])"),
        (ElementType::U8, None, "(u8 of any shape)"),
    ] {
        match world.rank() {
            0 => fails(world.send(&floats, 1), &[&sent, wanted]),
            1 => fails(world.recv(of, shape, 0), &[&sent, wanted]),
            _ => {}
        }
    }
    assert_eq!(world.send(&floats, world.rank()).unwrap_err().kind(), ErrorKind::Config);
    fails(floats.values::<f64>(), &["holds f32, not f64"]);
    fails(Array::new([2, 2], vec![0u8; 3]), &["does not hold 3"]);
    assert_eq!(sum(&floats)?, floats);
    Ok(())
}
