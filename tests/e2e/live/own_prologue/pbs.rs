//! The classic prologue of the PBS that `PBS_PREFIX` names.

use super::{Shell, classic_scripts::Site};
use crate::harness::{Node, cluster::Cluster};

fn start_site() -> Site {
    let cluster = Cluster::pbs(Node::shuffled());
    cluster.count_pbs_gpus();
    Site {
        cluster,
        heading: "PBS",
        mom_priv: "/var/spool/pbs/mom_priv",
        one_gpu: "-l select=1:ngpus=1:host=node1",
        array_option: "-J",
    }
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn documented_sh_lines_grant_and_requeue() {
    start_site().check_documented_lines(Shell::Sh);
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn documented_csh_lines_grant_and_requeue() {
    start_site().check_documented_lines(Shell::Csh);
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn either_epilogue_form_releases_either_prologue_form() {
    start_site().check_other_forms("pbs");
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn rejected_job_gets_no_gpu_when_script_ignores_exit_code() {
    start_site().check_ignored_exit_code("pbs");
}
