//! Verdicts on one reading of one GPU. What is unknown counts for nothing.

use crate::model::{
    checkup::Checkup,
    finding::{Finding, Verdict},
    ids::GpuId,
    inventory::Gpu,
    ledger::Cure,
    reading::{EccCounts, Fabric, Failure, GpuProcess, Mode, NEGLIGIBLE_MIB, Reading},
    text::counted,
};

const HARDWARE_SLOWDOWN: u64 = 0x8;
const THERMAL_SLOWDOWN: u64 = 0x40;
const POWER_BRAKE: u64 = 0x80;

/// The remedy of a warning, which an admin may also accept.
pub fn or_accept(gpu: &GpuId, remedy: &str) -> String {
    format!("{remedy}; to accept it: gpu-check resume {}", gpu.card_label())
}

pub const LOOK_AGAIN: &str = "it returns by itself once a later look finds it well";

/// What a failed call says of the GPU that it was about.
pub fn of_failure(gpu: &GpuId, failure: &Failure) -> Finding {
    let reason = format!("{failure} at {}", gpu.pci);
    match failure {
        Failure::Unresponsive(_) => {
            Finding { unresponsive: true, ..Finding::withheld(reason, LOOK_AGAIN) }
        }
        Failure::OffTheBus => {
            Finding { unresponsive: true, ..Finding::quarantine(gpu, Cure::Reset, reason) }
        }
        Failure::Sick(reason) => Finding::quarantine(gpu, Cure::Reset, reason),
        other => Finding::withheld(other.to_string(), "if it lasts, run: gpu-check init"),
    }
}

/// Uncorrectable errors that have come since `seen`. A lifetime count at first sight is old.
pub fn new_ecc_errors(now: EccCounts, seen: Option<EccCounts>) -> u64 {
    // Volatile counts start again when the driver unloads, which it may between any two jobs.
    let before = seen.map_or(0, |seen| seen.volatile);
    let volatile = if now.volatile < before { now.volatile } else { now.volatile - before };
    let lifetime = now.lifetime.zip(seen.and_then(|seen| seen.lifetime));
    volatile.max(lifetime.map_or(0, |(now, before)| now.saturating_sub(before)))
}

/// The driver's own advice, from field 230 or Xid 154.
pub fn of_recovery_action(gpu: &GpuId, action: u32) -> Option<Finding> {
    Some(match action {
        0 => return None,
        1 | 4 | 6 => Finding::quarantine(gpu, Cure::Reset, "the driver asks for a reset"),
        2 | 7 => Finding::quarantine(gpu, Cure::Reboot, "the driver asks for a reboot"),
        3 => Finding::withheld(
            "the driver asks for peer-to-peer traffic to drain",
            "let the jobs on its peers end",
        ),
        _ => Finding::warning(
            format!("the driver asks for recovery action {action}"),
            "see `nvidia-smi -q`",
        ),
    })
}

/// What is wrong with the hardware, worst first.
pub fn of_hardware(gpu: &Gpu, reading: &Reading, ecc_seen: Option<EccCounts>) -> Vec<Finding> {
    let id = &gpu.id;
    let mut findings = Vec::new();
    if reading.remap_failed == Some(true) {
        findings.push(Finding::quarantine(id, Cure::Admin, "a memory row could not be remapped"));
    }
    if let Some(errors @ 1..) = reading.ecc.map(|now| new_ecc_errors(now, ecc_seen)) {
        findings.push(Finding::quarantine(
            id,
            Cure::Admin,
            counted(errors as usize, "new uncorrectable ECC error"),
        ));
    }
    if reading.remap_pending == Some(true) {
        findings.push(Finding::quarantine(id, Cure::Reset, "a memory row waits to be remapped"));
    }
    if reading.retirement_pending == Some(true) {
        findings.push(Finding::quarantine(id, Cure::Reset, "a memory page waits to be retired"));
    }
    findings.extend(reading.checkup.as_ref().and_then(|checkup| of_worn_memory(id, checkup)));
    findings.extend(reading.recovery_action.and_then(|action| of_recovery_action(id, action)));

    let slowdown = reading.slowdown.unwrap_or(0);
    if slowdown & THERMAL_SLOWDOWN != 0 {
        findings.push(Finding::withheld("hardware slowdown: too hot", "check its cooling"));
    } else if slowdown & POWER_BRAKE != 0 {
        findings
            .push(Finding::withheld("hardware slowdown: power brake", "check the power supply"));
    } else if slowdown & HARDWARE_SLOWDOWN != 0 {
        // By itself this bit also shows while a card changes its power state.
        findings
            .push(Finding::warning("hardware slowdown", "if it lasts, check power and cooling"));
    }

    if let Some(up) =
        reading.nvlinks_up.filter(|up| *up < gpu.card.nvlinks && gpu.card.mig.is_none())
    {
        // A direct link also goes down when the card at its other end does.
        let verdict = if gpu.card.nvswitch { Verdict::Withheld } else { Verdict::Warning };
        let reason = match up {
            0 => "all of its NVLinks are down".to_owned(),
            _ => format!("{} of {} NVLinks are down", gpu.card.nvlinks - up, gpu.card.nvlinks),
        };
        findings.push(Finding::new(verdict, reason, or_accept(id, "see `nvidia-smi nvlink -s`")));
    }
    findings.extend(reading.fabric.and_then(|fabric| of_fabric(id, fabric)));
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.verdict));
    findings
}

