//! Screens say each thing once, say only what is so, and put what needs mending first.

use gpu_hooks::model::reading::{Failure, GpuProcess};

use crate::harness::{Node, faults::Effect};

#[test]
fn a_job_whose_gpus_are_unknown_is_not_told_that_it_has_none() {
    let node = Node::h100(2);
    node.configure("enforce = false");
    for (job, words) in [
        ("SGE_ROOT=/x JOB_ID=7", "not wired in, or only watches"),
        ("PBS_JOBID=7.head", "not wired in, or only watches"),
        ("SLURM_JOB_ID=7", "is not one of its tasks"),
    ] {
        node.shell(&format!("{job} gpu-check")).ok().says(words).lacks("asked for no GPU");
        node.shell(&format!("{job} gpu-check env")).exits(2).lacks("CUDA_VISIBLE_DEVICES");
    }
}

#[test]
fn one_process_or_one_fault_makes_one_note_and_it_comes_before_the_table() {
    let node = Node::h100(8);
    let stranger = node.sleeper();
    let process =
        GpuProcess { pid: stranger.pid() as i32, memory_mib: Some(2000), graphics: false };
    (0..8).for_each(|card| node.set(card, |it| it.processes = Some(vec![process.clone()])));
    assert_eq!(node.check("status --json").codes(), ["stranger"]);
    let screen = node.check("status").says("GPU 0,1,2,3,4,5,6,7: pid").out;
    assert!(screen.find("fix:") < screen.find("State"));

    let mig = Node::named("a100-mig");
    mig.check("init").ok();
    mig.check("quarantine 0 --reason fan").ok();
    assert_eq!(mig.check("status --json").codes(), ["health"]);
    mig.check("status").says("GPU 0 is quarantined");
}

#[test]
fn no_row_says_free_where_no_job_can_start() {
    let node = Node::h100(2);
    node.fault("nvmlInit", None, Effect::Error(18));
    node.check("status").exits(2).says("0 free").says("0 blocked").lacks("1 free");
    node.check("health").says("usable=0 free=0");
}

#[test]
fn a_jobs_view_is_short_and_its_advice_fits() {
    let node = Node::named("pcie-8");
    let job = "eval \"$(gpu-prolog --job a --gpus 8)\"";
    node.shell(&format!("{job}; gpu-check"))
        .says("no peer access")
        .lacks("whole node")
        .lacks("Link");
    node.shell(&format!("{job}; gpu-check --long")).says("Link");
    let one_of_them = "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*} gpu-check";
    node.shell(&format!("{job}; {one_of_them}")).says("leaves out this job's GPU 1,2,3,4,5,6,7");
}

#[test]
fn mixed_cards_have_a_column_for_their_model() {
    let node = Node::h100(2);
    node.check("status").lacks("Model");
    node.edit(|file| file.cards[1].model = "Tesla T4".to_owned());
    node.reboot();
    node.check("status").says("GPU Model State").says("1 T4 free");
}

#[test]
fn an_admins_quarantine_is_not_sickness_and_its_time_is_local() {
    let node = Node::h100(2);
    node.check("quarantine 1 --reason fan").ok();
    node.check("status").says("quarantined by an admin: fan").lacks("sick").lacks("seen to");
    let time = |command: &str| {
        let script = format!("TZ=Asia/Tokyo gpu-check {command} | grep -oE '20..-..-.. ..:..'");
        node.shell(&script).ok().out
    };
    assert_eq!(time("status"), time("history"));
}

#[test]
#[ignore = "needs root"]
fn a_lost_card_shows_its_xid_and_a_failed_reset_all_that_was_said() {
    let node = Node::h100(2);
    let said = "echo 'The following GPUs could not be reset:'; echo '  GPU 0: In use by a client'";
    let nvidia_smi = node.script("nvidia-smi", &format!("{said}; exit 255"));
    node.configure(&format!("nvidia_smi = '{nvidia_smi}'"));
    node.check("reset 0").denied(2, "In use by a client");

    node.xid(1, 79);
    node.edit(|file| drop(file.failures.insert(file.cards[1].uuid.clone(), Failure::OffTheBus)));
    node.patrol();
    node.edit(|file| drop(file.cards.pop()));
    node.check("init");
    node.check("status").says("lost, was at").says("after Xid 79");
}

#[test]
fn the_history_of_a_slot_outlives_its_card() {
    let node = Node::h100(1);
    node.grant("before-the-swap", "1");
    node.epilog("before-the-swap").ok();
    node.edit(|file| file.cards[0].uuid = Node::named("k20c-2").file().cards[0].uuid.clone());
    node.reboot();
    node.check("init").ok();
    let address = node.file().cards[0].pci;
    node.check(&format!("history --gpu {address}")).says("before-the-swap").says("swap GPU 0:");
}
