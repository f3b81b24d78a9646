//! The keys that a search varies, and the values that each may take.

use std::collections::BTreeMap;
use std::path::Path;

use fastrand::Rng;
use oxteam::{Error, OptimizerType, PresetSettings, Result, TrainerDesc};
use oxteam_base::IoContext;
use oxteam_base::config::{from_table, require};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

/// A step from a known value goes at most this share of the way along its range.
const LONGEST_STEP: f64 = 0.25;
const SET_BY_SEARCH: [&str; 5] =
    ["dump", "checkpoint", "trainer.output", "trainer.resume", "trainer.overwrite"];

/// A trial's keys, each with its value as TOML. The others keep the config's values.
pub type Settings = BTreeMap<String, String>;

#[derive(Serialize)]
pub struct Space(BTreeMap<String, Values>);

#[derive(Serialize)]
enum Values {
    Choices(Vec<String>),
    Range { range: Range, is_whole: bool },
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Range {
    min: f64,
    max: f64,
    /// Equal factors are equally likely, and not equal distances.
    #[serde(default)]
    log: bool,
}

impl Space {
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|error| Error::config(error.to_string()));
        let table =
            text.and_then(|text| text.parse::<Table>().map_err(|it| Error::config(it.to_string())));
        let mut space = Self(BTreeMap::new());
        let added = table.and_then(|table| space.add("", table)).and_then(|()| {
            if space.0.is_empty() { Err(Error::config("it has no key to vary")) } else { Ok(()) }
        });
        added.cannot("use the search space", path).map(|()| space)
    }

    fn add(&mut self, prefix: &str, table: Table) -> Result<()> {
        for (name, value) in table {
            let key = format!("{prefix}{name}");
            let values = match value {
                Value::Array(list) if !list.is_empty() => Values::of(list),
                Value::Table(ends) if ends.contains_key("min") || ends.contains_key("max") => {
                    Values::range(ends).map_err(|error| error.at(&key))?
                }
                Value::Table(inner) => {
                    self.add(&format!("{key}."), inner)?;
                    continue;
                }
                _ => {
                    let forms = "must be a list of values, or a range such as { min = 1, max = 9 }";
                    return Err(Error::config(forms).at(key));
                }
            };
            let is_within = |own: &&str| format!("{key}.").starts_with(&format!("{own}."));
            require(!SET_BY_SEARCH.iter().any(is_within), &key, "has no effect on a trial")?;
            self.0.insert(key, values);
        }
        Ok(())
    }

    /// The keys that usually matter most, around the config's own values.
    pub fn usual(desc: &TrainerDesc) -> Result<Self> {
        let (expanded, mut space) = (desc.clone().expanded()?, BTreeMap::new());
        let Some((optimizer, model)) = expanded.optimizer.zip(expanded.model) else {
            return Err(Error::config("there is nothing to tune without [model] and [optimizer]"));
        };
        let between =
            |min, max| Values::Range { range: Range { min, max, log: true }, is_whole: false };
        if let rate @ f64::MIN_POSITIVE.. = optimizer.learning_rate {
            space.insert("optimizer.learning_rate".to_owned(), between(rate / 5.0, rate * 5.0));
        }
        if optimizer.kind != OptimizerType::Ftrl {
            for table in model.tables.iter().filter(|table| !table.name.contains('.')) {
                let key = format!("optimizer.overrides.{}.l2_penalty", table.name);
                space.insert(key, between(1e-6, 1e-2));
            }
        }
        if desc.eval.as_ref().is_none_or(|eval| eval.patience.is_none()) {
            let epochs = [1, 2, 4].map(|times| desc.trainer.epochs.saturating_mul(times));
            space.insert("trainer.epochs".to_owned(), Values::of(epochs));
        }
        if let Some((preset, given)) = desc.model.as_ref().and_then(|it| Some((it.preset?, it))) {
            let all = PresetSettings::default().dim(1).hidden([1]).dropout(0.0).batch_norm(true);
            let mut unused = Vec::from_iter(all.unused_by(preset));
            unused
                .extend(given.tables.iter().any(|table| table.name == "vectors").then_some("dim"));
            if desc.trainer.init_from.is_some() {
                unused.extend(["dim", "hidden", "batch_norm"]);
            }
            let sizes = [
                ("dim", Values::of([8, 16, 32, 64])),
                ("hidden", Values::of(["[64, 32]", "[256, 128]", "[400, 400, 400]"])),
                ("dropout", Values::of([0.0, 0.1, 0.3])),
                ("batch_norm", Values::of([false, true])),
            ];
            let of_retrieval = [
                ("dim", Values::of([32, 64, 128])),
                ("dropout", Values::of([0.1, 0.3, 0.5])),
                ("temperature", Values::of([0.05, 0.07, 0.1, 0.14])),
            ];
            let sizes = if preset.retrieves() { Vec::from(of_retrieval) } else { Vec::from(sizes) };
            let used = sizes.into_iter().filter(|(key, _)| !unused.contains(key));
            space.extend(used.map(|(key, values)| (format!("model.settings.{key}"), values)));
        }
        Ok(Self(space))
    }

    /// Each key alone, with each of its choices or with both ends of its range.
    pub fn extremes(&self) -> impl Iterator<Item = Settings> {
        self.0.iter().flat_map(|(key, values)| {
            let values = match values {
                Values::Choices(all) => all.clone(),
                Values::Range { range, is_whole } => {
                    vec![range.at(0.0, *is_whole), range.at(1.0, *is_whole)]
                }
            };
            values.into_iter().map(|value| Settings::from([(key.clone(), value)]))
        })
    }

    pub fn draw(&self, rng: &mut Rng) -> Settings {
        self.0.iter().map(|(key, values)| (key.clone(), values.draw(None, rng))).collect()
    }

    /// `known` with about a third of the keys changed, and ranges only a little.
    pub fn draw_near(&self, known: &Settings, rng: &mut Rng) -> Settings {
        let mut settings = known.clone();
        for (key, values) in &self.0 {
            if rng.u8(..3) == 0 {
                settings.insert(key.clone(), values.draw(known.get(key), rng));
            }
        }
        settings
    }
}

