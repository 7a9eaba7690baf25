//! A scripted load, and all that the driver would have noted of it.
//!
//! Each line of `loads/UUID` is `PID FROM UNTIL PERCENT MIB`, in milliseconds since the epoch. Lines
//! of one pid that follow on each other are one process. `clock` holds the milliseconds that a test
//! has let pass, by which those times are ahead of the real ones.

use std::{
    ffi::{c_uint, c_ulonglong},
    fs,
    io::Write,
};

use gpu_hooks::model::reading::{GpuProcess, Usage};

use crate::{device_calls, library::*};

const RING_SLOTS: i64 = 72;
const SAMPLE_MILLISECONDS: i64 = 166;
const ENDED_KEPT: usize = 128;
const IDLE_WATTS: i64 = 50;
const WATTS_FOR_EACH_PERCENT: i64 = 3;

struct Phase {
    pid: i32,
    from: i64,
    until: i64,
    percent: i64,
    memory_mib: u64,
}

impl Phase {
    /// In percent times milliseconds.
    fn work(&self, from: i64, until: i64) -> i64 {
        (self.until.min(until) - self.from.max(from)).max(0) * self.percent
    }
}

pub struct Load {
    phases: Vec<Phase>,
    now: i64,
}

fn time_let_pass() -> i64 {
    fs::read_to_string(DIRECTORY.join("clock")).map_or(0, |text| text.parse().unwrap())
}

pub fn now() -> i64 {
    jiff::Timestamp::now().as_millisecond() + time_let_pass()
}

/// Notes that this process has kept a GPU busy since then, if the test has a folder of loads.
pub fn note_work(gpu: &str, from: i64) {
    let path = DIRECTORY.join("loads").join(gpu);
    if let Ok(mut file) = fs::File::options().create(true).append(true).open(path) {
        let line = format!("{} {from} {} 100 300\n", std::process::id(), now());
        file.write_all(line.as_bytes()).unwrap();
    }
}

impl Load {
    /// `None` if there is no script for it.
    pub fn on(unit: &Unit) -> Option<Self> {
        let text = fs::read_to_string(DIRECTORY.join("loads").join(unit.uuid().as_str())).ok()?;
        let phase = |line: &str| {
            let numbers: Vec<i64> = line.split_whitespace().map(|it| it.parse().unwrap()).collect();
            let [pid, from, until, percent, mib] = numbers[..] else { panic!("{line:?}") };
            Phase { pid: pid as i32, from, until, percent, memory_mib: mib as u64 }
        };
        Some(Self { phases: text.lines().map(phase).collect(), now: now() })
    }

    pub fn processes(&self) -> impl Iterator<Item = GpuProcess> {
        let current = self.phases.iter().filter(|it| (it.from..it.until).contains(&self.now));
        current.map(|it| GpuProcess {
            pid: it.pid,
            memory_mib: Some(it.memory_mib),
            graphics: false,
        })
    }

    fn work(&self, from: i64, until: i64) -> i64 {
        self.phases.iter().map(|phase| phase.work(from, until)).sum()
    }

    /// The newest is 0.
    fn sample(&self, age: i64) -> (i64, u32) {
        let end = (self.now / SAMPLE_MILLISECONDS - age) * SAMPLE_MILLISECONDS;
        (end, (self.work(end - SAMPLE_MILLISECONDS, end) / SAMPLE_MILLISECONDS).min(100) as u32)
    }

    /// The ended processes that are kept, as they ended, and then the running ones.
    fn accounts(&self) -> Vec<Usage> {
        let processes = self.phases.chunk_by(|a, b| a.pid == b.pid && b.from - a.until <= 50);
        let account = |phases: &[Phase]| {
            let (from, until) = (phases[0].from, phases[phases.len() - 1].until);
            let work: i64 = phases.iter().map(|phase| phase.work(from, self.now)).sum();
            let begun = phases.iter().filter(|phase| phase.from <= self.now);
            Usage {
                pid: phases[0].pid,
                started: (from - time_let_pass()) * 1000,
                peak_memory_mib: begun.map(|phase| phase.memory_mib).max(),
                milliseconds: (until <= self.now).then_some((until - from) as u64),
                percent: Some((work / (until.min(self.now) - from).max(1)) as u32),
            }
        };
        let (mut ended, running): (Vec<Usage>, _) = processes
            .filter(|phases| phases[0].from <= self.now)
            .map(account)
            .partition(|usage| usage.milliseconds.is_some());
        ended.sort_by_key(Usage::ended);
        let mut kept: Vec<Usage> = Vec::new();
        for usage in ended.into_iter().rev().filter(|_| !FAULTS.hides_ended_processes) {
            if kept.len() < ENDED_KEPT && kept.iter().all(|later| later.pid != usage.pid) {
                kept.insert(0, usage);
            }
        }
        [kept, running].concat()
    }
}

