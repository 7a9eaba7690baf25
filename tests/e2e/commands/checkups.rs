//! Cards that are slow or wearing out, and the healthy machines that look a little like them.

use gpu_hooks::{
    driver::built_in,
    model::{
        checkup::Checkup,
        reading::{Fabric, Slowed},
    },
};

use crate::harness::Node;

type Change = fn(&mut Checkup);

#[test]
#[ignore = "needs root"]
fn memory_beyond_repair_is_quarantined_by_the_node_check() {
    let cases: [(Change, &str); 5] = [
        (|it| it.sram_threshold_exceeded = Some(true), "its SRAM"),
        (|it| it.has_unrepairable_memory = Some(true), "can't be repaired"),
        (|it| (it.uncorrectable_remaps, it.retired_pages) = (Some(512), Some(62)), "512 rows"),
        (|it| (it.uncorrectable_remaps, it.retired_pages) = (Some(511), Some(63)), "63 memory"),
        (|it| it.repair_pending = Some(true), "waits to be repaired"),
    ];
    for (damage, reason) in cases {
        let node = Node::new(built_in::nvswitch(2));
        node.set_checkup(0, damage);
        node.check("health").exits(1).says(reason);
        node.patrol().exits(1);
        assert_eq!(node.grant("a", "1"), [1]);
        node.check("resume 0").denied(2, reason);
    }
}

#[test]
fn the_fabrics_health_is_read_from_each_version_that_has_it() {
    for driver in ["580.105.08", "570.86.15"] {
        let node = Node::new(built_in::nvswitch(2));
        node.edit(|file| file.driver_version = driver.to_owned());
        node.set(0, |it| it.fabric = Some(Fabric::Unhealthy));
        node.set(1, |it| it.fabric = Some(Fabric::Limited));
        node.prolog("--job a --gpus 2").denied(75, "fabric is unhealthy");
        node.prolog("--job a --gpus 1").ok().says("GPU 1: its NVLink fabric has less bandwidth");
    }
    let node = Node::new(built_in::nvswitch(1));
    node.drop_symbols(&["nvmlDeviceGetGpuFabricInfoV"]);
    node.set(0, |it| it.fabric = Some(Fabric::Failed));
    node.check("health").says("failed to join");
}

const ODD: [(Change, &str); 3] = [
    (|it| it.pcie_width = Some(4), "its PCIe link is at x4 of x16"),
    (|it| it.power_limit_watts = Some(200), "its power limit is 200 W of 350"),
    (|it| (it.ecc_is_on, it.ecc_stays_on) = (Some(false), Some(false)), "ECC is off"),
];

#[test]
fn a_card_that_is_worse_than_it_was_or_than_its_siblings_gets_a_warning() {
    for (change, reason) in ODD {
        for node in [Node::h100(1), Node::new(built_in::nvswitch(2))] {
            node.set_checkup(0, change);
            node.check("health").exits(1).says(&format!("GPU 0: {reason}"));
            node.grant("a", "1");
            node.check("resume 0").ok().says(&format!("Accepted: {reason}"));
            node.check("health").ok();
        }
    }
    let node = Node::h100(1);
    node.set_checkup(0, |it| (it.ecc_stays_on, it.inforom_is_corrupt) = (Some(false), Some(true)));
    node.reboot();
    node.shell("gpu-check init; gpu-check health")
        .says("ECC will be off")
        .says("InfoROM is corrupt");
}

#[test]
fn what_a_site_has_chosen_for_all_its_cards_gets_none() {
    for (change, _) in ODD {
        let node = Node::new(built_in::nvswitch(2));
        (0..2).for_each(|card| node.set_checkup(card, change));
        node.shell("gpu-check health && gpu-check init && gpu-check health").ok();
    }
    let node = Node::h100(2);
    (0..2).for_each(|card| node.set_checkup(card, ODD[1].0));
    node.shell("gpu-check init; gpu-check health").exits(1);
    node.age("state/cards.json");
    node.check("health").ok();

    // The card has moved to a narrower slot.
    node.set_checkup(0, |it| (it.pcie_width, it.pcie_max_width) = (Some(8), Some(8)));
    node.check("health").ok();
}

#[test]
fn a_link_that_saves_power_is_judged_only_under_load() {
    let node = Node::new(built_in::nvswitch(1));
    node.set_checkup(0, |it| (it.pcie_generation, it.pcie_max_generation) = (Some(5), Some(5)));
    node.check("init").ok();
    node.set_checkup(0, |it| it.pcie_generation = Some(1));
    node.check("health").ok();
    let worker = node.sleeper();
    node.grant("a", &format!("1 --pid {}", worker.pid()));
    node.occupy(0, worker.pid());
    node.set(0, |it| it.utilization_percent = Some(97));
    node.check("health").exits(1).says("at generation 1 of 5");
}

#[test]
#[ignore = "needs root"]
fn link_errors_count_by_their_rate_and_never_by_their_total() {
    for name in ["dgx-h100", "dgx-1"] {
        let node = Node::named(name);
        let patrol_at = |replays, crc, retries| {
            node.set_checkup(0, |it| {
                it.pcie_max_generation = Some(4);
                it.pcie_replays = Some(replays);
                (it.nvlink_crc_errors, it.nvlink_retries) = (Some(crc), Some(retries));
            });
            node.patrol()
        };
        patrol_at(9000, 900_000, 9000).ok();
        patrol_at(9015, 906_000, 9060).ok();
        patrol_at(0, 0, 0).ok();
        patrol_at(16, 6001, 0).exits(1).says("16 PCIe replays a minute").says("6001 NVLink CRC");
        patrol_at(16, 6001, 61).exits(1).says("61 NVLink retries");
        node.age("state/health.json");
        node.age("state/link-counts.json");
        patrol_at(900, 20_000, 900).ok();
    }
}

#[test]
fn a_job_and_the_admin_are_told_of_time_lost_to_heat_or_the_power_brake() {
    const MINUTE: u64 = 60_000_000_000;
    for (driver, minutes, words) in [
        ("535.183.01", (12, 0), "slowed by heat for 12m"),
        ("575.57.08", (12, 1), "slowed by heat for 12m"),
        ("580.105.08", (1, 3), "slowed by the power brake for 3m"),
    ] {
        let node = Node::new(built_in::nvswitch(1));
        node.edit(|file| file.driver_version = driver.to_owned());
        let count = |(heat, brake): (u64, u64)| {
            let [heat_nanoseconds, power_brake_nanoseconds] =
                [heat, brake].map(|it| (it + 99) * MINUTE);
            node.set(0, |it| {
                it.slowed = Some(Slowed { heat_nanoseconds, power_brake_nanoseconds })
            });
        };
        count((0, 0));
        node.shell("gpu-prolog --job a --gpus 1; gpu-epilog --job a").lacks("slowed");
        node.grant("b", "1");
        count(minutes);
        node.epilog("b").says(words);
        node.check("health").exits(1).says(&format!("it was {words} under job b"));
    }
}

#[test]
fn no_hook_pays_for_a_checkup() {
    let node = Node::h100(1);
    let calls = node.calls(|| drop(node.shell("gpu-prolog --job a --gpus 1; gpu-epilog --job a")));
    for costly in ["Pcie", "Sram", "Power", "Inforom", "ErrorCounter", "Serial"] {
        assert!(!calls.iter().any(|call| call.contains(costly)), "{costly}");
    }
}
