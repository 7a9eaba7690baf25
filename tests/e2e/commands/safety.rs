//! Root trusts nothing that a user controls, and loses nothing of the site's.

use super::torque::torque;
use crate::harness::{Node, eventually, fake_mom::Mom, site_edits::SiteFile};

const MOM_CONFIG: &str = "mom/mom_priv/config";

/// Returns a Torque node whose `config` has only the site's lines.
fn start_undone_mom() -> Mom {
    let mom = torque("k20c-2");
    mom.node.shell("sh setup.sh undo").ok();
    mom.node.write(MOM_CONFIG, "$pbsserver head\n$prologalarm 20\n$logevent 255\n");
    mom
}

#[test]
#[ignore = "needs root"]
fn no_edit_of_the_mom_config_loses_a_line() {
    let mom = start_undone_mom();
    let run_setup = |action: &str| {
        let print = "gpu-check setup torque --node --torque-home $PWD/mom >setup.sh";
        mom.node.shell(&format!("{print}; sh setup.sh {action}"))
    };
    let make_line = |number| format!("$ideal_load {number}");
    SiteFile { node: &mom.node, path: MOM_CONFIG, make_line, run_setup: &run_setup }
        .assert_no_edit_loses_a_line();
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_leaves_the_sites_file_as_it_was_and_a_change_leaves_a_backup() {
    let node = &start_undone_mom().node;
    // Our lines need a second page of the file system.
    let original = format!("# {}\n", "x".repeat(4090));
    node.shell("cp -a mom/mom_priv saved; mount -t tmpfs -o size=256k,mode=755 tmpfs mom/mom_priv; cp -a saved/. mom/mom_priv").ok();
    node.write(MOM_CONFIG, &original);
    node.shell("sh setup.sh").ok();
    assert_eq!(
        node.shell("cat $(ls -t etc/torque/backups/config.* | head -n 1)").out.len(),
        original.len()
    );

    let wired = node.read(MOM_CONFIG);
    node.shell("cat /dev/zero >mom/mom_priv/ballast; sh setup.sh undo").exits(1).says("unchanged");
    assert_eq!(node.read(MOM_CONFIG), wired);
    node.shell("rm mom/mom_priv/ballast; sh setup.sh undo").ok();
    assert_eq!(node.read(MOM_CONFIG), original);
}

#[test]
#[ignore = "needs root"]
fn a_process_named_slurmd_supplies_no_program() {
    let node = Node::named("k20c-2");
    node.shell("mkdir -p rogue/{bin,sbin}; cp /bin/sleep rogue/sbin/slurmd").ok();
    for program in ["bin/scontrol", "sbin/scontrol", "bin/sinfo", "bin/squeue"] {
        node.script(&format!("rogue/{program}"), &format!("touch {}/ran", node.dir()));
    }
    let rogue = node.spawn("exec rogue/sbin/slurmd 600");
    let read_name = || std::fs::read_to_string(format!("/proc/{}/comm", rogue.pid())).unwrap();
    eventually("it has that name", || read_name() == "slurmd\n");
    node.shell("export SLURM_CONF=/dev/null SLURM_JOB_ID=7 SLURM_JOB_GPUS=0 SLURMD_NODENAME=node1; gpu-prolog slurm; gpu-check health --patrol");
    assert!(!node.path("ran").exists());
}

#[test]
#[ignore = "needs root"]
fn a_jobs_variables_make_no_grant_when_the_state_is_missing() {
    let mom = torque("k20c-2");
    mom.torque_job("1.node1", "gres=gpu", &[], "", "true").ok();
    mom.epilogue("1.node1");
    let uuids = format!("{},{}", mom.node.uuid(0), mom.node.uuid(1));
    let prolog = format!("{}/path/gpu-prolog", mom.node.dir());
    mom.daemon(&format!(
        "PBS_JOBID=2.node1 PBS_VERSION=TORQUE-6.1.3 GPU_HOOKS_JOB=2.node1 GPU_HOOKS_UUIDS={uuids} \
         setpriv --reuid 4001 sleep 600 >&- 2>&- &
         sleep 0.2; rm ../../state/state.json; {prolog} --job 3.node1 --gpus 1; kill $!"
    ));
    assert_eq!(mom.node.events(&["recover"]), "");
    mom.node.check("history --job 2.node1").lacks("grant");
}

#[test]
#[ignore = "needs root"]
fn a_typo_does_not_turn_enforcement_back_on() {
    let mom = torque("k20c-2");
    mom.node.patrol();
    mom.node.check("quarantine 0 --reason fan").ok();
    mom.node.configure("enforce = false");
    mom.node.patrol();
    mom.node.configure("enforce = false\nfense = true");
    mom.torque_job("1.node1", "nodes=1:gpus=2", &["node1-gpu0", "node1-gpu1"], "", "echo ran")
        .ok()
        .says("ran");
}

#[test]
fn an_argument_that_is_not_utf_8_is_a_usage_error() {
    let node = Node::named("k20c-2");
    node.shell(r"gpu-check --bogus $'\xff'").exits(64).lacks("panicked");
}

#[test]
#[ignore = "needs root"]
fn on_event_has_the_default_signal_dispositions() {
    let node = Node::named("k20c-2");
    let program =
        node.script("event", &format!("grep SigIgn /proc/self/status >{}/ignored", node.dir()));
    node.configure(&format!("on_event = ['{program}']"));
    node.xid(0, 48);
    node.shell("trap '' HUP INT; gpu-prolog --job a --gpus 1").ok();
    eventually("on_event has run", || node.read("ignored").ends_with('\n'));
    // The C library keeps signals from 32 on for itself.
    assert!(node.read("ignored").ends_with("0000000\n"), "{}", node.read("ignored"));
}

#[test]
#[ignore = "needs root"]
fn only_the_jobs_owner_can_call_its_gate() {
    let mom = torque("k20c-2");
    mom.node.write("users", "user1:x:4001:4001::/:/bin/sh\n");
    mom.node.shell("mount --bind users /etc/passwd").ok();
    let show = format!("stat -c '%a %u' {}/state/gates/*", mom.node.dir());
    mom.torque_job("1.node1", "nodes=1:gpus=1", &["node1-gpu0"], "", &show).ok().says("600 4001");
}

#[test]
#[ignore = "needs root"]
fn a_line_that_the_site_adds_to_our_prologue_is_not_lost() {
    let node = &torque("k20c-2").node;
    node.shell("sed -i '1a logger site' mom/mom_priv/prologue").ok();
    for action in ["apply", "undo"] {
        node.shell(&format!("sh setup.sh {action}")).exits(1).says("prologue has been edited");
    }
    // Release 0.2.0 wrote no checksum.
    node.shell("sed -i /Checksum/d mom/mom_priv/prologue; sh setup.sh").ok();
    node.shell("grep 'logger site' etc/torque/backups/prologue.*").ok();
}
