//! The variables that tell a job its GPUs, in each shell's syntax.

use crate::{
    decide::numbering::{self, PCI_ORDER},
    model::{
        config::{Config, VariableName},
        ids::{GpuId, Uuid},
        inventory::Inventory,
        ledger::Ledger,
        text::{joined, printable},
        view::View,
    },
};

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// export NAME='value'
    #[default]
    #[value(alias = "bash", alias = "zsh")]
    Sh,
    /// setenv NAME 'value'
    #[value(alias = "tcsh")]
    Csh,
    /// NAME=value
    Env,
    /// One object
    Json,
}

impl Format {
    /// What to print in place of exports, so that an `eval` fails and leaves the job no GPU.
    pub fn failure(self) -> String {
        self.format_failure("false")
    }

    /// Like [`Self::failure`], for a prologue. `eval` would discard `exit_code`, which is a command to
    /// the scheduler, so the output exits with it. After a code of 0 the script continues.
    pub fn format_prologue_failure(self, exit_code: u8) -> String {
        if exit_code == 0 {
            return String::new();
        }
        self.format_failure(&format!("exit {exit_code}"))
    }

    fn format_failure(self, command: &str) -> String {
        match self {
            Self::Sh | Self::Csh => {
                format!("{}{command}\n", Exports::hiding_every_gpu().render(self))
            }
            Self::Env | Self::Json => String::new(),
        }
    }
}

/// Every name and value is made of job ids, UUIDs, numbers and checked names. Their types admit
/// no quote, backslash, `!` or line break, so single quotes are all the quoting they need.
#[derive(Clone, Debug, Default)]
pub struct Exports {
    set: Vec<(String, String)>,
    /// Only [`Exports::for_task_prolog`] can say these.
    pub unset: Vec<&'static str>,
}

pub struct Visible<'a> {
    pub job: Option<&'a str>,
    /// `None` where they are unknown.
    pub uuids: Option<Vec<Uuid>>,
    /// `None` leaves `CUDA_VISIBLE_DEVICES` as it is.
    pub devices: Option<String>,
    /// The job's `CUDA_DEVICE_ORDER`.
    pub order: Option<&'a str>,
}

pub fn uuids_of(gpus: &[GpuId]) -> Vec<Uuid> {
    gpus.iter().map(|gpu| gpu.uuid.clone()).collect()
}

/// A job's GPUs, and all that their numbers depend on.
pub struct Allocation<'a> {
    pub job: &'a str,
    pub gpus: &'a [GpuId],
    pub inventory: &'a Inventory,
    pub ledger: &'a Ledger,
    /// What this process can open.
    pub view: View,
    pub config: &'a Config,
}

impl Allocation<'_> {
    /// For a job that can open what this process can. `order` is its `CUDA_DEVICE_ORDER`.
    pub fn exports(&self, order: Option<&str>) -> Exports {
        let ids = numbering::ids_for(self.config, order);
        let Self { job, gpus, inventory, ledger, view, config } = self;
        let devices = numbering::visible_devices(gpus, inventory, ledger, view, ids);
        let (uuids, devices) = (Some(uuids_of(gpus)), Some(devices));
        Exports::new(Visible { job: Some(job), uuids, devices, order }, &config.also_export)
    }
}

impl Exports {
    pub fn new(visible: Visible, also_export: &[VariableName]) -> Self {
        let uuids = visible.uuids.map(|uuids| joined(uuids, ","));
        let for_containers =
            uuids.clone().map(|uuids| if uuids.is_empty() { "void".to_owned() } else { uuids });
        let ours = [
            ("CUDA_VISIBLE_DEVICES", visible.devices.clone()),
            (
                "CUDA_DEVICE_ORDER",
                (!numbering::is_own_order(visible.order)).then(|| PCI_ORDER.to_owned()),
            ),
            ("NVIDIA_VISIBLE_DEVICES", for_containers),
            ("GPU_HOOKS_JOB", visible.job.map(str::to_owned)),
            ("GPU_HOOKS_UUIDS", uuids),
        ];
        let more = also_export.iter().map(|name| (name.0.as_str(), visible.devices.clone()));
        let set = ours
            .into_iter()
            .chain(more)
            .filter_map(|(name, value)| Some((name.to_owned(), value?)));
        Self { set: set.collect(), unset: Vec::new() }
    }

    /// Names `gpus` by UUID, which is valid both inside and outside the job's fence.
    pub fn from_uuids(job: &str, gpus: &[GpuId], also_export: &[VariableName]) -> Self {
        let uuids = uuids_of(gpus);
        let devices = Some(joined(&uuids, ","));
        Self::new(Visible { job: Some(job), uuids: Some(uuids), devices, order: None }, also_export)
    }

    pub fn is_empty(&self) -> bool {
        self.set.is_empty()
    }

    pub fn hiding_every_gpu() -> Self {
        Self { set: vec![("CUDA_VISIBLE_DEVICES".to_owned(), String::new())], unset: Vec::new() }
    }

    /// In the words that Slurm takes from a TaskProlog. `messages` go to the task's output.
    pub fn for_task_prolog(&self, messages: &[String]) -> String {
        let unset = self.unset.iter().map(|name| format!("unset {name}\n"));
        let set = self.set.iter().map(|(name, value)| format!("export {name}={value}\n"));
        let messages =
            messages.iter().map(|text| format!("print gpu-prolog: {}.\n", printable(text)));
        unset.chain(set).chain(messages).collect()
    }

    pub fn render(&self, format: Format) -> String {
        let line = |(name, value): &(String, String)| match format {
            Format::Sh => format!("export {name}='{value}';\n"),
            // csh expands an unquoted `...` as a file pattern, so `[` must not appear in the output.
            Format::Csh if value.contains('[') => {
                format!("setenv {name} \"`printf '{}'`\";\n", value.replace('[', "\\133"))
            }
            Format::Csh => format!("setenv {name} '{value}';\n"),
            Format::Env | Format::Json => format!("{name}={value}\n"),
        };
        match format {
            Format::Json => {
                format!("{:#}\n", serde_json::Value::from_iter(self.set.iter().cloned()))
            }
            _ => self.set.iter().map(line).collect(),
        }
    }
}
