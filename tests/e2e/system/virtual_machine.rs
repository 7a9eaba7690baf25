//! Tests that need systemd as process 1, run in an emulated machine.

use crate::harness::vm;

#[test]
#[ignore = "needs root, Grid Engine and QEMU"]
fn grid_engine_under_systemd_with_cgroup_v1() {
    vm::run_tests(
        "v1",
        &[
            "vm_guest::systemd_never_puts_a_job_on_another_card",
            "live::grid_engine::comparison::wiring_grid_engine_makes_no_difference",
        ],
    );
}

/// `VM_TESTS` is a space-separated list of other tests to run there.
#[test]
#[ignore = "needs root, Slurm and QEMU"]
fn newer_slurm_under_systemd_with_cgroup_v2() {
    let default = "live::slurm::cgroups::cgroup_v1::newer_slurm::a_fenced_job_from_start_to_end";
    let tests = std::env::var("VM_TESTS").unwrap_or(default.to_owned());
    vm::run_tests("v2", &Vec::from_iter(tests.split(' ')));
}

mod ocs {
    use super::*;

    #[test]
    #[ignore = "needs root, OCS_PREFIX and QEMU"]
    fn under_systemd_with_cgroup_v2() {
        vm::run_tests("v2", &["vm_guest::ocs_gives_each_job_a_scope_and_each_is_fenced_there"]);
    }
}
