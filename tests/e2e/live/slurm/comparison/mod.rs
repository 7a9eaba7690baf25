//! Generated sites and jobs on real daemons, first unwired and then wired. `SITES` and `SITE_SEED`
//! make a longer run, or another.

mod jobs;
mod oracle;
mod site;

use std::{
    collections::BTreeMap,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use fastrand::Rng;

use self::{oracle::Oracle, site::Site};
use crate::{
    harness::get_numeric_setting,
    harness::{cluster::Cluster, side_effects::SLURM, slurm::Release},
    on_each_slurm,
};

on_each_slurm!(wiring_makes_no_difference);

/// One task's variables, and `OPENS`: the device files that it could open.
type Task = BTreeMap<String, String>;

const PROBE: &str = r#"{
    env | grep -E '^(CUDA_|WHOLE_NODE|JOB_HAS|SLURM_GAVE|SLURM_(JOB|STEP)_GPUS|SLURM_JOB_ID=|SLURMD_NODENAME)'
    echo OPENS=$(for file in /dev/nvidia[0-9]* /dev/nvidia-caps/*; do
        { true <$file; } 2>&1 | grep -q 'not permitted' || echo $file; done)
} >$(mktemp tasks/XXXXXX)
scontrol --details show job | grep -E '^JobId=|^ *Nodes=' >$(mktemp allocations/XXXXXX)"#;

/// The tasks that ran for each command. Another job holds `taken` GPUs meanwhile.
fn run_jobs(cluster: &Cluster, commands: &[String], taken: usize) -> Vec<Vec<Task>> {
    cluster.node.script("lab/home/user1/probe", PROBE);
    cluster.user("rm -rf holder.env allocations; mkdir allocations").ok();
    if taken > 0 {
        cluster.sbatch("holder", &format!("-w node1 --gres=gpu:{taken}"), "");
    }
    let run = |command: &String| {
        let others = "squeue --noheader --format %j | grep -qvx holder";
        let run = cluster.user(
            &format!(
                "rm -rf tasks; mkdir tasks; timeout $PATIENCE {command} >&2
             timeout $PATIENCE sh -c 'while {others}; do sleep 0.1; done' ||
                 squeue --noheader --format '%i %j' | sed '/ holder$/d; s/ .*//' | xargs scancel
             for task in tasks/*; do cat $task && echo; done"
            )
            .replace("$PATIENCE", &get_numeric_setting("SITE_PATIENCE", 20).to_string()),
        );
        let task = |text: &str| {
            let pairs = text.lines().filter_map(|line| line.split_once('='));
            pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
        };
        run.out.split_terminator("\n\n").map(task).collect()
    };
    let tasks = commands.iter().map(run).collect();
    cluster.user("scancel --me").ok();
    cluster.wait_until_no_job();
    tasks
}

#[derive(Debug, Default)]
struct Tally {
    jobs: usize,
    /// Slurm itself did not run them.
    failed_unwired: usize,
    tasks: usize,
    /// Unwired, CUDA would have given them other GPUs than Slurm did.
    wrong_unwired: usize,
}

fn compare(seed: u64, release: Release, tally: &Mutex<Tally>) {
    let random = &mut Rng::with_seed(seed);
    let (site, file) = Site::generate(random, release);
    let taken = random.usize(..site.total().min(3));
    let commands = jobs::generate(random, &site, taken);
    println!("site {seed}: {site:?}");

    let node = site.node(file.clone());
    // The site's own TaskProlog is given the variables as Slurm made them, even when it is chained.
    let note = node.script("note-slurms", "echo export SLURM_GAVE=${CUDA_VISIBLE_DEVICES-unset}");
    let slurm = site
        .slurm
        .clone()
        .with_lines(&format!("TaskProlog={note}\nDebugFlags=Gres\nSlurmdDebug=verbose"));
    let mut cluster = slurm.start(node);
    let oracle = Oracle::new(&site, &file, &cluster.node.read("lab/slurmd-node1.log"));
    let unwired = run_jobs(&cluster, &commands, taken);

    let observed_unwired = SLURM.observe(&cluster);
    cluster.root("sed -i /Debug/d $SLURM_CONF").ok();
    let configuration = SLURM.read_configuration(&cluster);
    cluster
        .root("gpu-check setup slurm >setup.sh && sh setup.sh && cp $SLURM_CONF wired.conf")
        .ok();
    assert_eq!(cluster.node.read("lab/gres.conf"), site.slurm.gres_conf);
    if site.lacks_task_prolog {
        cluster.root(&format!("sed -i 's|^TaskProlog=.*|TaskProlog={note}|' $SLURM_CONF")).ok();
    }
    cluster.restart();
    let wired = run_jobs(&cluster, &commands, taken);

    for ((command, unwired), wired) in commands.iter().zip(&unwired).zip(&wired) {
        assert!(wired.len() >= unwired.len(), "{command}: ran {unwired:#?}, and now {wired:#?}");
        for task in wired {
            if let Err(fault) = oracle.check_task(task) {
                panic!("{command}: {fault}: {task:#?}");
            }
        }
    }
    oracle.check_grants(&cluster);
    assert_eq!(cluster.drain_reason(), None);
    SLURM.assert_no_side_effects(&observed_unwired, &SLURM.observe(&cluster));
    cluster.root("cp wired.conf $SLURM_CONF && sh setup.sh undo").ok();
    SLURM.assert_no_side_effects(&configuration, &SLURM.read_configuration(&cluster));

    let mut tally = tally.lock().unwrap();
    tally.jobs += commands.len();
    tally.failed_unwired += unwired.iter().filter(|tasks| tasks.is_empty()).count();
    tally.tasks += wired.iter().flatten().count();
    tally.wrong_unwired += unwired.iter().flatten().filter(|task| oracle.is_misled(task)).count();
}

fn wiring_makes_no_difference(release: Release) {
    let first = get_numeric_setting("SITE_SEED", if release == Release::Newer { 1001 } else { 1 });
    let (next, end) = (AtomicU64::new(first), first + get_numeric_setting("SITES", 4));
    let (tally, failed) = (Mutex::default(), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for _ in 0..(end - first).div_ceil(2).min(4) {
            scope.spawn(|| {
                let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                for seed in seeds.take_while(|seed| *seed < end) {
                    // A node's namespaces belong to the thread that made it.
                    let tally = &tally;
                    if thread::scope(|it| it.spawn(move || compare(seed, release, tally)).join())
                        .is_err()
                    {
                        failed.lock().unwrap().push(seed);
                    }
                }
            });
        }
    });
    let tally: Tally = tally.into_inner().unwrap();
    println!("{} sites: {tally:?}", end - first);
    assert_eq!(failed.into_inner().unwrap(), [0; 0], "these values of SITE_SEED differ");
    assert!(tally.failed_unwired * 5 < tally.jobs, "too few jobs ran to show anything");
}
