//! What a node should have, even with no driver and no earlier inventory to say so.

use gpu_hooks::driver::built_in;

use crate::harness::{Node, Run, faults::Effect};

const GPU: &str = "0x030200";
const NOT_LOADED: Effect = Effect::Error(9);

#[test]
#[ignore = "needs root"]
fn cards_on_the_bus_with_no_kernel_module_are_a_fault() {
    for (driver, words) in [(None, "modprobe nvidia"), (Some("nouveau"), "blacklist nouveau")] {
        let node = Node::named("k20c-2");
        node.fault("nvmlInit", None, NOT_LOADED);
        // A console, a guest's card, and the sound device that a card has.
        node.put_on_bus("0000:01:00.0", "0x030000", driver);
        node.write("/sys/bus/pci/devices/0000:01:00.0/boot_vga", "1\n");
        node.put_on_bus("0000:02:00.0", GPU, Some("vfio-pci"));
        node.put_on_bus("0000:02:00.1", "0x040300", None);
        node.patrol().ok().says("this node has no GPU");
        node.put_on_bus("0000:03:00.0", GPU, driver);
        node.patrol().exits(2).says("0 of 1 GPU usable").says(words);
    }
}

#[test]
#[ignore = "needs root"]
fn a_card_that_fell_off_the_bus_before_any_inventory_is_lost_by_address() {
    let signs: [fn(&Node); 2] = [
        |node| node.put_on_bus("0000:d1:00.0", GPU, None),
        |node| {
            node.kernel_says(
                "NVRM: The NVIDIA GPU 0000:d1:00.0\\x0aNVRM: (PCI ID: 10de:20b0) installed in this system has\\x0aNVRM: fallen off the bus and is not responding to commands.",
            );
            node.kernel_says("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  390.157");
        },
    ];
    for sign in signs {
        let node = Node::named("m2070-3").with_kernel_module();
        // This one is the host's, and is kept from the container that the node is.
        node.put_on_bus("0000:e1:00.0", GPU, Some("nvidia"));
        sign(&node);
        node.patrol().exits(1).says("3 of 4").says("lost, was at 0000:d1:00.0");
        node.configure("exclude = ['0000:d1:00.0']");
        node.patrol().ok();
        assert_eq!(node.grant("a", "3"), [0, 1, 2]);
    }
}

#[test]
#[ignore = "needs root"]
fn links_to_a_switch_that_are_down_at_first_sight_withhold_the_card() {
    for has_fabric in [true, false] {
        let node = Node::new(built_in::nvswitch(2));
        if !has_fabric {
            (0..2).for_each(|card| node.set(card, |it| it.fabric = None));
            node.put_on_bus("0000:c4:00.0", "0x068000", Some("nvidia-nvswitch"));
        }
        (0..2).for_each(|card| node.set(card, |it| it.nvlinks_up = Some(0)));
        node.prolog("--job a --gpus 1").denied(75, "all of its NVLinks are down");
        node.set(0, |it| it.nvlinks_up = Some(18));
        node.patrol().exits(1).says("1 of 2");
        node.set(0, |it| it.nvlinks_up = Some(17));
        node.patrol().says("1 of 18 NVLinks are down");
        node.shell("gpu-check resume 1 && gpu-check init && gpu-prolog --job a --gpus 1").ok();
    }
    let one_short = Node::new(built_in::nvswitch(2));
    one_short.set(1, |it| it.nvlinks_up = Some(16));
    one_short.check("health").says("GPU 1: 2 of 18 NVLinks are down");

    let (unbridged, alone) = (Node::named("nvlink-pairs"), Node::new(built_in::nvswitch(1)));
    for node in [unbridged, alone] {
        node.edit(|file| file.readings.values_mut().for_each(|it| it.nvlinks_up = Some(0)));
        node.check("health").ok();
    }
}

#[test]
fn a_mig_card_with_no_instances_is_a_problem() {
    let node = Node::new(built_in::mig(1, &[]));
    node.check("health").exits(2).says("0 of 1").says("in MIG mode with no instances");
    node.configure("exclude = ['0000:03:00.0']");
    node.check("health").ok();
}

#[test]
#[ignore = "needs root"]
fn another_hosts_inventory_is_dropped() {
    let cloned = |name: &str| {
        let node = Node::h100(8);
        node.reboot();
        node.write(
            "state/inventory.json",
            &node.read("state/inventory.json").replace("node1", name),
        );
        node.edit(|file| *file = crate::harness::built_in("pcie-8"));
        node.edit(|file| file.cards.iter_mut().for_each(|card| card.pci.domain = 1));
        node
    };
    for name in ["golden", "node1"] {
        let node = cloned(name);
        node.patrol().ok().says("8 of 8");
        assert_eq!(node.events(&["swap"]), "");
    }
    let node = cloned("golden");
    node.fault("nvmlInit", None, NOT_LOADED);
    node.patrol().ok().says("this node has no GPU");

    // Under its own name, every card may have fallen off the bus.
    let node = cloned("node1");
    node.fault("nvmlInit", None, NOT_LOADED);
    node.patrol().exits(2);
    (0..8).for_each(|_| drop(node.check("forget 0").ok()));
    node.patrol().ok();
}

#[test]
#[ignore = "needs root"]
fn a_kernel_module_that_never_describes_its_cards_holds_up_no_command() {
    let node = Node::named("k20c-2");
    node.configure("timeout_seconds = 6");
    node.proc_driver("nvidia/gpus/0000:03:00.0/registry", "");
    Run::of(node.command("mkfifo").arg("/proc/driver/nvidia/gpus/0000:03:00.0/information")).ok();
    node.fault("nvmlInit", None, Effect::Hang);
    node.prolog("--job a --gpus 1").denied(75, "as it started");
    node.check("health").exits(2).says("0 of 1");
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_loses_no_quarantine_and_health_says_what_a_prolog_would() {
    let node = Node::new(built_in::nvswitch(2));
    node.small_disk();
    node.grant("a", "1");
    node.fill_disk(true);
    node.prolog("--job b --gpus 1").exits(69);
    node.check("health").exits(2).says("/state is full");
    node.xid(1, 48);
    node.patrol().exits(2).says("/state is full");
    node.fill_disk(false);
    node.reboot();
    node.patrol().exits(1).says("GPU 1 is quarantined");
    assert!(node.path("state/health.reserve").exists());

    for (harm, words) in [("chmod o+w", "writable by others"), ("mount -o remount,ro", "read-only")]
    {
        node.shell(&format!("chmod o-w state; until {harm} state; do :; done")).ok();
        node.prolog("--job c --gpus 1").exits(69);
        node.check("health").exits(2).says(words);
    }
}
