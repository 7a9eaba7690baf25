//! The classic prologue of the Torque that `TORQUE_PREFIX` names.

use super::{Shell, classic_scripts::Site};
use crate::harness::{Node, cluster::Cluster};

fn start_site() -> Site {
    let cluster = Cluster::torque(Node::shuffled());
    Site {
        cluster,
        heading: "Torque",
        mom_priv: "/var/spool/torque/mom_priv",
        one_gpu: "-l nodes=node1:ppn=1:gpus=1",
        array_option: "-t",
    }
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn documented_sh_lines_grant_and_requeue() {
    start_site().check_documented_lines(Shell::Sh);
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn documented_csh_lines_grant_and_requeue() {
    start_site().check_documented_lines(Shell::Csh);
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn either_epilogue_form_releases_either_prologue_form() {
    start_site().check_other_forms("torque");
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn rejected_job_gets_no_gpu_when_script_ignores_exit_code() {
    start_site().check_ignored_exit_code("torque");
}
