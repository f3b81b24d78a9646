//! Buckets of dense gradients, as in PyTorch's DDP. Each can be sent to other ranks as soon as it is
//! complete, while the backward pass goes on.

use crate::exec::Plan;

/// A bucket closes once it has this many floats. Smaller messages would cost more than they overlap.
const BUCKET_FLOATS: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Bucket {
    /// Each parameter's number, its gradient's buffer, and its place in the bucket.
    pub params: Vec<(usize, usize, std::ops::Range<usize>)>,
    pub len: usize,
    /// The task that writes the last of them.
    pub complete_after: usize,
}

impl Plan {
    /// The buckets, in the order in which they are completed.
    pub(crate) fn find_buckets(&self) -> Vec<Bucket> {
        let mut params: Vec<(usize, usize, usize)> = Vec::new();
        for (param, (id, _)) in self.program.params.iter().enumerate() {
            let Some(buffer) = self.gradient_buffer(*id) else { continue };
            params.extend(
                self.tasks
                    .iter()
                    .rposition(|task| task.buffer == buffer)
                    .map(|task| (task, param, buffer)),
            );
        }
        params.sort_unstable();
        let mut buckets: Vec<Bucket> = Vec::new();
        for (task, param, buffer) in params {
            let bucket = match buckets.last_mut() {
                Some(open) if open.len < BUCKET_FLOATS => open,
                _ => buckets.push_mut(Bucket::default()),
            };
            let end = bucket.len + self.program.params[param].1.shape.iter().product::<usize>();
            bucket.params.push((param, buffer, bucket.len..end));
            (bucket.len, bucket.complete_after) = (end, task);
        }
        buckets
    }

    /// The floats of each bucket of gradients.
    pub fn bucket_sizes(&self) -> impl ExactSizeIterator<Item = usize> {
        self.buckets.iter().map(|bucket| bucket.len)
    }
}
