//! The real driver, through nvml-wrapper.

mod activity;
mod checkup;
mod describe;
mod raw;
mod read;

use std::{
    path::Path as FilePath,
    sync::{Mutex, PoisonError},
    thread::sleep,
    time::{Duration, Instant},
};

use nvml_wrapper::{
    Device, Nvml,
    enum_wrappers::device::{ComputeMode, EccCounter},
    error::NvmlError,
};

use super::{Driver, DriverInfo, Path};
use crate::{
    model::{
        ids::{GpuId, NvmlIndex, PciAddress, Uuid},
        inventory::Card,
        meter::Activity,
        reading::{Change, Depth, Fabric, Failure, Mode, Reading},
    },
    os::{kernel_module, pci},
};

/// For cards that have just been started to join their fabric.
const TIME_TO_JOIN: Duration = Duration::from_secs(5);

pub struct Library {
    nvml: Nvml,
    started: Instant,
    /// The handles of the cards whose UUID has been confirmed.
    known: Mutex<Vec<(Uuid, usize)>>,
}

impl From<NvmlError> for Failure {
    fn from(error: NvmlError) -> Self {
        use NvmlError::*;
        match error {
            GpuLost => Self::OffTheBus,
            Unknown => Self::Unresponsive("the driver answers \"Unknown Error\"".to_owned()),
            ResetRequired | InsufficientPower | IrqIssue | CorruptedInfoROM => {
                Self::Sick(error.to_string())
            }
            NotFound => Self::Changed,
            NotSupported => Self::Unsupported,
            NoPermission | OperatingSystem => Self::NoPermission,
            other => Self::Other(other.to_string()),
        }
    }
}

/// An answer that a card or driver may lack. Only an error that names a broken card counts.
fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, Failure> {
    use NvmlError::*;
    match answer {
        Err(
            error @ (GpuLost | ResetRequired | InsufficientPower | IrqIssue | CorruptedInfoROM),
        ) => Err(error.into()),
        answer => Ok(answer.ok()),
    }
}

/// An answer that a card may lack, but whose failure must not pass for "nothing there".
fn if_supported<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, Failure> {
    use NvmlError::*;
    match answer {
        Err(NotSupported | NoPermission | FunctionNotFound | FailedToLoadSymbol(_)) => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

fn to_nvml(mode: Mode) -> ComputeMode {
    match mode {
        Mode::Shared => ComputeMode::Default,
        Mode::ExclusiveThread => ComputeMode::ExclusiveThread,
        Mode::Prohibited => ComputeMode::Prohibited,
        Mode::ExclusiveProcess => ComputeMode::ExclusiveProcess,
    }
}

fn mode_of(device: &Device) -> Result<Option<Mode>, Failure> {
    Ok(if_supported(device.compute_mode())?.map(|mode| match mode {
        ComputeMode::Default => Mode::Shared,
        ComputeMode::ExclusiveThread => Mode::ExclusiveThread,
        ComputeMode::Prohibited => Mode::Prohibited,
        ComputeMode::ExclusiveProcess => Mode::ExclusiveProcess,
    }))
}

impl Library {
    pub fn load(path: &FilePath) -> Result<Self, Failure> {
        let nvml = Nvml::builder().lib_path(path.as_os_str()).init();
        nvml.map(|nvml| Self { nvml, started: Instant::now(), known: Mutex::default() }).map_err(
            |error| {
                // One broken card is enough for these.
                if matches!(error, NvmlError::Unknown | NvmlError::GpuLost) {
                    return Failure::Stalled(format!(
                        "the NVIDIA driver does not start ({error}); see the kernel log"
                    ));
                }
                Failure::NoDriver(match error {
                NvmlError::LibloadingError(cause) => {
                    format!("cannot load NVIDIA's library ({cause}); install the NVIDIA driver")
                }
                NvmlError::DriverNotLoaded
                    if pci::cards()
                        .iter()
                        .any(|card| card.driver.as_deref() == Some("nouveau")) =>
                {
                    "nouveau has the cards, so the NVIDIA driver is not loaded; blacklist nouveau, \
                     and reboot"
                        .to_owned()
                }
                NvmlError::DriverNotLoaded => {
                    "the NVIDIA driver is not loaded; run: modprobe nvidia".to_owned()
                }
                NvmlError::LibRmVersionMismatch => format!(
                    "NVIDIA's library is version {} but its kernel module is {}; \
                     reboot, or reload the module",
                    raw::library_version(path).as_deref().unwrap_or("unknown"),
                    kernel_module::version().as_deref().unwrap_or("another"),
                ),
                other => format!("the NVIDIA driver does not start: {other}"),
            })
            },
        )
    }

    /// By address, because a search by UUID may start every card on its way.
    fn at(&self, pci: PciAddress) -> Result<Device<'_>, Failure> {
        let PciAddress { domain, bus, device, function } = pci;
        Ok(self
            .nvml
            .device_by_pci_bus_id(format!("{domain:08X}:{bus:02X}:{device:02X}.{function:X}"))?)
    }

    fn card_of(&self, gpu: &GpuId) -> Result<Device<'_>, Failure> {
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, handle)) = known().iter().find(|(uuid, _)| uuid == gpu.card()) {
            // SAFETY: a handle lasts until NVML is shut down, which it never is.
            return Ok(unsafe { Device::new(*handle as _, &self.nvml) });
        }
        let card = self.at(gpu.pci)?;
        if card.uuid()? != gpu.card().as_str() {
            return Err(Failure::Changed);
        }
        // SAFETY: it is only handed back to the same NVML.
        known().push((gpu.card().clone(), unsafe { card.handle() } as usize));
        Ok(card)
    }
}

