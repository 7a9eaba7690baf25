//! Scripted work on the fake library's cards, and a clock that a test can wind on.

use std::{fs, io::Write, os::unix::fs::PermissionsExt};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::Node;

/// Higher than any real one.
pub const PID: i32 = 5_000_000;

/// For so many seconds, that percentage, with that much memory.
pub type Phase = (f64, u32, u64);

impl Node {
    /// Lets any user's job add to the cards' loads.
    pub fn with_loads(self) -> Self {
        fs::create_dir(self.path("lib/loads")).unwrap();
        for uuid in self.file().readings.keys() {
            let path = self.path(&format!("lib/loads/{uuid}"));
            fs::write(&path, "").unwrap();
            fs::set_permissions(path, PermissionsExt::from_mode(0o666)).unwrap();
        }
        self
    }

    /// As `nvidia-smi --accounting-mode=1` does.
    pub fn enable_accounting(&self) {
        self.edit(|file| {
            let modes = file.readings.values_mut().filter_map(|it| it.accounting.as_mut());
            modes.for_each(|is_enabled| *is_enabled = true);
        });
    }

    fn time_let_pass(&self) -> i64 {
        self.read("lib/clock").parse().unwrap_or(0)
    }

    /// A process that starts on `card` in `delay` seconds.
    pub fn run_on(&self, card: usize, pid: i32, delay: f64, phases: &[Phase]) {
        self.run_on_gpu(&self.uuid(card), pid, delay, phases);
    }

    pub fn run_on_gpu(&self, uuid: &str, pid: i32, delay: f64, phases: &[Phase]) {
        let path = self.path(&format!("lib/loads/{uuid}"));
        let mut file = fs::File::options().append(true).open(path).unwrap();
        let mut from =
            Timestamp::now().as_millisecond() + self.time_let_pass() + (delay * 1e3) as i64;
        for (seconds, percent, mib) in phases {
            let until = from + (seconds * 1e3) as i64;
            file.write_all(format!("{pid} {from} {until} {percent} {mib}\n").as_bytes()).unwrap();
            from = until;
        }
    }

    /// For a job's script: a process on its `nth` GPU for that long, and the wait for it.
    pub fn work_from_shell(&self, nth: usize, (seconds, percent, mib): Phase) -> String {
        format!(
            "now=$(date +%s%3N); gpu=$(echo $GPU_HOOKS_UUIDS | cut -d , -f {}); \
             echo $(({PID} + $$)) $now $((now + {})) {percent} {mib} >>{}/lib/loads/$gpu; sleep {seconds}",
            nth + 1,
            (seconds * 1e3) as i64,
            self.dir()
        )
    }

    /// Makes every grant and every load that much older.
    pub fn let_pass(&self, seconds: i64) {
        let mut state: Value = serde_json::from_str(&self.read("state/state.json")).unwrap();
        for grant in state["data"]["grants"].as_array_mut().unwrap() {
            let since: Timestamp = grant["since"].as_str().unwrap().parse().unwrap();
            grant["since"] = (since - SignedDuration::from_secs(seconds)).to_string().into();
        }
        self.write("state/state.json", &state.to_string());
        self.write("lib/clock", &(self.time_let_pass() + seconds * 1000).to_string());
    }

    /// A node check after each of so many minutes.
    pub fn patrol_for(&self, minutes: usize) {
        for _ in 0..minutes {
            self.let_pass(60);
            self.patrol();
        }
    }

    /// The GPUs of the job's last release.
    #[track_caller]
    pub fn figures(&self, job: &str) -> Vec<Value> {
        let history = self.check(&format!("history --job {job} --json")).json();
        let mut events = history["events"].as_array().unwrap().iter();
        let release = events.rfind(|event| event["event"] == "release").unwrap();
        release["gpus"].as_array().unwrap().clone()
    }
}

#[track_caller]
pub fn assert_near(value: &Value, expected: f64, within: f64) {
    let is_near = value.as_f64().is_some_and(|value| (value - expected).abs() <= within);
    assert!(is_near, "{value} is not within {within} of {expected}");
}
