//! Open Cluster Scheduler, which Debian lacks, by replaying what version 9.1.4 was seen to do.

use crate::harness::{Cgroups, Node, Run};

fn prolog(node: &Node, job: u32, ids: &[&str]) -> Run {
    let ids: String = ids
        .iter()
        .map(|id| {
            format!("<element><RESL_value>{id}</RESL_value><RESL_amount>1</RESL_amount></element>")
        })
        .collect();
    let granted = |task, host, ids: &str| {
        format!(
            "<element><JAT_task_number>{task}</JAT_task_number><JAT_granted_resources_list><element><GRU_type>2</GRU_type><GRU_name>gpu</GRU_name>\
             <GRU_resource_map_list>{ids}</GRU_resource_map_list><GRU_host>{host}</GRU_host></element></JAT_granted_resources_list></element>"
        )
    };
    let elsewhere = "<element><RESL_value>0</RESL_value></element>";
    let xml = format!(
        "<detailed_job_info><djob_info><element><JB_owner>ada</JB_owner><JB_request_set_list><element><JRS_scope>0</JRS_scope><JRS_hard_resource_list>\
         <element><CE_name>gpu</CE_name><CE_valtype>10</CE_valtype><CE_stringval>2</CE_stringval><CE_doubleval>2.0</CE_doubleval><CE_consumable>3</CE_consumable></element>\
         </JRS_hard_resource_list></element></JB_request_set_list><JB_ja_tasks>{}{}{}</JB_ja_tasks></element></djob_info></detailed_job_info>",
        granted(1, "node1.example", &ids),
        granted(1, "node2", elsewhere),
        granted(2, "node1", elsewhere),
    );
    replay(node, job, &xml, "host_slots=1")
}

/// `xml` is what qstat says of the job, and `config` goes into its spool file.
fn replay(node: &Node, job: u32, xml: &str, config: &str) -> Run {
    node.script("ocs/qstat", &format!("echo '{xml}'"));
    let spool = format!("spool/node1/active_jobs/{job}.1");
    node.write(&format!("{spool}/config"), &format!("add_grp_id=20001\nja_task_id=0\n{config}\n"));
    node.write(&format!("{spool}/environment"), "SGE_HGR_gpu=0 1\n");
    node.shell(&format!("cp /bin/bash ocs/sge_shepherd; cd {spool}; {}/ocs/sge_shepherd -c 'gpu-prolog sge && cat environment; exit $?'", node.dir()))
}

#[test]
#[ignore = "needs root"]
fn rsmap_ids_are_adopted_from_qmaster_and_not_from_the_environment() {
    let node = Node::named("dgx-h100").in_cgroup(Cgroups::Native);
    assert_eq!(node.cards(&prolog(&node, 1, &["gpu5", "3"]).ok()), [3, 5]);
    assert_eq!(node.cards(&prolog(&node, 2, &[&node.uuid(7), "6"]).ok()), [6, 7]);
    assert_eq!(node.cards(&prolog(&node, 3, &[]).ok()).len(), 2, "a plain consumable");
    node.check("quarantine 5 --reason fan").ok();
    prolog(&node, 4, &["5", "6"]).denied(99, "GPU 5: quarantined");
}

/// One GPU for the master task and one for each other, with three slots on this host.
fn parallel_job() -> String {
    let request = |scope| {
        format!(
            "<element><JRS_scope>{scope}</JRS_scope><JRS_hard_resource_list><element><CE_name>gpu</CE_name><CE_valtype>1</CE_valtype>\
             <CE_stringval>1</CE_stringval><CE_doubleval>1.0</CE_doubleval><CE_consumable>1</CE_consumable></element></JRS_hard_resource_list></element>"
        )
    };
    format!(
        "<detailed_job_info><djob_info><element><JB_owner>ada</JB_owner><JB_pe>mpi</JB_pe><JB_request_set_list>{}{}</JB_request_set_list>\
         <JB_ja_tasks><element><JAT_task_number>1</JAT_task_number><JAT_granted_destin_identifier_list><element>\
         <JG_qhostname>node1</JG_qhostname><JG_slots>3</JG_slots></element></JAT_granted_destin_identifier_list></element></JB_ja_tasks>\
         </element></djob_info></detailed_job_info>",
        request(1),
        request(2)
    )
}

