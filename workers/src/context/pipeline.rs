//! What the phases of a step do besides, in a stage of a pipeline.

use oxteam_base::Result;
use oxteam_engine::{Half, OnBucket};

use super::{Progress, WorkerContext};
use crate::heter::{Inlet, Outlet};
use crate::profile::Phase;

impl<'a> WorkerContext<'a> {
    pub(crate) fn is_in_later_stage(&self) -> bool {
        self.shift.stage > 0
    }

    pub(crate) fn outlet(&self) -> Option<&'a Outlet> {
        self.shift.relay.as_ref()?.outlet.as_ref()
    }

    pub(super) fn inlet(&self) -> Option<&'a Inlet> {
        self.shift.relay.as_ref()?.inlet.as_ref()
    }

    /// In place of reading.
    pub(super) fn receive(&mut self, inlet: &Inlet) -> Result<bool> {
        let Some(arrival) = self.wait(|| inlet.claim())? else { return Ok(false) };
        self.timed(Phase::Transfer, |this| {
            this.scope.load(|batch| {
                arrival.unpack(batch);
                Ok(true)
            })
        })
    }

    /// The two halves, and between them the later stages.
    pub(super) fn compute_around(
        &mut self,
        outlet: &Outlet,
        on_bucket: Option<&mut OnBucket<'_>>,
    ) -> Result<()> {
        self.compute_half(Half::Forward, None)?;
        self.timed(Phase::Transfer, |this| outlet.send(this.scope))?;
        let batch = self.batch_number();
        let answer = self.wait(|| outlet.await_answer(batch))?;
        self.verdict = answer.verdict();
        if self.verdict.is_some_and(|verdict| !verdict.loss.is_finite()) {
            return match self.inlet() {
                Some(inlet) => self.answer(inlet),
                None => self.checked_loss().map(drop),
            };
        }
        self.timed(Phase::Transfer, |this| answer.unpack(this.scope))?;
        self.compute_half(Half::Backward, on_bucket)
    }

    /// It fails if the loss is not finite, with the error that the first stage makes of it.
    pub(super) fn answer(&mut self, inlet: &Inlet) -> Result<()> {
        let (verdict, batch) = (self.timed(Phase::Metrics, Self::judge)?, self.batch_number());
        self.timed(Phase::Transfer, |this| inlet.answer(this.scope, verdict))?;
        match verdict.is_some_and(|verdict| !verdict.loss.is_finite()) {
            true => Err(self.wait(|| inlet.await_failure(batch))),
            false => Ok(()),
        }
    }

    /// Waits, and meanwhile leaves the stage's thread to another worker.
    pub(super) fn idle<T>(&mut self, phase: Phase, wait: impl FnOnce() -> T) -> T {
        if self.shift.relay.is_none() {
            return self.timed(phase, |_| wait());
        }
        self.leave_gate();
        let outcome = wait();
        self.enter_gate();
        outcome
    }

    pub(super) fn enter_gate(&self) {
        let batch =
            if self.progress == Progress::Finished { u64::MAX } else { self.batch_number() };
        self.shift.relay.iter().for_each(|relay| relay.gate.enter(batch, self.index));
    }

    pub(super) fn leave_gate(&self) {
        self.shift.relay.iter().for_each(|relay| relay.gate.leave());
    }
}
