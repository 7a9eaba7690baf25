//! Generated Grid Engine sites and jobs, first unwired and then wired. `SITES` and `SITE_SEED` make a
//! longer run, or another.

use std::{path::Path, thread};

use fastrand::Rng;
use gpu_hooks::{driver::built_in, model::ids::Minor};

use crate::{
    harness::get_numeric_setting,
    harness::{
        Cgroups, Node, cluster::Cluster, probe::Seen, side_effects::GRID_ENGINE,
        slurm::is_under_systemd,
    },
};

#[derive(Debug)]
struct Site {
    minors: Vec<u32>,
    has_mixed_cards: bool,
    hosts: u32,
    cgroups: &'static str,
    execd_params: &'static str,
    /// `YES` or `JOB`.
    consumable: &'static str,
    /// Queue attributes. The site's scripts each leave a line in a file.
    queue: Vec<(&'static str, &'static str)>,
    config: &'static str,
}

impl Site {
    fn generate(random: &mut Rng) -> Self {
        let mut minors: Vec<u32> = (0..10).collect();
        random.shuffle(&mut minors);
        minors.truncate(random.usize(4..=8));
        let mut queue = vec![
            ("prolog", "SCRIPT"),
            ("epilog", "SCRIPT"),
            ("starter_method", "SCRIPT"),
            ("shell_start_mode", "unix_behavior"),
            ("h_vmem", "2G"),
            ("rerun", "TRUE"),
        ];
        queue.retain(|_| random.bool());
        let mut cgroups = vec!["native", "native", "none"];
        cgroups.extend(Path::new("/sys/fs/cgroup/unified").exists().then_some("v2"));
        let configs =
            ["", "", "visible_ids = 'uuid'", "fence = false", "default_mode = 'exclusive_process'"];
        let hosts = if random.bool() && !is_under_systemd() { 2 } else { 1 };
        Self {
            minors,
            has_mixed_cards: random.u8(..4) == 0,
            hosts,
            cgroups: random.choice(cgroups).unwrap(),
            // The two hosts share their processes, so one would kill by the other's groups.
            execd_params: if hosts == 1 && random.bool() {
                "none"
            } else {
                "ENABLE_ADDGRP_KILL=false"
            },
            consumable: random.choice(["YES", "YES", "JOB"]).unwrap(),
            queue,
            config: if is_under_systemd() { "" } else { random.choice(configs).unwrap() },
        }
    }

    fn is_fenced(&self) -> bool {
        (is_under_systemd() || self.cgroups != "none") && self.config != "fence = false"
    }

    fn start(&self) -> Cluster {
        let mut file = built_in::nvswitch(self.minors.len());
        for (card, minor) in file.cards.iter_mut().zip(&self.minors) {
            (card.minor, card.cpus) = (Some(Minor(*minor)), Default::default());
        }
        if self.has_mixed_cards {
            (file.cards[2].model, file.cards[2].memory_mib) = ("Faster".to_owned(), Some(99999));
        }
        let node = match self.cgroups {
            _ if is_under_systemd() => Node::new(file),
            "native" => Node::new(file).in_cgroup(Cgroups::Native),
            "v2" => Node::new(file).in_cgroup(Cgroups::V2),
            _ => Node::new(file).in_cgroup(Cgroups::None),
        };
        node.configure(self.config);
        let cell = Cluster::sge(node, self.hosts, self.execd_params);
        if is_under_systemd() {
            cell.make_execd_a_service();
        }
        let script =
            cell.node.script("site-script", "echo >>$HOME/site-ran; [ $# = 0 ] || exec \"$@\"");
        let mut commands = vec![format!(
            "{{ qconf -sc; echo 'gpu gpu INT <= YES {} 0 0'; }} >complexes; qconf -Mc complexes",
            self.consumable
        )];
        let count = self.minors.len();
        commands.extend(
            (1..=self.hosts)
                .map(|n| format!("qconf -mattr exechost complex_values gpu={count} node{n}")),
        );
        for (name, value) in &self.queue {
            commands.push(format!(
                "qconf -mattr queue {name} {} all.q",
                value.replace("SCRIPT", &script)
            ));
        }
        cell.root(&commands.join(" && ")).ok();
        cell
    }

    /// Commands whose tasks each print a probe, with the GPUs of each task in the order of hosts.
    /// Another job holds one of node1's.
    fn jobs(&self, cell: &Cluster, random: &mut Rng) -> Vec<(String, Vec<usize>)> {
        let (probe, free) = (cell.probe(), self.minors.len() - 1);
        let qsub = |options: &str, script: &str| {
            format!("rm -f out; qsub -sync y -j y -o out {options} {script} >&2; cat out")
        };
        let count = random.usize(1..=free);
        let per_slot = |slots: usize| if self.consumable == "YES" { slots } else { 1 };
        let own = "-v CUDA_DEVICE_ORDER=FASTEST_FIRST,CUDA_VISIBLE_DEVICES=0,GPU_HOOKS_JOB=1";
        let mut jobs = vec![
            (qsub(&format!("-l gpu={count}"), &probe), vec![count]),
            (qsub(&format!("-b y -l gpu={count} {own}"), &probe), vec![count]),
            (qsub("-t 1-3 -l gpu=1", &probe), vec![1; 3]),
            (qsub("-pe smp 3 -l gpu=1", &probe), vec![per_slot(3)]),
            (qsub("-V", &probe), vec![0]),
        ];
        // Debian's shepherd kills the queue's own scripts for an interactive job.
        if self.queue.iter().all(|(name, _)| !name.ends_with("log")) {
            jobs.push((format!("qrsh -now n -l gpu={count} {probe}"), vec![count]));
        }
        random.shuffle(&mut jobs);
        jobs.truncate(if is_under_systemd() { 1 } else { 4 });
        jobs.push((qsub(&format!("-l gpu={free},h=node1"), &probe), vec![free]));
        if self.hosts == 2 {
            let tasks = cell.job("tasks.sh", &cell.task_on_each_host(&probe));
            let on_second = if self.consumable == "YES" { 2 } else { 0 };
            let options = "-pe spread 4 -masterq all.q@node1 -l gpu=1";
            jobs.push((qsub(options, &tasks), vec![per_slot(2), on_second]));
        }
        jobs
    }
}

