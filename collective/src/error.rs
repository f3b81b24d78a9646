//! The kinds of error that this crate makes.

use oxteam_base::{Error, ErrorKind};

pub(crate) fn collective_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Collective, message)
}

pub(crate) fn device_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, message)
}
