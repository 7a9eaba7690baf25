//! Running tests again in an emulated machine, under systemd.

use std::{path::Path, process::Command};

use super::Run;

/// `cgroups` is v1 or v2. `tests` are full test names.
pub fn run_tests(cgroups: &str, tests: &[&str]) {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut vm = Command::new(checkout.join("tests/lab/vm.sh"));
    vm.env("VM_CGROUPS", cgroups).arg(checkout.join("target/vm"));
    vm.args(["env", "LAB_UNDER_SYSTEMD=1", "SITE_PATIENCE=55"]);
    let is_passed_on =
        |name: &str| name.starts_with("SITE") || ["SLURM_SUITE", "OCS_PREFIX"].contains(&name);
    let passed_on = std::env::vars().filter(|(name, _)| is_passed_on(name));
    vm.args(passed_on.map(|(name, value)| format!("{name}={value}")));
    vm.arg(std::env::current_exe().unwrap()).args([
        "--ignored",
        "--exact",
        "--test-threads=1",
        "--show-output",
    ]);
    let run = Run::of(vm.args(tests)).ok().says(&format!("ok. {} passed", tests.len()));
    print!("{}", run.out);
}
