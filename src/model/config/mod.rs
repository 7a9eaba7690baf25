//! The configuration file.

mod resource;

use std::{collections::BTreeMap, path::PathBuf, str::FromStr, time::Duration};

pub use resource::{Amount, Gpus, Resource, Setting};
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_with::DeserializeFromStr;

use super::{
    ids::{GpuId, StableName},
    job::DeviceName,
    reading::Mode,
    text::{keyword, quoted},
};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub enforce: bool,
    #[serde(deserialize_with = "between::<_, 1, 3600>")]
    pub timeout_seconds: u32,
    pub default_mode: DefaultMode,
    pub persistence: bool,
    pub fence: bool,
    pub bind_cpus: bool,
    pub visible_ids: VisibleIds,
    pub also_export: Vec<VariableName>,
    pub exclude: Vec<StableName>,
    #[serde(deserialize_with = "between::<_, 1, 1024>")]
    pub min_gpus: u32,
    pub job_summary: bool,
    /// 0 is never.
    #[serde(deserialize_with = "between::<_, 0, 525_600>")]
    pub idle_minutes: u32,
    pub deep_check: Option<CommandLine>,
    pub on_event: Option<CommandLine>,
    pub nvidia_smi: Program,
    pub sge: Sge,
    pub torque: Torque,
    pub resources: BTreeMap<String, Resource>,
    /// The file that this was read from, if every user may read that.
    #[serde(skip)]
    pub public_text: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enforce: true,
            timeout_seconds: DEFAULT_TIMEOUT.as_secs() as u32,
            default_mode: DefaultMode(None),
            persistence: true,
            fence: true,
            bind_cpus: false,
            visible_ids: VisibleIds::Auto,
            also_export: Vec::new(),
            exclude: Vec::new(),
            min_gpus: 1,
            job_summary: false,
            idle_minutes: 60,
            deep_check: None,
            on_event: None,
            nvidia_smi: Program("/usr/bin/nvidia-smi".into()),
            sge: Sge::default(),
            torque: Torque::default(),
            resources: BTreeMap::new(),
            public_text: None,
        }
    }
}

impl Config {
    /// The error is one line that starts with the number of the line at fault.
    pub fn parse(text: &str) -> Result<Self, String> {
        toml::from_str(text).map_err(|error| {
            let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or("");
            let number = before.matches('\n').count();
            let line = text.lines().nth(number).unwrap_or("").trim();
            format!(
                "line {} ({}): {}",
                number + 1,
                quoted(line),
                error.message().replace('\n', "; ")
            )
        })
    }

    pub fn excludes(&self, gpu: &GpuId) -> bool {
        self.exclude.iter().any(|name| name.covers(gpu))
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }
}

fn between<'de, D: Deserializer<'de>, const LOW: u32, const HIGH: u32>(
    from: D,
) -> Result<u32, D::Error> {
    let number = u32::try_from(i64::deserialize(from)?).ok();
    (number.filter(|number| (LOW..=HIGH).contains(number)))
        .ok_or_else(|| D::Error::custom(format!("expected a number from {LOW} to {HIGH}")))
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sge {
    pub qstat: Option<Program>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Torque {
    pub qstat: Option<Program>,
    pub gpu_numbers: GpuNumbers,
}

/// What the numbers in Torque's GPU file are.
#[derive(Clone, Copy, Debug, Default, PartialEq, DeserializeFromStr)]
pub enum GpuNumbers {
    /// From Torque 6.1.2 on.
    #[default]
    Minor,
    Index,
}

impl GpuNumbers {
    pub fn device(self, text: &str) -> Result<DeviceName, String> {
        DeviceName::parse(
            text,
            if self == Self::Minor { DeviceName::minor } else { DeviceName::index },
        )
    }
}

impl FromStr for GpuNumbers {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match keyword(text).as_str() {
            "minor" => Ok(Self::Minor),
            "index" => Ok(Self::Index),
            _ => Err("expected \"minor\" or \"index\""),
        }
    }
}

/// `None` is "keep".
#[derive(Clone, Copy, Debug, DeserializeFromStr)]
pub struct DefaultMode(pub Option<Mode>);

impl FromStr for DefaultMode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Mode::requested(text) {
            Ok(mode) => Ok(Self(Some(mode))),
            Err(_) if keyword(text) == "keep" => Ok(Self(None)),
            Err(_) => Err("expected \"keep\", \"shared\" or \"exclusive_process\""),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, DeserializeFromStr)]
pub enum VisibleIds {
    Auto,
    Uuid,
}

impl FromStr for VisibleIds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match keyword(text).as_str() {
            "auto" => Ok(Self::Auto),
            "uuid" => Ok(Self::Uuid),
            _ => Err("expected \"auto\" or \"uuid\""),
        }
    }
}

/// A name that every shell takes as a variable's, and that we don't export anyway.
#[derive(Clone, Debug, PartialEq, Serialize, DeserializeFromStr)]
pub struct VariableName(pub String);

impl FromStr for VariableName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim();
        let ours = ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES"];
        if ours.contains(&name) || name.starts_with("GPU_HOOKS_") {
            return Err(format!("{name} is exported already"));
        }
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !plain || !name.starts_with(|c: char| !c.is_ascii_digit()) {
            return Err(format!("{} is not a variable's name", quoted(text)));
        }
        Ok(Self(name.to_owned()))
    }
}

/// An absolute path, since root never searches `PATH`.
#[derive(Clone, Debug, DeserializeFromStr)]
pub struct Program(pub PathBuf);

impl FromStr for Program {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            path if path.starts_with('/') => Ok(Self(path.into())),
            _ => Err(format!("{} is not an absolute path", quoted(text))),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct CommandLine {
    pub program: Program,
    pub arguments: Vec<String>,
}

impl TryFrom<Vec<String>> for CommandLine {
    type Error = String;

    fn try_from(words: Vec<String>) -> Result<Self, String> {
        let (program, arguments) =
            words.split_first().ok_or("expected a program and its arguments")?;
        Ok(Self { program: program.parse()?, arguments: arguments.to_vec() })
    }
}
