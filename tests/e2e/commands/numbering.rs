//! What we export means the grant, as CUDA reads it from inside the job.

use gpu_hooks::{
    decide::numbering,
    driver::built_in,
    model::{
        config::VisibleIds,
        ids::{GpuId, Minor},
        view::{Access, View},
    },
    os::{devices::DeviceSet, fence::OpenFence, process::Process},
};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::{
    harness::fake_mom::Mom,
    harness::{Cgroups, Node, Run, cuda_model, eventually, faults::Faults, topology},
};

#[derive(Clone, Debug)]
struct Slot {
    is_fast: bool,
    is_lost: bool,
    is_mig: bool,
    is_granted: bool,
    is_fenced_off: bool,
    has_file: bool,
}

fn slot() -> impl Strategy<Value = Slot> {
    let chance = prop::bool::weighted;
    (chance(0.1), chance(0.05), chance(0.05), chance(0.4), chance(0.5), chance(0.97)).prop_map(
        |(is_fast, is_lost, is_mig, is_granted, is_fenced_off, has_file)| Slot {
            is_fast,
            is_lost,
            is_mig,
            is_granted,
            is_fenced_off,
            has_file,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn cuda_resolves_our_exports_to_exactly_the_grant(
        slots in prop::collection::vec(slot(), 1..9),
        minors in Just((0..12).collect::<Vec<u32>>()).prop_shuffle(),
        order in prop::sample::select(vec![None, Some("PCI_BUS_ID"), Some("FASTEST_FIRST")]),
        makes_missing_files: bool,
    ) {
        let mut node = topology::inventory(built_in::mig(slots.len(), &[("3g.40gb", 40192, 1), ("3g.40gb", 40192, 2)]));
        for ((card, slot), minor) in node.cards.iter_mut().zip(&slots).zip(&minors) {
            (card.minor, card.lost) = (Some(Minor(*minor)), slot.is_lost);
            card.model = if slot.is_fast { "fast" } else { "slow" }.to_owned();
            card.mig = card.mig.take().filter(|_| slot.is_mig);
        }
        let is_own = |slot: &Slot| slot.is_granted && !slot.is_lost;
        let is_denied = |slot: &Slot| slot.is_fenced_off && !is_own(slot);
        let gpus = node.gpus().into_iter().filter(|gpu| is_own(&slots[gpu.index.0 as usize]) && gpu.instance.is_none_or(|it| it.slot == 1));
        let grant: Vec<GpuId> = gpus.map(|gpu| gpu.id).collect();
        let files = slots.iter().zip(&minors).filter(|(slot, _)| slot.has_file || is_own(slot));
        let view = View::Files(files.map(|(slot, minor)| (Minor(*minor), if is_denied(slot) { Access::Denied } else { Access::Open })).collect());

        let keeps_own_order = numbering::is_own_order(order);
        let list = numbering::visible_devices(&grant, &node, &Default::default(), &view, if keeps_own_order { VisibleIds::Uuid } else { VisibleIds::Auto });

        let reaches = |slot: &Slot| !slot.is_lost && !is_denied(slot) && (slot.has_file || is_own(slot) || makes_missing_files);
        let cards = node.cards.iter().zip(&slots).filter(|(_, slot)| reaches(slot)).map(|(card, slot)| cuda_model::Card {
            bus: card.pci.bus,
            uuid: card.uuid.to_string(),
            speed: slot.is_fast.into(),
            instances: card.mig.as_ref().map(|all| all.iter().map(|it| it.uuid.to_string()).collect()),
        });
        let seen = cuda_model::visible(cards.collect(), Some(&list), if keeps_own_order { order } else { Some("PCI_BUS_ID") });
        prop_assert_eq!(seen, grant.iter().map(|gpu| gpu.uuid.to_string()).collect::<Vec<_>>());

        // UUIDs are always right, so they must not be the answer to everything.
        let is_plain = slots.iter().all(|slot| slot.has_file && (is_denied(slot) || !(slot.is_fast || slot.is_lost || slot.is_mig)));
        prop_assert!(!(is_plain && !keeps_own_order && list.contains('-')));
    }
}

#[test]
fn a_job_with_its_own_order_keeps_it_and_gets_uuids() {
    let node = Node::named("k20c-2");
    let run = node.shell("export CUDA_DEVICE_ORDER=FASTEST_FIRST; eval \"$(gpu-prolog --job a --gpus 1)\"; eval \"$(gpu-check env)\"; env");
    assert_eq!(
        [run.devices(), run.variable("CUDA_DEVICE_ORDER")],
        [node.uuid(0), "FASTEST_FIRST".to_owned()]
    );
}

/// Runs a script in a cgroup that somebody else made, which denies those minors.
pub fn in_foreign_cgroup(node: &Node, denied: &[u32], script: &str) -> Run {
    node.write("inside.sh", script);
    let shell = node.spawn("until [ -e go ]; do sleep 0.02; done; bash inside.sh >out 2>err; echo $? >code.new; rm go; mv code.new code");
    let id = Process::find(shell.pid() as i32).unwrap().id;
    OpenFence::open(id, vec![id.pid], &node.path("foreign"))
        .unwrap()
        .close(&[DeviceSet::of_cards(denied.iter().copied().map(Minor))])
        .unwrap();
    node.write("go", "");
    eventually("the script has ended", || node.path("code").exists());
    let code = node.read("code").trim().parse().unwrap();
    std::fs::remove_file(node.path("code")).unwrap();
    Run { code, out: node.read("out"), err: node.read("err") }
}

#[test]
#[ignore = "needs root"]
fn env_is_right_in_anybodys_cgroup_and_its_uuids_survive_a_container() {
    let node = Node::named("pcie-8").in_cgroup(Cgroups::Native);
    node.grant("first", "2");
    assert_eq!(node.prolog("--job a --gpus 2").devices(), "2,3");
    // Card 0 has minor 3.
    assert_eq!(in_foreign_cgroup(&node, &[3], "gpu-check env --job a").devices(), "1,2");

    // A container has only its own card's file, and the host's variable.
    let all_but_card_2 = [0, 2, 3, 4, 5, 6, 7];
    let inherited =
        in_foreign_cgroup(&node, &all_but_card_2, "CUDA_VISIBLE_DEVICES=2 gpu-check --cuda --json");
    assert_eq!(inherited.codes(), ["host_number", "cuda"]);
    let uuids = node.check("env --job a --uuid").devices();
    assert_eq!(uuids, format!("{},{}", node.uuid(2), node.uuid(3)));
    in_foreign_cgroup(
        &node,
        &all_but_card_2[1..],
        &format!("CUDA_VISIBLE_DEVICES={uuids} gpu-check --cuda"),
    )
    .ok()
    .says(&node.uuid(3)[4..]);
}

#[test]
#[ignore = "needs root"]
fn a_card_that_a_cgroup_hides_is_neither_lost_nor_granted() {
    for counts_hidden_cards in [false, true] {
        let node = Node::named("m2070-3").in_cgroup(Cgroups::Native);
        node.faults(&Faults { counts_hidden_cards, ..Faults::default() });
        // A partial view is used, but never becomes the inventory.
        in_foreign_cgroup(&node, &[0], "gpu-prolog --job a --gpus 1 && gpu-epilog --job a").ok();
        assert!(!node.path("state/inventory.json").exists());
        node.check("init").ok();
        let before = node.read("state/inventory.json");
        let run = in_foreign_cgroup(
            &node,
            &[0],
            "gpu-prolog --job a --gpus 2; gpu-check init; gpu-prolog --job b --gpus 1",
        );
        assert_eq!((node.cards(&run), run.out.contains("='0,1'")), (vec![1, 2], true));
        run.exits(75).says("GPU 0: this process may not open it");
        assert_eq!(
            (node.read("state/inventory.json"), node.states().as_str()),
            (before, "free held held")
        );
    }
}

#[test]
#[ignore = "needs root"]
fn the_fence_around_a_mig_instance_denies_its_siblings_capabilities() {
    for cgroups in [Cgroups::Native, Cgroups::V2] {
        let mom = Mom::new(Node::named("a100-mig").in_cgroup(cgroups), "torque");
        let node = &mom.node;
        let names = [
            "config",
            "gpu0/gi2/access",
            "gpu0/gi2/ci0/access",
            "gpu0/gi2/ci1/access",
            "gpu0/gi9/access",
            "gpu0/gi9/ci0/access",
        ];
        node.proc_driver(
            "nvidia-caps/mig-minors",
            &(1..).zip(names).map(|(minor, name)| format!("{name} {minor}\n")).collect::<String>(),
        );
        (1..=6).for_each(|minor| node.make_device(&format!("cap{minor}"), 4000, minor));
        node.write(
            "devices",
            "Character devices:\n195 nvidia\n4000 nvidia-caps\n\nBlock devices:\n",
        );
        node.configure("resources.big = { gpus = 1, model = \"3g.40gb\" }");
        let list = "for n in 1 2 3 4 5 6; do (: </dev/cap$n) 2>&1 | grep -q 'not permitted' || echo -n $n; done";
        let stand_in = format!("mount --bind {}/devices /proc/devices", node.dir());
        assert_eq!(mom.torque_job("1.node1", "gres=big", &[], &stand_in, list).ok().out, "123");
    }
}
