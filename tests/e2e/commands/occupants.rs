//! What is on a card counts only if it would hurt the next job, with no setting for any machine.

use gpu_hooks::{
    driver::built_in,
    model::reading::{GpuProcess, MemorySharer, Mode},
};

use crate::harness::{
    Node, eventually,
    faults::{Effect, Faults, Rule},
};

#[test]
fn memory_that_is_the_systems_or_the_hypervisors_is_no_occupant() {
    let gh200_on_535: fn(&Node) = |node| {
        node.edit(|file| file.cards[0].model = "NVIDIA GH200 480GB".to_owned());
        node.drop_symbols(&["nvmlDeviceGetNumaNodeId"]);
    };
    let machines: [fn(&Node); 3] = [
        |node| node.set(0, |it| it.memory_sharer = Some(MemorySharer::System)),
        |node| node.set(0, |it| it.memory_sharer = Some(MemorySharer::Hypervisor)),
        gh200_on_535,
    ];
    for machine in machines {
        let node = Node::new(built_in::nvswitch(1));
        machine(&node);
        node.grant("a", "1");
        node.set(0, |it| it.memory_used_mib = Some(3000));
        let calls = node.calls(|| drop(node.epilog("a").ok().lacks("in use")));
        assert_eq!(calls.iter().filter(|call| call.contains("GetMemoryInfo")).count(), 1);
        node.check("health").ok();
        let stranger = node.sleeper();
        node.occupy(0, stranger.pid());
        node.prolog("--job b --gpus 1").denied(75, "in use by pid");
    }
}

#[test]
fn a_compute_instance_is_not_occupied_by_its_siblings_memory() {
    let mut file = built_in::mig(1, &[("1c.3g.40gb", 40192, 2), ("2c.3g.40gb", 40192, 2)]);
    let instances = file.cards[0].mig.as_mut().unwrap();
    instances[1].compute_instance = Some(1);
    let (busy, idle) = (instances[0].uuid.clone(), instances[1].uuid.clone());
    for uuid in [&busy, &idle] {
        file.readings.get_mut(uuid).unwrap().memory_used_mib = Some(9000);
    }
    let process = GpuProcess { pid: 1, memory_mib: Some(9000), graphics: false };
    file.readings.get_mut(&busy).unwrap().processes = Some(vec![process]);
    let node = Node::new(file);
    assert_eq!(node.states(), "occupied free");
    assert_eq!(node.prolog("--job a --gpus 1").devices(), idle.as_str());
}

#[test]
#[ignore = "needs root"]
fn a_small_service_is_no_occupant_unless_it_has_the_only_context() {
    let node = Node::h100(2);
    let service = node.spawn("exec setpriv --reuid daemon sleep 600");
    let status = format!("/proc/{}/status", service.pid());
    eventually("it is a service", || node.read(&status).contains("Uid:\t1\t"));
    let holds = |mib| {
        let lines = [0, 1].map(|card| format!("{} {mib}\n", node.uuid(card)));
        node.write(&format!("lib/clients/{}", service.pid()), &lines.concat());
    };
    holds(28);
    node.check("health").ok().says("2 of 2");
    node.prolog("--job a --gpus 2 --mode exclusive_process").ok().says("mode is not set");
    node.epilog("a").ok().lacks("in use");
    node.set(0, |it| it.mode = Some(Mode::ExclusiveProcess));
    assert_eq!(node.states(), "occupied free");
    holds(9000);
    assert_eq!(node.states(), "occupied occupied");
    assert!(service.is_alive());
}

#[test]
fn a_display_card_bears_a_desktop_and_no_more() {
    let node = Node::named("titan-x-2");
    for (mib, state) in [(1900, "free free"), (11_000, "occupied free")] {
        let drawing = GpuProcess { pid: 1, memory_mib: Some(mib), graphics: true };
        node.set(0, |it| (it.processes, it.memory_used_mib) = (Some(vec![drawing]), Some(mib)));
        assert_eq!(node.states(), state);
    }
    node.prolog("--job a --gpus 2").denied(75, "GPU 0: in use by pid 1");
}

#[test]
fn a_newer_process_list_is_asked_where_the_older_are_not_supported() {
    let node = Node::h100(1);
    let stranger = node.sleeper();
    node.write(&format!("lib/clients/{}", stranger.pid()), &format!("{} 200\n", node.uuid(0)));
    node.drop_symbols(&["nvmlDeviceGetComputeRunningProcesses"]);
    node.fault("nvmlDeviceGetComputeRunningProcesses_v2", None, Effect::Error(3));
    assert_eq!(node.states(), "occupied");
}

#[test]
fn a_mode_that_cards_lack_is_refused_to_a_job_and_waived_for_the_site() {
    let node = Node::h100(3);
    let lacks = |card| Rule {
        call: "nvmlDeviceSetComputeMode".to_owned(),
        card: Some(card),
        effect: Effect::Error(3),
    };
    node.faults(&Faults { rules: vec![lacks(0), lacks(1)], ..Faults::default() });
    node.prolog("--job a --gpus 2 --mode exclusive_process").denied(65, "can't take that mode");
    assert_eq!(node.grant("a", "1 --mode exclusive_process"), [2]);
    node.prolog("--job b --gpus 1 --mode exclusive_process").exits(75);
    node.configure("default_mode = 'exclusive_process'");
    node.prolog("--job b --gpus 2").ok().says("GPU 0: it has no exclusive_process mode");
}