#[test]
#[ignore = "needs root"]
fn a_job_gets_what_is_debited_although_its_spool_shows_no_slots() {
    let node = Node::named("dgx-h100").in_cgroup(Cgroups::Native);
    for (job, first_task, ignores, count) in
        [(1, "FALSE", "FALSE", 4), (2, "TRUE", "FALSE", 3), (3, "TRUE", "TRUE", 1)]
    {
        node.script(
            "ocs/qconf",
            &format!("echo 'job_is_first_task  {first_task}'; echo 'ign_sreq_on_mhost  {ignores}'"),
        );
        assert_eq!(
            node.cards(&replay(&node, job, &parallel_job(), "host_slots=0").ok()).len(),
            count
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_jobs_cores_are_read_from_its_mask() {
    let node = Node::named("k20c-2").in_cgroup(Cgroups::Native);
    node.edit(|file| {
        (file.cards[0].cpus, file.cards[1].cpus) =
            ("0-31".parse().unwrap(), "32-63".parse().unwrap())
    });
    node.script("ocs/qconf", "echo 'ign_sreq_on_mhost  TRUE'");
    let run = replay(&node, 1, &parallel_job(), "binding_cpuset=0x00000002,0x0");
    assert_eq!(node.cards(&run.ok()), [1]);
}

/// A qconf for a cell whose `gpu` is an RSMAP. It keeps the host's map in the file `map`.
fn cell_with_map(node: &Node, map: &str) {
    node.write("map", &format!("gpu={map}"));
    let qconf = r#"cd DIR; case $1 in
        -sc) echo 'gpu gpu RSMAP <= YES YES NONE 0' ;;
        -sh) echo node1 ;;
        -se) echo "complex_values slots=2,$(cat map)" ;;
        -sconf) printf 'jsv_url NONE\nbinding_params enabled=true\n' ;;
        -mattr) case $4 in gpu=*) printf %s "$4" >map ;; esac ;;
    esac"#;
    for folder in ["ocs", "path"] {
        node.script(&format!("{folder}/qconf"), &qconf.replace("DIR", node.dir()));
    }
}

mod two_cores {
    use super::*;

    #[test]
    #[ignore = "needs root and two cores"]
    fn setup_and_the_sensor_keep_a_map_less_its_sick_id() {
        let node = Node::named("k20c-2");
        node.edit(|file| file.cards.iter_mut().for_each(|card| card.cpus = "0-1".parse().unwrap()));
        cell_with_map(&node, "2(0-1)");
        node.shell(
        "mount -t tmpfs tmpfs /etc/profile.d; [ ! -d /etc/csh/login.d ] || mount -t tmpfs tmpfs /etc/csh/login.d
         mkdir -p default/common; gpu-check setup sge --cores-per-gpu 1 >setup.sh && SGE_ROOT=$PWD sh setup.sh",
    )
    .ok();
        assert_eq!(node.read("map"), "gpu=2(0-1)");
        node.shell("printf 'START\\nPARAM l_hard gpu=2\\nBEGIN\\n' | default/common/gpu-hooks-jsv")
            .says("PARAM bamount 2");

        let report = || {
            node.shell(
                "cp /bin/bash ocs/sge_execd; echo | ocs/sge_execd -c 'gpu-check sensor; true'",
            )
            .ok()
        };
        node.check("quarantine 0 --reason fan").ok();
        report().says("node1:gpu:1");
        assert_eq!(node.read("map"), "gpu=1(1)");
        node.check("resume 0").ok();
        report();
        assert_eq!(node.read("map"), "gpu=2(0-1)");

        // With no right to change the map, none of it can be offered.
        node.script("ocs/qconf", "[ $1 = -se ] && echo 'complex_values gpu=2(0-1)'");
        node.check("quarantine 0 --reason fan").ok();
        report().says("node1:gpu:0");
    }
}
