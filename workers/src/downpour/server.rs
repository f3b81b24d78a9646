//! A rank as a parameter server, for its shard of the tables and its share of the dense weights.

use std::collections::{HashMap, VecDeque};

use oxteam_base::{Error, ErrorKind, Result};
use oxteam_collective::Channel;
use oxteam_engine::{DenseShard, Gradients, RankGradients, Routes, RowServer};
use parking_lot::Mutex;

use crate::rounds::{Header, Message, floats};

// What a message to a server is, in the flags of its header.
pub(super) const PULL: u64 = 0;
pub(super) const PUSH: u64 = 1;
/// The sender's last message in the segment.
pub(super) const LEAVE: u64 = 2;

/// What a rank's server threads share.
pub(super) struct Server {
    pub rank: usize,
    pub routes: Routes,
    /// The floats of all dense weights that are trained.
    pub dense_len: usize,
    pub dense: DenseShard,
    /// The channel and tag of all messages to servers.
    pub inbox: (Channel, u64),
    /// The channels for the answers to pulls, and to pushes.
    pub rows: Channel,
    pub receipts: Channel,
    /// The ranks that have not left. The thread that holds them waits for the next message.
    pub present: Mutex<VecDeque<usize>>,
    /// Where the gradients of each round that has been served will go.
    pub served: Mutex<HashMap<u64, Vec<Gradients>>>,
    pub spare: Mutex<Vec<Vec<Gradients>>>,
}

impl Server {
    /// One thread's work, until all ranks have left. A receipt says whether this rank `wants_pause`,
    /// as one that has left cannot tell rank 0 itself.
    pub fn run(
        &self,
        mut tables: RowServer,
        wants_pause: &(dyn Fn() -> bool + Sync),
    ) -> Result<()> {
        while let Some((rank, message)) = self.next_message()? {
            let (channel, answer) = match message.header().flags {
                PULL => (&self.rows, self.pull(&mut tables, &message)?.0),
                _ => (
                    &self.receipts,
                    self.push(&mut tables, &message)
                        .map(|()| vec![u8::from(wants_pause())].into())?,
                ),
            };
            channel.post(rank, [message.header().round, 0], answer)?;
        }
        Ok(())
    }

    fn next_message(&self) -> Result<Option<(usize, Message)>> {
        let mut present = self.present.lock();
        while !present.is_empty() {
            let (rank, bytes) = self.inbox.0.take_any(&mut present, [self.inbox.1, 0])?;
            match Message(bytes) {
                message if message.header().flags == LEAVE => present.retain(|it| *it != rank),
                message => return Ok(Some((rank, message))),
            }
        }
        Ok(None)
    }

    /// The answer has the rows of each lane, and then the dense weights.
    fn pull(&self, tables: &mut RowServer, request: &Message) -> Result<Message> {
        let mut lanes = self.spare.lock().pop().unwrap_or_default();
        lanes.resize_with(self.routes.lanes, Gradients::default);
        let rows =
            lanes.iter_mut().enumerate().map(|(lane, to)| tables.serve(request.section(lane), to));
        let mut sections = rows.collect::<Result<Vec<_>>>()?;
        sections.push(self.dense.weights().into_iter().map(f32::to_bits).collect());
        self.served.lock().insert(request.header().round, lanes);
        Ok(Message::new(Header::default(), &sections))
    }

    fn push(&self, tables: &mut RowServer, message: &Message) -> Result<()> {
        let Header { round, rows, batches, group_size, .. } = message.header();
        let unserved =
            || Error::new(ErrorKind::Collective, format!("batch {round} has not pulled its rows"));
        let (mut lanes, mut dense) =
            (self.served.lock().remove(&round).ok_or_else(unserved)?, Vec::new());
        for (lane, gradients) in lanes.iter_mut().enumerate() {
            let share = self.routes.share(self.rank * self.routes.lanes + lane, self.dense_len);
            let (of_layers, of_tables) = message.section(lane).split_at(share.len());
            dense.extend(floats(of_layers));
            tables.accept(of_tables, gradients);
        }
        let update = tables.apply(RankGradients { rows, batches, lanes })?;
        if rows > 0 {
            self.dense.apply(&update, group_size, &dense);
        }
        self.spare.lock().extend(update.ranks.into_iter().map(|rank| rank.lanes));
        Ok(())
    }
}
