//! The exchange of rows and gradients between ranks that divide each table by id.
//!
//! A rank asks each owner for the distinct ids of one or several batches, and later sends it the sum
//! of their gradients. A *lane* is a share of one owner's ids, so that several threads can work on
//! one message. A *route* is one lane of one owner.

mod dense;
mod request;
mod server;
mod wire;

pub use self::dense::DenseShard;
pub use self::request::{BatchIds, MergedIds, Routes};
pub use self::server::RowServer;