impl Driver for Library {
    fn info(&self) -> Result<DriverInfo, Failure> {
        let info = || {
            Ok(DriverInfo {
                driver_version: self.nvml.sys_driver_version()?,
                cards: self.nvml.device_count()?,
            })
        };
        info().map_err(|error: NvmlError| {
            Failure::NoDriver(format!("the NVIDIA driver does not list its GPUs: {error}"))
        })
    }

    fn describe(&self, index: NvmlIndex) -> Result<Card, Failure> {
        describe::card(&self.nvml.device_by_index(index.0)?, |pci| self.at(pci).is_ok())
    }

    fn paths(
        &self,
        from: PciAddress,
        has_direct_links: bool,
        to: &[PciAddress],
    ) -> Result<Vec<Path>, Failure> {
        let card = self.at(from)?;
        let ends = if has_direct_links { describe::nvlink_ends(&card)? } else { Vec::new() };
        to.iter().map(|other| describe::path(&card, &ends, self.at(*other)?, *other)).collect()
    }

    fn read(&self, gpu: &GpuId, depth: Depth) -> Result<Reading, Failure> {
        let card = self.card_of(gpu)?;
        let mut reading = read::reading(&card, gpu, depth)?;
        // Without persistence, our own start has begun the card's probe of the fabric anew.
        while reading.persistence == Some(false)
            && reading.fabric == Some(Fabric::Starting)
            && self.started.elapsed() < TIME_TO_JOIN
        {
            sleep(Duration::from_millis(200));
            reading = read::reading(&card, gpu, depth)?;
        }
        Ok(reading)
    }

    fn activity(&self, gpu: &GpuId, records_since: Option<i64>) -> Result<Activity, Failure> {
        Ok(activity::read(&self.card_of(gpu)?, records_since))
    }

    fn apply(&self, gpu: &GpuId, change: Change) -> Result<Option<Mode>, Failure> {
        let mut card = self.card_of(gpu)?;
        match change {
            Change::Mode(mode) => card.set_compute_mode(to_nvml(mode)),
            Change::ClearVolatileEcc => card.clear_ecc_error_counts(EccCounter::Volatile),
            Change::PersistenceOn => card.set_persistent(true),
        }?;
        mode_of(&card)
    }
}
