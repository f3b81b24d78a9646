//! Ids as floats. The program inserts it where an `id` slot is used as a label or a number.

use oxteam_base::Result;

use crate::{Op, Step};

pub(crate) struct Cast;

impl Op for Cast {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        output.iter_mut().zip(step.input(0).ids()).for_each(|(x, id)| *x = *id as f32);
        Ok(())
    }

    fn backward(&self, _: &mut Step<'_>, _: usize, _: &mut [f32]) -> Result<()> {
        unreachable!("ids have no gradient")
    }
}