/// By the limits of NVIDIA's own diagnostic.
fn of_worn_memory(gpu: &GpuId, checkup: &Checkup) -> Option<Finding> {
    let (cure, reason) = if checkup.sram_threshold_exceeded == Some(true) {
        (Cure::Admin, "its SRAM has had more errors than NVIDIA allows")
    } else if checkup.has_unrepairable_memory == Some(true) {
        (Cure::Admin, "it has memory that can't be repaired")
    } else if checkup.uncorrectable_remaps >= Some(512) {
        (Cure::Admin, "it has remapped 512 rows or more for uncorrectable errors")
    } else if checkup.retired_pages >= Some(63) {
        (Cure::Admin, "it has retired 63 memory pages or more")
    } else if checkup.repair_pending == Some(true) {
        (Cure::Reset, "a part of it waits to be repaired")
    } else {
        return None;
    };
    let mut finding = Finding::quarantine(gpu, cure, reason);
    if cure == Cure::Admin {
        finding.remedy = format!("replace the card; for the ticket: gpu-check card {}", gpu.label);
    }
    Some(finding)
}

fn of_fabric(gpu: &GpuId, fabric: Fabric) -> Option<Finding> {
    let remedy = "systemctl status nvidia-fabricmanager";
    Some(match fabric {
        Fabric::Ready => return None,
        Fabric::Limited => {
            Finding::warning("its NVLink fabric has less bandwidth", or_accept(gpu, remedy))
        }
        Fabric::Starting => Finding::withheld("the NVLink fabric is not ready", remedy),
        Fabric::Unhealthy => Finding::withheld("its NVLink fabric is unhealthy", remedy),
        Fabric::Failed => Finding::withheld("it failed to join the NVLink fabric", remedy),
    })
}

fn drives_display(gpu: &Gpu, reading: &Reading) -> bool {
    reading.display.unwrap_or(gpu.card.display)
}

/// Whether the card drives a screen with no more memory than a desktop takes.
fn has_plain_desktop(gpu: &Gpu, reading: &Reading) -> bool {
    let drawing = reading.processes.iter().flatten().filter(|process| process.graphics);
    let mib: u64 = drawing.filter_map(|process| process.memory_mib).sum();
    drives_display(gpu, reading) && mib <= (gpu.memory_mib().unwrap_or(0) / 4).max(1024)
}

/// The processes that are using the GPU for something other than a desktop or a small service.
pub fn users<'a>(
    gpu: &Gpu,
    reading: &'a Reading,
) -> impl Iterator<Item = &'a GpuProcess> + use<'a> {
    let has_plain_desktop = has_plain_desktop(gpu, reading);
    let belongs = move |process: &GpuProcess| {
        let is_small = process.memory_mib.unwrap_or(0) <= NEGLIGIBLE_MIB;
        (process.graphics && (has_plain_desktop || is_small))
            || reading.residents.contains(&process.pid)
    };
    reading.processes.iter().flatten().filter(move |process| !belongs(process))
}

/// So little of the GPU's memory that no job would miss it.
pub fn small_mib(gpu: &Gpu) -> u64 {
    gpu.memory_mib().map_or(1024, |total| (total / 20).clamp(NEGLIGIBLE_MIB, 1024))
}

/// Memory in use that no process accounts for, if it is more than the driver keeps for itself.
pub fn stray_memory_mib(gpu: &Gpu, reading: &Reading) -> Option<u64> {
    let may_be_anothers =
        drives_display(gpu, reading) || reading.memory_sharer.is_some() || gpu.shares_its_memory();
    if may_be_anothers || users(gpu, reading).next().is_some() {
        return None;
    }
    let listed: u64 =
        reading.processes.iter().flatten().filter_map(|process| process.memory_mib).sum();
    reading
        .memory_used_mib
        .map(|used| used.saturating_sub(listed))
        .filter(|stray| *stray > small_mib(gpu))
}

/// Why a healthy GPU that nobody holds won't do for a job that would set `mode`.
pub fn of_idle(
    gpu: &Gpu,
    reading: &Reading,
    mode: Option<Mode>,
    describe: impl Fn(i32) -> String,
) -> Option<Finding> {
    if let Some(occupied) = of_occupancy(gpu, reading, describe) {
        return Some(occupied);
    }
    if mode.or(reading.mode) == Some(Mode::Prohibited) {
        let remedy = format!("nvidia-smi -i {} -c DEFAULT, or set default_mode", gpu.id.pci);
        return Some(Finding::withheld("in prohibited mode", remedy));
    }
    None
}

/// Why a GPU that nobody holds is not empty. `describe` names a process.
pub fn of_occupancy(
    gpu: &Gpu,
    reading: &Reading,
    describe: impl Fn(i32) -> String,
) -> Option<Finding> {
    let pids: Vec<i32> = users(gpu, reading).map(|process| process.pid).collect();
    if let Some((&first, more)) = pids.split_first() {
        let more =
            if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
        let reason = format!("in use by {}{more}", describe(first));
        return Some(Finding::withheld(reason, format!("have its owner end it, or: kill {first}")));
    }
    stray_memory_mib(gpu, reading).map(|mib| {
        let remedy =
            format!("look for a container that uses it, else: gpu-check reset {}", gpu.index);
        Finding::withheld(format!("{mib} MiB in use with no process"), remedy)
    })
}
