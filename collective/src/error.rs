//! The kinds of error that this crate makes.

use oxteam_base::{Error, ErrorKind};
pub(crate) use oxteam_cuda::device_error;

pub(crate) fn collective_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Collective, message)
}
