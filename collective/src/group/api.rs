//! A group's public calls, each in a form that blocks and one that returns a task.

use oxteam_base::Result;

use super::{Group, Task};
use crate::array::{Array, ElementType, Reduce};

macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident, $background:ident = $begin:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        impl Group {$(
            $(#[$doc])*
            pub fn $name(&self, $($argument: $type),*) -> Result<$output> {
                self.$begin($($argument),*)?()
            }

            #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), ") in the background.")]
            pub fn $background(&self, $($argument: $type),*) -> Result<Task<$output>> {
                Task::start(self, self.$begin($($argument),*)?)
            }
        )*}
    };
}

calls! {
    /// Returns once every member has called it.
    barrier, barrier_async = begin_barrier() -> ();

    /// The members' arrays, reduced element by element.
    all_reduce, all_reduce_async = begin_all_reduce(array: &Array, how: Reduce) -> Array;

    /// The array of the member `root`. The others pass an array of the same type and shape.
    broadcast, broadcast_async = begin_broadcast(array: &Array, root: usize) -> Array;

    /// The members' arrays, joined along their first dimension in the order of the ranks.
    all_gather, all_gather_async = begin_all_gather(array: &Array) -> Array;

    /// This member's equal share of the rows of the reduced arrays.
    reduce_scatter, reduce_scatter_async = begin_reduce_scatter(array: &Array, how: Reduce) -> Array;

    /// Splits the rows among the members, `in_split_sizes[j]` for member `j` or else evenly, and
    /// returns the rows that this one has received, in the order of the ranks. `out_split_sizes`
    /// says how many each member must send; without it, any number will do.
    alltoall_single, alltoall_single_async = begin_alltoall_single(
        array: &Array, in_split_sizes: Option<&[usize]>, out_split_sizes: Option<&[usize]>
    ) -> Array;

    /// Returns once the member `peer` has received the array. So of two ranks that send to each
    /// other, one must receive first or send in the background.
    send, send_async = begin_send(array: &Array, peer: usize) -> ();

    /// The next array that `peer` sends. Without a shape, it may have any.
    recv, recv_async = begin_recv(of: ElementType, shape: Option<&[usize]>, peer: usize) -> Array;

    /// Sends a list of arrays, as [`send`](Self::send) does one.
    send_list, send_list_async = begin_send_list(arrays: &[Array], peer: usize) -> ();

    /// The next list that `peer` sends. Without shapes, it may have any length and shapes.
    recv_list, recv_list_async = begin_recv_list(
        of: ElementType, shapes: Option<&[&[usize]]>, peer: usize
    ) -> Vec<Array>;
}
