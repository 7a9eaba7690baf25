//! `[resources.*]`: what each of a scheduler's resources means, and the request that they add up
//! to.

use serde::{Deserialize, Deserializer, de::Error as _};

use super::Config;
use crate::model::{
    reading::Mode,
    request::{Count, Model, Request, Size},
    text::keyword,
};

/// These ask for as many GPUs as their value, unless the configuration says otherwise.
const BUILT_IN_COUNTS: [&str; 3] = ["gpu", "gpus", "ngpus"];
/// `gpu_mode=shared`, and switches for Grid Engine, where a host can offer only one value of a
/// text.
const BUILT_IN_MODES: [(&str, Setting<Mode>); 3] = [
    ("gpu_mode", Setting::Value),
    ("gpu_mode_shared", Setting::Fixed(Mode::Shared)),
    ("gpu_mode_exclusive", Setting::Fixed(Mode::ExclusiveProcess)),
];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Resource {
    #[serde(deserialize_with = "gpus")]
    pub gpus: Option<Gpus>,
    pub model: Option<Setting<Model>>,
    pub min_memory: Option<Setting<Size>>,
    pub mode: Option<Setting<Mode>>,
    pub p2p: bool,
    pub share: bool,
    pub reseterr: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gpus {
    Fixed(Count),
    Value,
    Slots,
}

fn gpus<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Gpus>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::String(text) => keyword(&text),
        _ => String::new(),
    };
    let gpus = match text.as_str() {
        "value" => Ok(Gpus::Value),
        "slots" => Ok(Gpus::Slots),
        count => count.parse().map(Gpus::Fixed),
    };
    let expected = "expected a whole number up to 1024, \"value\", \"slots\" or \"all\"";
    gpus.map(Some).map_err(|_| D::Error::custom(expected))
}

/// Fixed by the site, or `"value"`: whatever the job wrote after the `=`.
#[derive(Clone, Debug)]
pub enum Setting<T> {
    Fixed(T),
    Value,
}

impl<T> Setting<T> {
    pub fn fixed(self) -> Option<T> {
        match self {
            Self::Fixed(fixed) => Some(fixed),
            Self::Value => None,
        }
    }
}

pub trait Requestable: Clone {
    fn read(text: &str) -> Result<Self, String>;
}

impl Requestable for Model {
    fn read(text: &str) -> Result<Self, String> {
        text.parse()
    }
}

impl Requestable for Size {
    fn read(text: &str) -> Result<Self, String> {
        text.parse()
    }
}

impl Requestable for Mode {
    fn read(text: &str) -> Result<Self, String> {
        Self::requested(text)
    }
}

impl<'de, T: Requestable> Deserialize<'de> for Setting<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match String::deserialize(from)? {
            text if keyword(&text) == "value" => Ok(Self::Value),
            text => T::read(&text).map(Self::Fixed).map_err(D::Error::custom),
        }
    }
}

fn resolve<T: Requestable>(setting: Option<Setting<T>>, value: &str) -> Result<Option<T>, String> {
    let resolved = setting.map(|setting| match setting {
        Setting::Fixed(fixed) => Ok(fixed),
        Setting::Value => T::read(value),
    });
    resolved.transpose()
}

/// One resource that a job names.
#[derive(Clone, Debug, PartialEq)]
pub struct Amount {
    pub name: String,
    /// As the job wrote it.
    pub text: String,
    /// What the scheduler debits on this host; 1 or 0 for a switch; `None` for text.
    pub on_host: Option<f64>,
}

impl Amount {
    /// For schedulers that hand over only text.
    pub fn from_text(name: &str, text: &str) -> Self {
        let on_host = match keyword(text).as_str() {
            "true" | "yes" => Some(1.0),
            "false" | "no" => Some(0.0),
            _ => text.trim().parse().ok(),
        };
        Self { name: name.trim().to_owned(), text: text.to_owned(), on_host }
    }
}

impl Config {
    /// What `name` means here, if anything.
    pub fn resource(&self, name: &str) -> Option<Resource> {
        let any_case = || self.resources.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
        let configured =
            self.resources.get(name).or_else(|| any_case().map(|(_, resource)| resource));
        let mut resource = configured.cloned();
        if BUILT_IN_COUNTS.iter().any(|count| count.eq_ignore_ascii_case(name)) {
            resource.get_or_insert_default().gpus.get_or_insert(Gpus::Value);
        } else if let Some((_, mode)) =
            BUILT_IN_MODES.into_iter().find(|(key, _)| key.eq_ignore_ascii_case(name))
        {
            resource.get_or_insert_default().mode.get_or_insert(mode);
        }
        resource
    }

    /// Whether the value of that resource is a number of GPUs.
    pub fn counts_gpus(&self, name: &str) -> bool {
        self.resource(name).is_some_and(|resource| resource.gpus == Some(Gpus::Value))
    }

    /// Whether a job that asks for that resource says itself how many GPUs it gets.
    pub fn takes_own_number(&self, name: &str) -> bool {
        self.resource(name).is_some_and(|it| matches!(it.gpus, Some(Gpus::Value | Gpus::Slots)))
    }

    /// A site may have used one of our built-in names for text of its own, such as `gpu=a40`.
    pub fn is_sites_own(&self, amount: &Amount) -> bool {
        let is_named = |name: &str| name.eq_ignore_ascii_case(&amount.name);
        if self.resources.keys().any(|name| is_named(name)) {
            return false;
        }
        if is_named("gpu_mode") {
            return amount.text.parse::<Mode>().is_err();
        }
        is_named("gpu") && amount.on_host.is_none() && amount.text.parse::<Count>().is_err()
    }

    /// The merge of the resources that a job names, with `slots` slots on this host.
    pub fn request(&self, amounts: &[Amount], slots: u32) -> Result<Request, String> {
        let mut request = Request::default();
        for amount in amounts.iter().filter(|amount| amount.on_host != Some(0.0)) {
            let Some(resource) = self.resource(&amount.name) else {
                continue;
            };
            let gpus = match (resource.gpus, amount.on_host) {
                (None, _) => Count::default(),
                (Some(Gpus::Fixed(count)), _) => count,
                (Some(Gpus::Slots), _) => Count::from_amount(slots.into())?,
                (Some(Gpus::Value), Some(on_host)) => Count::from_amount(on_host)?,
                (Some(Gpus::Value), None) => amount.text.parse()?,
            };
            request = request.merge(Request {
                gpus,
                model: resolve(resource.model, &amount.text)?,
                min_memory: resolve(resource.min_memory, &amount.text)?,
                mode: resolve(resource.mode, &amount.text)?,
                p2p: resource.p2p,
                share: resource.share,
                reseterr: resource.reseterr,
            })?;
        }
        Ok(request)
    }
}
