//! `send` and `recv`: a value goes from one rank's program to another's, batch by batch.
//!
//! `send` also passes its input on, gradient and all. No gradient comes back through `recv`.

use std::sync::Arc;

use oxteam_base::config::require;
use oxteam_base::{Result, ValueType};

use crate::device::cuda::View;
use crate::graph::{Access, CudaOp, Launch, LayerSetup, Op, OpRegistry, Step};

/// The other ranks, as a program reaches them.
pub trait Peers: Send + Sync {
    /// A new link to or from `peer` in the group `ring_id`. Both ranks make theirs in the same order.
    fn link(&self, ring_id: usize, peer: usize, sending: bool) -> Arc<dyn PeerLink>;
}

/// One layer's connection to another rank. A shape's first dimension is the number of rows.
pub trait PeerLink: Send + Sync {
    /// Without `wait`, it may return before the peer has the floats.
    fn send(&self, batch: u64, shape: &[usize], floats: &[f32], wait: bool) -> Result<()>;

    /// Fails unless the peer has sent this shape.
    fn receive(&self, batch: u64, shape: &[usize], floats: &mut [f32]) -> Result<()>;
}

struct Transfer {
    link: Arc<dyn PeerLink>,
    of: ValueType,
    /// `None` for `recv`; else whether the step waits for the peer.
    waits: Option<bool>,
}

impl OpRegistry {
    /// Adds `send` and `recv`.
    pub fn add_transfers(&mut self, peers: &Arc<dyn Peers>) {
        for (name, sending) in [("send", true), ("recv", false)] {
            let peers = Arc::clone(peers);
            self.add(name, move |layer| setup(layer, peers.as_ref(), sending));
        }
    }
}

fn setup(
    layer: &mut LayerSetup<'_>,
    peers: &dyn Peers,
    sending: bool,
) -> Result<(Transfer, ValueType)> {
    let link =
        peers.link(layer.optional("ring_id")?.unwrap_or(0), layer.required("peer")?, sending);
    let waits = layer.optional("use_calc_stream")?.unwrap_or(true);
    let of = if sending {
        let [input] = layer.inputs()?;
        layer.expect(!input.is_variable_length(), "one item per row")?;
        input
    } else {
        // Its inputs only say that it runs once they exist.
        layer.requests.raw_ids = true;
        let shape: Vec<usize> = layer.required("shape")?;
        require(!shape.is_empty(), "shape", "is the shape of one row, such as [8]")?;
        ValueType::floats(shape)
    };
    Ok((Transfer { link, of: of.clone(), waits: sending.then_some(waits) }, of))
}

impl Transfer {
    /// Sends the floats, or receives into them.
    fn run(&self, batch: u64, floats: &mut [f32]) -> Result<()> {
        let shape = [&[floats.len() / self.of.width()], self.of.shape()].concat();
        match self.waits {
            Some(wait) => self.link.send(batch, &shape, floats, wait),
            None => self.link.receive(batch, &shape, floats),
        }
    }
}

impl Op for Transfer {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        self.run(step.values.batch.number, output)
    }

    fn backward(&self, _: &mut Step<'_>, _: usize, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    /// `send` works in place, so it has nothing to copy. `recv` adds nothing to its inputs' gradients.
    fn access(&self) -> Access {
        if self.waits.is_some() { Access::InPlace } else { Access::Scatter }
    }

    fn cuda(&self) -> Option<&dyn CudaOp> {
        Some(self)
    }
}

impl CudaOp for Transfer {
    fn launch_forward(&self, step: &mut Launch<'_>, output: View) -> Result<()> {
        let mut floats = vec![0.0; output.len];
        match self.waits {
            Some(_) => {
                step.read(&mut floats, output).and_then(|()| self.run(step.batch, &mut floats))
            }
            None => self.run(step.batch, &mut floats).and_then(|()| step.write(output, &floats)),
        }
    }

    fn launch_backward(&self, _: &mut Launch<'_>, _: usize, _: View) -> Result<()> {
        Ok(())
    }

    fn needs_the_host(&self) -> bool {
        true
    }
}
