//! An op of the application's own, with a key and a parameter: `y = x × sigmoid(beta × x)`, where
//! each column learns its `beta`.

#![allow(clippy::print_stdout)]

use oxteam::{Init, LayerDesc, LayerSetup, MultiTrainer, Op, Result, Step, TrainerDesc, ValueType};

const X: usize = 0;
const BETA: usize = 1;

struct Swish {
    width: usize,
}

/// The shape rule, which runs once per layer when the model is built.
fn swish(layer: &mut LayerSetup<'_>) -> Result<(Swish, ValueType)> {
    let [input] = layer.inputs()?;
    let first_beta = layer.optional("beta")?.unwrap_or(1.0);
    layer.param("beta", &[input.width()], Init::Constant(first_beta))?;
    Ok((Swish { width: input.width() }, input))
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

impl Op for Swish {
    fn forward(&self, step: &mut Step<'_>, output: &mut [f32]) -> Result<()> {
        let betas = step.input(BETA).floats().iter().cycle();
        for ((y, x), beta) in output.iter_mut().zip(step.input(X).floats()).zip(betas) {
            *y = x * sigmoid(beta * x);
        }
        Ok(())
    }

    fn backward(&self, step: &mut Step<'_>, input: usize, gradient: &mut [f32]) -> Result<()> {
        let (xs, betas) = (step.input(X).floats(), step.input(BETA).floats());
        gradient.fill(0.0);
        for (at, (x, dy)) in xs.iter().zip(step.output_gradient()).enumerate() {
            let beta = betas[at % self.width];
            let gate = sigmoid(beta * x);
            match input {
                X => gradient[at] = dy * (gate + beta * x * gate * (1.0 - gate)),
                _ => gradient[at % self.width] += dy * x * x * gate * (1.0 - gate),
            }
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/quickstart.toml");
    let mut desc = TrainerDesc::from_file(config)?;
    (desc.trainer.output, desc.dump) = (None, None);
    if let Some(model) = &mut desc.model {
        let hidden = model.layers.iter().position(|layer| layer.name == "hidden").unwrap_or(0);
        let linear = LayerDesc::new("linear", "linear", ["features"]).with("units", 4);
        let swish = LayerDesc::new("hidden", "swish", ["linear"]).with("beta", 1.5);
        model.layers.splice(hidden..=hidden, [linear, swish]);
    }

    let mut trainer = MultiTrainer::builder(desc).op("swish", swish).build()?;
    println!("{}", trainer.train()?.train);
    println!("beta {:?}", trainer.root_scope().get("hidden.beta")?.floats());
    Ok(())
}
