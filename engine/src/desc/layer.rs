//! The entries of `model.layers`.

use oxteam_base::{names, setters};
use serde::{Deserialize, Deserializer, Serialize, de};

/// One layer: an op, its inputs and the op's own keys.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct LayerDesc {
    /// The name of its output; its parameters are `NAME.w` and `NAME.b`.
    pub name: String,
    /// A built-in or registered op.
    pub op: String,
    /// Slots and earlier layers; `C1..C26` stands for a range.
    pub inputs: Vec<String>,
    /// `cpu`, `cpu:N`, `cuda` or `cuda:N`; by default `trainer.device`. Each run of layers on one
    /// device is a stage of a pipeline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(flatten)]
    #[cfg_attr(feature = "schema", schemars(schema_with = "super::any_keys"))]
    pub(crate) keys: toml::Table,
    /// A key whose value TOML cannot hold, which is reported when the model is built.
    #[serde(skip)]
    pub(crate) unusable_key: Option<String>,
}

impl LayerDesc {
    /// The name of its activation.
    #[doc(hidden)]
    pub fn activation(&self) -> Option<&str> {
        self.keys.get("activation")?.as_str()
    }

    /// What the names of its parameters start with.
    #[doc(hidden)]
    pub fn owner(&self) -> &str {
        self.keys.get("share").and_then(toml::Value::as_str).unwrap_or(&self.name)
    }

    /// A layer with none of its op's keys set.
    pub fn new(
        name: impl Into<String>,
        op: impl Into<String>,
        inputs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let inputs = inputs.into_iter().map(Into::into).collect();
        Self {
            name: name.into(),
            op: op.into(),
            inputs,
            device: None,
            keys: toml::Table::new(),
            unusable_key: None,
        }
    }

    /// Sets one of the op's keys, as in `.with("units", 64).with("activation", "relu")`.
    #[must_use]
    pub fn with(mut self, key: impl Into<String>, value: impl Serialize) -> Self {
        match (key.into(), toml::Value::try_from(value)) {
            (key, Ok(toml::Value::String(device))) if key == "device" => self.device = Some(device),
            (key, Ok(value)) => _ = self.keys.insert(key, value),
            (key, Err(_)) => self.unusable_key = Some(key),
        }
        self
    }

    setters! { some_into device: String }
}

// By hand, because serde's `flatten` would lose the position of an error.
impl<'de> Deserialize<'de> for LayerDesc {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = LayerDesc;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a table with name, op and inputs")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<LayerDesc, A::Error> {
                let (mut name, mut op, mut inputs, mut device) = (None, None, None, None);
                let mut keys = toml::Table::new();
                while let Some(key) = map.next_key::<String>()? {
                    match key.as_str() {
                        "name" => name = Some(map.next_value()?),
                        "op" => op = Some(map.next_value()?),
                        "inputs" => inputs = Some(map.next_value()?),
                        "device" => device = map.next_value()?,
                        _ => _ = keys.insert(key, map.next_value()?),
                    }
                }
                let missing = |wanted: &'static str| match keys
                    .keys()
                    .find(|key| names::is_near(key, wanted))
                {
                    Some(key) => {
                        de::Error::custom(format!("unknown key `{key}`; did you mean `{wanted}`?"))
                    }
                    None => de::Error::missing_field(wanted),
                };
                Ok(LayerDesc {
                    name: name.ok_or_else(|| missing("name"))?,
                    op: op.ok_or_else(|| missing("op"))?,
                    inputs: inputs.ok_or_else(|| missing("inputs"))?,
                    device,
                    keys,
                    unusable_key: None,
                })
            }
        }

        deserializer.deserialize_map(Visitor)
    }
}
