//! The logic of `gpu-check hardware`, on the fake library and a stand-in for nvidia-smi.

use gpu_hooks::model::reading::Mode;

use crate::harness::{Cgroups, Node, faults::Effect};

fn node() -> Node {
    let node = Node::named("titan-x-2").in_cgroup(Cgroups::Native).with_loads();
    let gpu = |at: usize| {
        format!(
            "<gpu><product_name>GeForce GTX TITAN X</product_name><uuid>{}</uuid><pci><pci_bus_id>{}</pci_bus_id></pci><minor_number>{at}</minor_number><compute_mode>Default</compute_mode>\
             <ecc_mode><current_ecc>N/A</current_ecc></ecc_mode><fb_memory_usage><total>12207 MiB</total></fb_memory_usage></gpu>",
            node.uuid(at),
            node.file().cards[at].pci
        )
    };
    let xml = format!(
        "<!DOCTYPE nvidia_smi_log SYSTEM \"nvsmi_device_v12.dtd\"><nvidia_smi_log>{}{}</nvidia_smi_log>",
        gpu(0),
        gpu(1)
    );
    let nvidia_smi = node.script("nvidia-smi", &format!("echo '{xml}'"));
    node.configure(&format!("nvidia_smi = \"{nvidia_smi}\"\ndefault_mode = \"exclusive_process\""));
    node
}

#[test]
#[ignore = "needs root"]
fn it_passes_on_a_sound_node_and_changes_no_setting() {
    let node = node();
    let calls = node.calls(|| {
        drop(
            node.check("hardware")
                .ok()
                .says("12 values")
                .says("pass CUDA sees just one GPU inside a fence")
                .says("pass a kernel gives the host's results")
                .says("pass a known load gets its true figures")
                .says("prolog plus epilog"),
        )
    });
    assert!(!calls.iter().any(|call| call.contains("DeviceSet") || call.contains("Clear")));
    assert!(node.cgroup.as_ref().unwrap().children().is_empty());
    node.grant("a", "2 --mode shared");
    node.check("hardware").exits(1).says("skip a CUDA process occupies");
}

#[test]
#[ignore = "needs root"]
fn each_of_its_checks_can_fail() {
    let node = node();
    node.check("init").ok();
    node.set(1, |it| it.mode = Some(Mode::Prohibited));
    node.check("hardware").exits(2).says("GPU 1 compute_mode: we have prohibited, it has Default");
    node.fault("nvmlDeviceGetComputeRunningProcesses", None, Effect::Error(3));
    node.check("hardware").says("fail a CUDA process occupies");
    // The inventory has the minors the wrong way round, so the fence lets the other card through.
    node.shell("sed -i 's/\"minor\":0/\"minor\":X/; s/\"minor\":1/\"minor\":0/; s/\"minor\":X/\"minor\":1/' state/inventory.json").ok();
    node.check("hardware").says("fail CUDA sees just one GPU inside a fence");
    node.fault("cuModuleLoadData", None, Effect::Error(221));
    node.check("hardware").says("fail a kernel gives");
    node.fault("cuInit", None, Effect::Error(100));
    node.check("hardware").says("fail CUDA sees just GPU 0 under its exports");
    node.fault("cuInit", None, Effect::Error(999));
    node.check("hardware").exits(2);
    assert!(node.cgroup.as_ref().unwrap().children().is_empty());
}

#[test]
#[ignore = "needs root"]
fn a_known_load_is_measured_both_ways() {
    let node = node();
    node.set(1, |it| (it.accounting, it.persistence) = (Some(true), Some(true)));
    node.check("hardware").says("pass a known load").says("accounting gives");
    node.fault("nvmlDeviceGetAccountingPids", None, Effect::Ignore);
    node.check("hardware").exits(2).says("accounting shows none of the load");
}