fn accounts(unit: &Unit) -> Result<Vec<Usage>, nvmlReturn_t> {
    let listed = unit.value(|it| (it.accounting == Some(true)).then(|| it.usage.clone()))?;
    Ok([listed.unwrap_or_default(), Load::on(unit).map_or(Vec::new(), |it| it.accounts())].concat())
}

device_calls! {
    fn nvmlDeviceGetUtilizationRates(unit, rates: *mut nvmlUtilization_t) {
        let scripted = Load::on(&unit).map_or(0, |load| load.sample(0).1);
        put(rates, nvmlUtilization_t { gpu: unit.value(|it| it.utilization_percent)?.max(scripted), memory: 0 })
    }

    fn nvmlDeviceGetSamples(
        unit, _what: nvmlSamplingType_t, _since: c_ulonglong, kind: *mut nvmlValueType_t,
        count: *mut c_uint, list: *mut nvmlSample_t,
    ) {
        unit.value(|it| it.utilization_percent)?;
        // A card that has done nothing may have no samples.
        let load = Load::on(&unit).ok_or(NOT_FOUND)?;
        let sample = |age| {
            // Not in order, and not on the wall clock.
            let (end, uiVal) = load.sample((age + 30) % RING_SLOTS);
            nvmlSample_t { timeStamp: (end - 1_500_000_000_000) as u64 * 1000, sampleValue: nvmlValue_t { uiVal } }
        };
        put(kind, nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT)?;
        put_list(count, list, (0..RING_SLOTS).map(sample).collect())
    }

    fn nvmlDeviceGetTotalEnergyConsumption(unit, energy: *mut c_ulonglong) {
        let scripted = Load::on(&unit).map_or(0, |load| load.work(0, load.now) * WATTS_FOR_EACH_PERCENT);
        put(energy, unit.value(|it| it.energy_millijoules)? + (scripted + time_let_pass() * IDLE_WATTS) as u64)
    }

    fn nvmlDeviceGetAccountingMode(unit, is_on: *mut nvmlEnableState_t) {
        put(is_on, unit.value(|it| it.accounting)?.into())
    }

    fn nvmlDeviceSetAccountingMode(unit, mode: nvmlEnableState_t) {
        let is_enabled = mode == nvmlEnableState_enum_NVML_FEATURE_ENABLED;
        edit_node(|node| {
            let setting = node.readings.get_mut(unit.uuid()).and_then(|it| it.accounting.as_mut());
            setting.map(|setting| *setting = is_enabled).is_some()
        })
    }

    fn nvmlDeviceGetAccountingPids(unit, count: *mut c_uint, pids: *mut c_uint) {
        put_list(count, pids, accounts(&unit)?.iter().map(|it| it.pid as c_uint).collect())
    }

    // Of two with one pid, the ended one is found.
    fn nvmlDeviceGetAccountingStats(unit, pid: c_uint, stats: *mut nvmlAccountingStats_t) {
        let usage = accounts(&unit)?.into_iter().find(|it| it.pid as c_uint == pid).ok_or(NOT_FOUND)?;
        put(stats, nvmlAccountingStats_t {
            gpuUtilization: usage.percent.unwrap_or(NVML_VALUE_NOT_AVAILABLE as c_uint),
            maxMemoryUsage: usage.peak_memory_mib.map_or(NVML_VALUE_NOT_AVAILABLE as u64, |mib| mib << 20),
            startTime: usage.started as u64,
            time: usage.milliseconds.unwrap_or(0),
            isRunning: usage.milliseconds.is_none().into(),
            ..std::mem::zeroed()
        })
    }
}
