//! Slurm's hooks with replayed variables and no daemon.

use crate::harness::Node;

#[test]
fn what_a_task_inherits_never_lets_it_past_a_denial() {
    let node = Node::named("k20c-2");
    node.grant("mine", "2");
    let denial = r#"{"format":1,"data":{"outcome":"busy","reason":"held by job mine"}}"#;
    node.write("state/denials/9.json", denial);
    let task =
        "SLURM_SCRIPT_CONTEXT=prolog_task GPU_HOOKS_JOB=mine gpu-check env --starter --task-prolog";
    node.shell(&format!("SLURM_JOB_ID=9 {task}"))
        .exits(2)
        .says("print gpu-prolog: held by job mine");
    node.shell(&format!("SLURM_JOB_ID=10 {task}")).ok().says("unset GPU_HOOKS_JOB").lacks("export");
}

#[test]
fn with_no_slurmd_to_ask_only_uuids_are_certain() {
    let node = Node::named("a100-mig");
    let instance = node.file().cards[0].mig.as_ref().unwrap()[1].uuid.to_string();
    let prolog = |job: u32, list: &str| {
        let slurm = "SLURM_JOB_GPUS=1 SLURM_CONF=/none SLURMD_NODENAME=no-such-node";
        node.shell(&format!(
            "{slurm} SLURM_JOB_ID={job} CUDA_VISIBLE_DEVICES={list} gpu-prolog slurm"
        ))
        .ok()
    };
    prolog(1, "1");
    assert_eq!(node.states(), "free free free free");
    node.check("history").says("unchecked job 1");
    prolog(2, &instance);
    assert_eq!(node.states(), "free held free free");
}
