//! `gpu-check nodes` and `gpu-check why` on replayed output of Torque and PBS.

use serde_json::json;

use crate::harness::Node;

const STATUS: &str =
    "gpu-hooks/1/out~1/held~1/cards~A100~4~0.1.2.3~/trouble~GPU_3_is_lost./job~7.head~it_was_busy";

/// `job` is what the server says of job 7, which asks for four GPUs on one node.
fn assert_replay_is_understood(scheduler: &str, nodes: &str, job: &str) {
    let node = Node::h100(1);
    node.script("path/pbsnodes", &format!("cat <<'END'\n{nodes}\nEND"));
    let unknown = "echo 'qstat: Unknown Job Id Error 8.head' >&2; exit 153";
    node.script("path/qstat", &format!("case $* in *7) echo '{job}' ;; *) {unknown} ;; esac"));
    let check = |command| node.check(&format!("{command} --scheduler {scheduler}"));
    check("nodes")
        .exits(1)
        .says("a up A100 2 1 1 b offline - 0")
        .says("b: it is offline: fans")
        .lacks("cpu");
    check("why 7")
        .exits(1)
        .says("out of service")
        .says("a: GPU 3 is lost")
        .says("a turned it away: it was busy");
    check("why 8").exits(3).says("has ended, or never was");
}

#[test]
fn the_listings_of_torque_and_pbs_are_understood() {
    let nodes = format!(
        "<Data><Node><name>a</name><state>job-exclusive</state><status>ncpus=2,message=EVENT:{STATUS},state=free</status><gpus>4</gpus></Node>
         <Node><name>b</name><state>offline</state><note>fans</note><gpus>2</gpus></Node>
         <Node><name>cpu</name><state>free</state></Node></Data>"
    );
    let job = "<Data><Job><Job_Id>7.head</Job_Id><job_state>Q</job_state>\
               <Resource_List><nodes>1:gpus=4</nodes></Resource_List></Job></Data>";
    assert_replay_is_understood("torque", &nodes, job);

    let nodes = json!({ "nodes": {
        "a": { "Mom": "a.lab", "state": "free", "resources_available": { "ngpus": 0, "gpus_status": STATUS } },
        "a[0]": { "Mom": "a.lab", "state": "job-busy", "resources_available": { "ngpus": 3 }, "resources_assigned": { "ngpus": 1 } },
        "b": { "Mom": "b.lab", "state": "offline", "comment": "fans", "resources_available": { "ngpus": 2 } },
        "cpu": { "Mom": "cpu.lab", "state": "free" },
    } });
    let resources = json!({ "select": "2:ncpus=1:ngpus=2", "place": "pack" });
    let job = json!({ "Jobs": { "7.head": { "job_state": "Q", "Resource_List": resources } } });
    assert_replay_is_understood("pbs", &nodes.to_string(), &job.to_string());
}
