//! Keeping calls that wait for a whole device apart from the work that they would break.
//!
//! Freeing memory, destroying a cuBLAS handle and their like may wait for every stream of a GPU.
//! That invalidates another thread's stream capture, and can deadlock with an NCCL call that is in
//! flight. The driver belongs to the process, so this lock does too.

use parking_lot::{Condvar, Mutex};

/// The number of [`NoDeviceWaits`] that exist.
static HOLDERS: Mutex<usize> = Mutex::new(0);
static RELEASED: Condvar = Condvar::new();

/// While one exists, calls that may wait for a whole device are held back. Its own thread must not
/// make one, and so must not allocate or free.
///
/// A waiting call does not hold back a new one of these, as it would under a fair lock: the other
/// end of an NCCL call in flight may be a thread of this process.
pub struct NoDeviceWaits(());

impl NoDeviceWaits {
    /// Waits for any such call that has begun.
    pub fn begin() -> Self {
        *HOLDERS.lock() += 1;
        Self(())
    }
}

impl Drop for NoDeviceWaits {
    fn drop(&mut self) {
        *HOLDERS.lock() -= 1;
        RELEASED.notify_all();
    }
}

/// Makes a call that may wait for a whole device, once no [`NoDeviceWaits`] exists.
pub fn waiting_for_device<T>(call: impl FnOnce() -> T) -> T {
    let mut holders = HOLDERS.lock();
    RELEASED.wait_while(&mut holders, |holders| *holders > 0);
    call()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::{Blas, Context, Memory, Stream, device_count};

    #[test]
    #[ignore = "needs the CUDA stand-in; tests/cuda/run.sh builds it and runs this"]
    fn another_threads_frees_do_not_break_a_capture() {
        let context = device_count().and_then(|_| Context::retain(0)).unwrap();
        let stream = Stream::new(&context).unwrap();
        let doomed = (Blas::new(&stream, false).unwrap(), Memory::new(&context, 4).unwrap());
        std::thread::scope(|scope| {
            let captured = stream.capture(|| {
                scope.spawn(|| drop(doomed));
                std::thread::sleep(Duration::from_millis(100));
                Ok(())
            });
            captured.map(drop).unwrap();
        });
    }
}