struct Outcome {
    /// Of the job that holds one of node1's GPUs, before and after the others.
    holder: [Seen; 2],
    tasks: Vec<Vec<Seen>>,
    site_scripts_run: usize,
}

fn run_jobs(cell: &Cluster, jobs: &[(String, Vec<usize>)]) -> Outcome {
    let probe = cell.probe();
    cell.user("rm -f holder* site-ran").ok();
    let again = format!(
        "(until [ -e holder.again ]; do sleep 0.1; done; {probe} >holder.2; mv holder.2 holder.after) &"
    );
    cell.start_job("holder", "-l gpu=1,h=node1", &format!("{probe} >holder.before; {again}"));
    if is_under_systemd() {
        cell.have_systemd_redo_cgroups();
    }
    let tasks = jobs.iter().map(|(command, _)| cell.seen(&cell.user(command))).collect();
    let wait = "touch holder.again; until [ -e holder.after ]; do sleep 0.1; done; cat holder.before holder.after";
    let holder = cell.seen(&cell.user(wait)).try_into().unwrap();
    cell.user("touch holder.end; while qstat | grep -q .; do sleep 0.2; done").ok();
    Outcome { holder, tasks, site_scripts_run: cell.user("cat site-ran").out.len() }
}

/// Returns how many tasks ran, and how many of them used other cards than their own unwired.
fn compare(seed: u64) -> [usize; 2] {
    let random = &mut Rng::with_seed(seed);
    let site = Site::generate(random);
    println!("site {seed}: {site:?}");
    let cell = site.start();
    let jobs = site.jobs(&cell, random);
    let unwired = run_jobs(&cell, &jobs);
    let configuration = GRID_ENGINE.read_configuration(&cell);
    let observed_unwired = GRID_ENGINE.observe(&cell);
    GRID_ENGINE.run_setup(&cell, site.hosts, "");
    (1..=site.hosts).for_each(|host| cell.wait_for_sensor(&format!("node{host}")));
    let wired = run_jobs(&cell, &jobs);

    let [held, held_later] = &wired.holder;
    assert!(held == held_later && held.uses.len() == 1, "{:?}", wired.holder);
    let mut tally = [0, 0];
    for (((command, counts), before), after) in jobs.iter().zip(&unwired.tasks).zip(&wired.tasks) {
        assert_eq!(before.len(), counts.len(), "unwired: {command}");
        let used: Vec<usize> = after.iter().map(|task| task.uses.len()).collect();
        assert_eq!(used, *counts, "{command}: {after:?}");
        for task in after {
            assert!(
                task.host != "node1" || !task.uses.contains(&held.uses[0]),
                "{command}: {task:?}"
            );
            assert!(!site.is_fenced() || task.opens == task.uses, "{command}: {task:?}");
        }
        tally[0] += after.len();
        tally[1] +=
            before.iter().zip(counts).filter(|(task, count)| task.uses.len() != **count).count();
    }
    assert_eq!(wired.site_scripts_run, unwired.site_scripts_run);
    cell.wait_until_all_free();
    assert_eq!(cell.node.events(&["busy", "fault", "recover"]), "");
    cell.assert_no_queue_in_error();
    let mut side_effects =
        GRID_ENGINE.list_side_effects(&observed_unwired, &GRID_ENGINE.observe(&cell));
    side_effects
        .retain(|it| !(site.config.starts_with("default_mode") && it.starts_with("Driver mode")));
    assert_eq!(side_effects.join("\n"), "");
    GRID_ENGINE.run_setup(&cell, site.hosts, "undo");
    GRID_ENGINE.assert_no_side_effects(&configuration, &GRID_ENGINE.read_configuration(&cell));
    tally
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn wiring_grid_engine_makes_no_difference() {
    let first = get_numeric_setting("SITE_SEED", 1);
    let seeds: Vec<u64> = (first
        ..first + get_numeric_setting("SITES", if is_under_systemd() { 1 } else { 4 }))
        .collect();
    let (mut tally, mut failed) = ([0, 0], Vec::new());
    // A node's namespaces belong to the thread that made it.
    for some in seeds.chunks(6) {
        let threads: Vec<_> =
            some.iter().map(|&seed| (seed, thread::spawn(move || compare(seed)))).collect();
        for (seed, thread) in threads {
            match thread.join() {
                Ok([tasks, wrong]) => tally = [tally[0] + tasks, tally[1] + wrong],
                Err(_) => failed.push(seed),
            }
        }
    }
    println!(
        "{} sites: {} tasks, {} of them on other cards unwired",
        seeds.len(),
        tally[0],
        tally[1]
    );
    assert_eq!(failed, [0; 0], "these values of SITE_SEED differ");
}
