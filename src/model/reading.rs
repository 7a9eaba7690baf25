//! One look at one GPU. `None` always means unknown, never zero.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::{
    checkup::Checkup,
    ids::PciAddress,
    text::{keyword, quoted},
};

/// An X server or the driver itself keeps this much on a card, with or without a screen.
pub const NEGLIGIBLE_MIB: u64 = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reading {
    pub mode: Option<Mode>,
    pub memory_used_mib: Option<u64>,
    /// Asked only of a card that has some memory in use.
    pub memory_sharer: Option<MemorySharer>,
    pub processes: Option<Vec<GpuProcess>>,
    /// The pids among them of the site's small services. They keep no job off.
    #[serde(skip)]
    pub residents: Vec<i32>,
    pub display: Option<bool>,
    /// The card is in MIG mode.
    pub mig: Option<bool>,
    pub ecc: Option<EccCounts>,
    /// Since the driver loaded. These harm nothing, but `reseterr` clears them too.
    pub corrected_ecc: Option<u64>,
    pub remap_pending: Option<bool>,
    pub remap_failed: Option<bool>,
    pub retirement_pending: Option<bool>,
    /// NVML's `nvmlDeviceGpuRecoveryAction_t`.
    pub recovery_action: Option<u32>,
    /// NVML's bits for why the clocks are down.
    pub slowdown: Option<u64>,
    pub nvlinks_up: Option<u8>,
    /// Short of [`Depth::Links`], a cheap hint of that: how many the card says lead to a switch.
    pub nvlinks_to_switches: Option<u8>,
    pub fabric: Option<Fabric>,
    pub persistence: Option<bool>,
    pub energy_millijoules: Option<u64>,
    pub accounting: Option<bool>,
    pub slowed: Option<Slowed>,
    /// These two only from [`Depth::Checkup`] on.
    pub checkup: Option<Box<Checkup>>,
    pub utilization_percent: Option<u32>,
    /// Only in a node's file, for the driver's accounts.
    pub usage: Option<Vec<Usage>>,
}

impl Reading {
    pub fn ecc_in_words(&self) -> String {
        let shown =
            |count: Option<u64>| count.map_or("unknown".to_owned(), |count| count.to_string());
        format!(
            "volatile ECC errors: {} corrected, {} uncorrectable; lifetime uncorrectable: {}",
            shown(self.corrected_ecc),
            shown(self.ecc.map(|ecc| ecc.volatile)),
            shown(self.ecc.and_then(|ecc| ecc.lifetime)),
        )
    }
}

/// What else counts as memory in use, beside the card's processes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemorySharer {
    /// The card is a NUMA node, as on GH200 and GB200, and the kernel keeps files in it.
    System,
    /// A vGPU's reserve.
    Hypervisor,
}

/// How much a reading includes. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Depth {
    /// Only memory and processes.
    Occupancy,
    /// What can call for a quarantine, and the counters for a job's figures.
    AfterJob,
    /// What passes by itself, but keeps a job off meanwhile.
    BeforeJob,
    /// A dear call for each NVLink.
    Links,
    Checkup,
    /// Several calls for each NVLink.
    Counters,
    /// It reads the card's flash memory.
    Identity,
}

/// For how long the card's clocks have been held down, since the driver loaded. The power cap is
/// normal, and is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slowed {
    pub heat_nanoseconds: u64,
    pub power_brake_nanoseconds: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuProcess {
    pub pid: i32,
    pub memory_mib: Option<u64>,
    #[serde(default)]
    pub graphics: bool,
}

/// Uncorrectable errors since the driver loaded, and in the card's life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EccCounts {
    pub volatile: u64,
    pub lifetime: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fabric {
    Starting,
    Ready,
    /// It works, with less bandwidth.
    Limited,
    Unhealthy,
    Failed,
}

