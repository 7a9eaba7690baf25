//! Rounds of concurrent hooks, each round under one kind of trouble.

use std::{
    fs::File,
    process::{Command, Stdio},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use gpu_hooks::{
    driver::built_in,
    model::{
        node_file::NodeFile,
        reading::{EccCounts, Failure, Mode},
    },
};

use super::{
    oracle::Oracle,
    sabotage::{self, Sabotage},
};
use crate::harness::{Node, Process, Run, faults::Effect};
use gpu_hooks::os::system::is_root;

const CARDS: usize = 8;
const WORKERS: usize = 4;
const STEPS: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
enum Trouble {
    None,
    Stranger,
    EccErrors,
    UnknownError,
    Vanishes,
    Crashes,
    Hangs,
    /// The call that sets its mode comes back after the hook has given up.
    WakesLate,
    /// Every card is silent for a while.
    DriverPauses,
    SlowStart,
    /// It says "Unknown Error", and the kernel says nothing.
    Unexplained,
    CudaDown,
    ProofFails,
    FullDisk,
    ReadOnlyDisk,
}

impl Trouble {
    /// Whether it leaves evidence that only an admin or a reboot may set aside.
    fn lasts(self) -> bool {
        matches!(self, Self::EccErrors | Self::UnknownError)
    }
}

struct Job {
    id: String,
    request: String,
    count: usize,
    mode: Option<Mode>,
    owner: Process,
}

pub struct Storm {
    node: Node,
    well: NodeFile,
    oracle: Mutex<Oracle>,
    random: Rng,
    sabotage: Sabotage,
}

impl Storm {
    pub fn new(seed: u64, sabotage: Sabotage) -> Self {
        let node = Node::new(built_in::nvswitch(CARDS));
        node.small_disk();
        node.set(3, |it| it.mode = Some(Mode::ExclusiveProcess));
        node.configure(&format!("timeout_seconds = {}", TIMEOUT.as_secs()));
        node.check("init").ok();
        Self {
            well: node.file(),
            node,
            oracle: Mutex::default(),
            random: Rng::with_seed(seed),
            sabotage,
        }
    }

    fn oracle(&self) -> std::sync::MutexGuard<'_, Oracle> {
        self.oracle.lock().unwrap()
    }

    /// Returns the promises that were broken, as soon as any is.
    pub fn run(mut self, operations: u64) -> Vec<String> {
        use Trouble::*;
        let kinds = [
            None,
            Stranger,
            EccErrors,
            UnknownError,
            Vanishes,
            Crashes,
            Hangs,
            WakesLate,
            DriverPauses,
            SlowStart,
            Unexplained,
            CudaDown,
            ProofFails,
            FullDisk,
            ReadOnlyDisk,
        ];
        let rounds = operations.div_ceil((WORKERS * STEPS) as u64) as usize;
        for round in 0..rounds {
            let trouble = match self.sabotage {
                Sabotage::None => kinds[round % kinds.len()],
                Sabotage::NoReturn => Unexplained,
                Sabotage::NoLock | Sabotage::NoRestore => None,
            };
            let card = self.random.usize(..CARDS);
            let workers: Vec<(Rng, Vec<Job>)> =
                (0..WORKERS).map(|_| (self.random.fork(), Vec::new())).collect();
            // Jobs that began while all was well live on into the trouble.
            let workers = self.in_parallel(workers, STEPS / 4);
            let stranger = self.begin(trouble, card);
            // Each hook waits out its whole budget for a driver that is silent.
            let steps =
                if matches!(trouble, DriverPauses | SlowStart) { 3 } else { STEPS - STEPS / 4 };
            let workers = self.in_parallel(workers, steps);
            self.oracle().require(
                stranger.as_ref().is_none_or(Process::is_alive),
                "a stranger was signalled",
                round,
            );
            drop(stranger);
            self.oracle().live.clear();
            drop(workers);
            let reboots = self.random.u8(..4) == 0;
            self.mend_and_audit(trouble, card, reboots);
            if !self.oracle().broken.is_empty() {
                eprintln!(
                    "round {round}: {trouble:?} on card {card}\n{}",
                    self.node.check("history -n 30").out
                );
                break;
            }
        }
        let oracle = self.oracle.into_inner().unwrap();
        if oracle.broken.is_empty() {
            eprintln!("{} operations, {} grants", rounds * WORKERS * STEPS, oracle.grants);
        }
        assert!(oracle.grants > rounds as u64 || !oracle.broken.is_empty(), "hardly any job ran");
        oracle.broken
    }

    fn in_parallel(&self, mut workers: Vec<(Rng, Vec<Job>)>, steps: usize) -> Vec<(Rng, Vec<Job>)> {
        thread::scope(|scope| {
            for (worker, (random, jobs)) in workers.iter_mut().enumerate() {
                scope.spawn(move || (0..steps).for_each(|_| self.step(worker, random, jobs)));
            }
        });
        workers
    }

    fn begin(&self, trouble: Trouble, card: usize) -> Option<Process> {
        let (node, uuid) = (&self.node, self.node.uuid(card));
        let mut stranger = None;
        match trouble {
            Trouble::None => return None,
            Trouble::Stranger => node.occupy(card, stranger.insert(node.sleeper()).pid()),
            Trouble::EccErrors => node.set(card, |it| {
                it.ecc = it.ecc.map(|ecc| EccCounts {
                    volatile: ecc.volatile + 1,
                    lifetime: ecc.lifetime.map(|count| count + 1),
                })
            }),
            Trouble::UnknownError => {
                node.edit(|file| {
                    drop(file.failures.insert(
                        file.cards[card].uuid.clone(),
                        Failure::Unresponsive(String::new()),
                    ))
                });
                node.xid(card, 79);
            }
            Trouble::Vanishes => {
                node.edit(|file| file.cards[card].lost = true);
                if is_root() {
                    let pci = node.file().cards[card].pci;
                    node.kernel_says(&format!(
                        "NVRM: GPU {pci}: RmInitAdapter failed! (0x23:0x65:1438)"
                    ));
                }
            }
            Trouble::Crashes => node.fault("nvmlDeviceGetMemoryInfo", Some(card), Effect::Crash),
            Trouble::Hangs => node.fault("nvmlDevice", Some(card), Effect::Hang),
            Trouble::WakesLate => {
                node.fault(
                    "nvmlDeviceSetComputeMode",
                    Some(card),
                    Effect::DelayMilliseconds(TIMEOUT.as_millis() as u64 / 4 + 5),
                );
                return None;
            }
            Trouble::DriverPauses => {
                node.fault("nvmlDeviceGetMemoryInfo", None, Effect::Hang);
                return None;
            }
            Trouble::SlowStart => {
                node.fault("nvmlInit", None, Effect::Hang);
                return None;
            }
            Trouble::Unexplained => {
                node.fault("nvmlDeviceGetMemoryInfo", Some(card), Effect::Error(999))
            }
            Trouble::CudaDown => {
                node.fault("cuInit", None, Effect::Error(999));
                node.patrol();
                self.oracle().node_has_fault = true;
                return None;
            }
            Trouble::ProofFails => {
                node.fault("cuCtxSynchronize", Some(card), Effect::Error(719));
                node.xid(card, 43);
                return None;
            }
            Trouble::FullDisk => node.fill_disk(true),
            Trouble::ReadOnlyDisk => {
                drop(node.shell("until mount -o remount,ro state; do :; done").ok())
            }
        }
        let mut oracle = self.oracle();
        oracle.disk_is_broken = matches!(trouble, Trouble::FullDisk | Trouble::ReadOnlyDisk);
        // Whoever joins a shared GPU can't tell a stranger from the other sharers.
        let is_shared = oracle.live.values().any(|told| told.shares && told.uuids.contains(&uuid));
        if !(oracle.disk_is_broken || stranger.is_some() && is_shared) {
            oracle.unfit.push(uuid);
        }
        stranger
    }

    /// Every job has ended, most with no epilog. Once the node is mended, nothing may be left.
    fn mend_and_audit(&mut self, trouble: Trouble, card: usize, reboots: bool) {
        let node = &self.node;
        node.shell("mount -o remount,rw state; rm -f lib/clients/*").ok();
        node.fill_disk(false);
        if self.sabotage == Sabotage::NoReturn {
            (0..2).for_each(|_| drop(node.patrol()));
            node.shell("sed -i 's/rechecked\":true/rechecked\":false/' state/health.json").ok();
        }
        node.faults(&Default::default());
        node.edit(|file| {
            (file.failures, file.cards) = (Default::default(), self.well.cards.clone())
        });
        let modes = |file: &NodeFile| {
            file.cards.iter().map(|card| file.readings[&card.uuid].mode).collect::<Vec<_>>()
        };
        if reboots {
            node.reboot();
            (0..CARDS).for_each(|card| node.set(card, |it| it.mode = modes(&self.well)[card]));
        }
        if trouble.lasts() {
            node.check("init");
            node.check(&format!("resume {card}"));
        }
        // A loaded machine must not make a well card look hung in these last looks.
        node.configure("");
        let (_, second) = (node.patrol(), node.patrol());
        let states = node.states();
        self.oracle().require(
            !states.contains("quarantined") && !states.contains("lost"),
            "no needless admin",
            (&second.out, &states),
        );
        let all = node.prolog(&format!("--job audit --gpus {CARDS}"));
        node.epilog("audit");
        node.configure(&format!("timeout_seconds = {}", TIMEOUT.as_secs()));
        // A week passes, or a card would wait for an admin after its third round of trouble.
        node.age("state/health.json");

        let (file, history) = (node.file(), node.read("state/history.jsonl"));
        let mut oracle = self.oracle();
        (oracle.unfit, oracle.disk_is_broken, oracle.node_has_fault) = (Vec::new(), false, false);
        oracle.require(all.code == 0, "a GPU leaked", &all.err);
        oracle.require(modes(&file) == modes(&self.well), "mode left changed", modes(&file));
        for (at, card) in self.well.cards.iter().enumerate() {
            let (before, now) = (&self.well.readings[&card.uuid], &file.readings[&card.uuid]);
            let was_cleared = now.corrected_ecc != before.corrected_ecc;
            let is_on_disk =
                history.contains(&format!("errors: {} corrected", before.corrected_ecc.unwrap()));
            oracle.require(
                (!was_cleared || is_on_disk)
                    && now.ecc.unwrap().lifetime >= before.ecc.unwrap().lifetime,
                "evidence outlives a reset",
                at,
            );
        }
        drop(oracle);
        node.write("state/history.jsonl", "");
        (0..CARDS).for_each(|card| {
            node.set(card, |it| it.corrected_ecc = Some(self.random.u64(1..1 << 40)))
        });
        self.well = NodeFile { readings: node.file().readings, ..self.well.clone() };
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = self.node.binary(program, arguments);
        command.envs([
            ("RUST_BACKTRACE", "full"),
            ("TMPDIR", "/nowhere"),
            ("SLURM_JOB_ID", "1"),
            ("GPU_HOOKS_JOB", "w0-0"),
        ]);
        if self.sabotage == Sabotage::NoLock {
            sabotage::remove_lock(&mut command);
        }
        command
    }

    fn judge(&self, program: &str, arguments: &str, codes: &[i32]) -> Run {
        let start = Instant::now();
        let run = Run::of(&mut self.command(program, arguments));
        if self.sabotage != Sabotage::NoLock {
            let timeout = if ["init", "test"].contains(&arguments) { 5 * TIMEOUT } else { TIMEOUT };
            self.oracle().ended(&run, start.elapsed(), timeout, codes);
        }
        run
    }

    fn kill_at_random(&self, program: &str, arguments: &str, random: &mut Rng) {
        let mut child = self
            .command(program, arguments)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        thread::sleep(Duration::from_micros(
            random.u64(..if cfg!(debug_assertions) { 30_000 } else { 6000 }),
        ));
        child.kill().and_then(|()| child.wait()).unwrap();
    }

    fn ask(&self, job: &Job) -> bool {
        let run = self.judge("gpu-prolog", &job.request, &[0, 75]);
        let (file, mut oracle) = (self.node.file(), self.oracle());
        if run.code == 0 {
            oracle.granted(
                &job.id,
                &run,
                job.count,
                job.request.contains("--share"),
                job.mode,
                &file,
            );
        }
        run.code == 0
    }

    fn step(&self, worker: usize, random: &mut Rng, jobs: &mut Vec<Job>) {
        // Few ids, so that they come back as a requeued job's does.
        let id = format!("w{worker}-{}", random.u8(..3));
        let Some(at) = jobs.iter().position(|job| job.id == id) else {
            let options = [
                ("", None),
                ("--reseterr", None),
                ("--share", Some(Mode::Shared)),
                ("--mode shared", Some(Mode::Shared)),
                ("--mode exclusive_process", Some(Mode::ExclusiveProcess)),
            ];
            let ((option, mode), count, owner) =
                (random.choice(options).unwrap(), random.usize(1..=2), self.node.sleeper());
            let job = Job {
                request: format!("--job {id} --gpus {count} --pid {} {option}", owner.pid()),
                id,
                count,
                mode,
                owner,
            };
            if random.u8(..5) == 0 {
                self.kill_at_random("gpu-prolog", &job.request, random);
            } else if self.ask(&job) {
                jobs.push(job);
            }
            return;
        };
        let choice = random.u8(..11);
        match choice {
            0 | 10 => drop(
                self.judge(
                    "gpu-check",
                    random
                        .choice([
                            "status",
                            "health",
                            "init",
                            "history -n 5",
                            "health --patrol",
                            "test",
                        ])
                        .unwrap(),
                    &[0, 1, 2, 3],
                ),
            ),
            1 => drop(self.judge("gpu-prolog", &format!("--job {id};$(x)/.. --gpus 1e9"), &[65])),
            2 => drop(self.ask(&jobs[at])),
            _ => self.end(jobs.remove(at), choice, random),
        }
    }

    fn end(&self, job: Job, how: u8, random: &mut Rng) {
        self.oracle().live.remove(&job.id);
        let epilog = format!("--job {}", job.id);
        if self.sabotage == Sabotage::NoRestore {
            self.edit_state(|state| state["baselines"] = serde_json::json!({}));
        }
        match how {
            3 => {}
            4 => self.kill_at_random("gpu-epilog", &epilog, random),
            5 => (0..2).for_each(|_| drop(self.judge("gpu-epilog", &epilog, &[0, 75]))),
            6 => drop(self.judge("gpu-check", &format!("release {} --force", job.id), &[0, 2, 3])),
            // No epilog, and its pid goes to a process that lives on: this test's own.
            7 if !self.oracle().disk_is_broken => self.edit_state(|state| {
                let anchors = state["grants"]
                    .as_array_mut()
                    .unwrap()
                    .iter_mut()
                    .flat_map(|grant| grant["anchors"].as_array_mut().unwrap());
                anchors
                    .filter(|it| it["process"]["pid"] == job.owner.pid())
                    .for_each(|it| it["process"]["pid"] = std::process::id().into());
            }),
            _ => drop(self.judge("gpu-epilog", &epilog, &[0, 75])),
        }
    }

    fn edit_state(&self, change: impl FnOnce(&mut serde_json::Value)) {
        let lock = File::open(self.node.path("state/state.lock")).unwrap();
        lock.lock().unwrap();
        if let Ok(mut document) =
            serde_json::from_str::<serde_json::Value>(&self.node.read("state/state.json"))
        {
            change(&mut document["data"]);
            self.node.write("state/state.json", &document.to_string());
        }
        lock.unlock().unwrap();
    }
}