impl Values {
    fn of(choices: impl IntoIterator<Item = impl ToString>) -> Self {
        Self::Choices(choices.into_iter().map(|value| value.to_string()).collect())
    }

    fn range(ends: Table) -> Result<Self> {
        let is_whole =
            ["min", "max"].iter().all(|end| ends.get(*end).is_some_and(Value::is_integer));
        let range @ Range { min, max, log } = from_table(ends)?;
        require(
            min < max && (max - min).is_finite(),
            "max",
            "must be a finite number above `min`",
        )?;
        require(!log || min > 0.0, "min", "must be above 0 with log = true")?;
        Ok(Self::Range { range, is_whole })
    }

    fn draw(&self, near: Option<&String>, rng: &mut Rng) -> String {
        match self {
            Self::Choices(all) => all[rng.usize(..all.len())].clone(),
            Self::Range { range, is_whole } => {
                let near = near.and_then(|text| text.parse().ok()).map(|it| range.place_of(it));
                let step = LONGEST_STEP * (rng.f64() - rng.f64());
                range.at(near.map_or_else(|| rng.f64(), |place| place + step), *is_whole)
            }
        }
    }
}

impl Range {
    fn scaled(self, value: f64) -> f64 {
        if self.log { value.ln() } else { value }
    }

    /// From 0 at `min` to 1 at `max`.
    fn place_of(self, value: f64) -> f64 {
        let [min, max] = [self.min, self.max].map(|end| self.scaled(end));
        (self.scaled(value) - min) / (max - min)
    }

    /// The value at a place, as TOML with three significant digits.
    fn at(self, place: f64, is_whole: bool) -> String {
        let [min, max] = [self.min, self.max].map(|end| self.scaled(end));
        let value = min + place * (max - min);
        let value = if self.log { value.exp() } else { value };
        if is_whole {
            return (value.clamp(self.min, self.max).round() as i64).to_string();
        }
        let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
        format!("{:?}", rounded.clamp(self.min, self.max))
    }
}