/// The driver's account of one process, running or ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Usage {
    pub pid: i32,
    /// Microseconds since the epoch.
    pub started: i64,
    pub peak_memory_mib: Option<u64>,
    /// `None` while it runs.
    #[serde(default)]
    pub milliseconds: Option<u64>,
    /// The mean over its life, cut down to a whole number.
    #[serde(default)]
    pub percent: Option<u32>,
}

impl Usage {
    /// Microseconds since the epoch.
    pub fn ended(&self) -> Option<i64> {
        Some(self.started.saturating_add_unsigned(self.milliseconds?.saturating_mul(1000)))
    }
}

/// One device as CUDA lists it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CudaDevice {
    pub name: String,
    /// Without `GPU-` or `MIG-`, which CUDA doesn't tell. Drivers before 396 give none.
    pub uuid: Option<String>,
    pub pci: Option<PciAddress>,
}

/// An error that the driver wrote to the kernel log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Xid {
    pub sequence: u64,
    pub pci: PciAddress,
    pub code: u32,
    #[serde(default)]
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub enum Mode {
    Shared,
    ExclusiveThread,
    Prohibited,
    ExclusiveProcess,
}

impl Mode {
    /// One of the two modes that a job may ask for.
    pub fn requested(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Self::Shared) => Ok(Self::Shared),
            // Drivers have dropped exclusive-thread mode.
            Ok(Self::ExclusiveProcess | Self::ExclusiveThread) => Ok(Self::ExclusiveProcess),
            _ => Err(format!("the mode is shared or exclusive_process, not {}", quoted(text))),
        }
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match keyword(text).as_str() {
            "shared" | "default" => Ok(Self::Shared),
            "exclusive_process" | "exclusive" => Ok(Self::ExclusiveProcess),
            "exclusive_thread" => Ok(Self::ExclusiveThread),
            "prohibited" => Ok(Self::Prohibited),
            _ => Err(format!("{} is not a compute mode", quoted(text))),
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Shared => "shared",
            Self::ExclusiveThread => "exclusive_thread",
            Self::Prohibited => "prohibited",
            Self::ExclusiveProcess => "exclusive_process",
        })
    }
}

/// The only things that we ever change on a card. Lifetime counters are not among them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Mode(Mode),
    ClearVolatileEcc,
    PersistenceOn,
}

/// Why the driver gave no answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    /// The library or the kernel module is missing or unusable, for every GPU.
    NoDriver(String),
    /// The driver hung, crashed or failed with no explanation before it had looked at any one GPU.
    Stalled(String),
    /// A call on the card hangs, crashes the library or fails with no explanation.
    Unresponsive(String),
    OffTheBus,
    /// The card answers, with an error that means it is broken.
    Sick(String),
    /// Another card, another MIG layout or nothing is at that address.
    Changed,
    NoPermission,
    Unsupported,
    /// No time was left, or the driver's process was killed or met a bug of ours. That says
    /// nothing of any card.
    Interrupted(String),
    /// An error of CUDA's, by its number in cuda.h.
    Cuda(i32),
    /// Any other error from a call on a card.
    Other(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Changed => "the driver no longer shows it",
            Self::NoPermission => "the driver denies permission",
            Self::Cuda(code) => return write!(f, "CUDA gives error {code}"),
            Self::OffTheBus => "it has fallen off the bus",
            Self::Unsupported => "the card does not support that",
            Self::NoDriver(text)
            | Self::Stalled(text)
            | Self::Unresponsive(text)
            | Self::Sick(text)
            | Self::Interrupted(text)
            | Self::Other(text) => text,
        })
    }
}

impl std::error::Error for Failure {}

/// What the driver has logged since it was last loaded.
#[derive(Clone, Debug, Default)]
pub struct KernelLog {
    /// Oldest first.
    pub xids: Vec<Xid>,
    /// An NVSwitch's SXids, with its own address.
    pub switch_errors: Vec<Xid>,
    /// Each card that has failed to start, with the last line that says so.
    pub failed_starts: Vec<(PciAddress, u64)>,
    /// The line that says that it was loaded, if that is still in the log.
    pub load_sequence: Option<u64>,
    pub last_sequence: u64,
}
