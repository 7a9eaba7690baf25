//! The same jobs with and without the hooks, on the sites that the generated comparisons lack.

use crate::harness::{
    Node,
    cluster::Cluster,
    eventually,
    side_effects::{self, Scheduler},
    slurm::{Release, Slurm},
};

/// `take_effect` has the daemons read the files that `setup` has changed.
fn list_side_effects(
    mut cluster: Cluster,
    scheduler: &Scheduler,
    host_count: u32,
    take_effect: fn(&mut Cluster),
) -> String {
    let configuration = scheduler.read_configuration(&cluster);
    let unwired = scheduler.observe(&cluster);
    scheduler.run_setup(&cluster, host_count, "");
    take_effect(&mut cluster);
    let mut differences = scheduler.list_side_effects(&unwired, &scheduler.observe(&cluster));
    scheduler.run_setup(&cluster, host_count, "undo");
    let restored = scheduler.read_configuration(&cluster);
    differences.extend(scheduler.list_side_effects(&configuration, &restored));
    differences.join("\n")
}

pub fn list_slurm_side_effects(node: Node) -> String {
    let slurm = Slurm::new(Release::Installed)
        .with_gres("gpu:4", "Name=gpu File=/dev/nvidia[0-3]")
        .with_lines("AccountingStorageType=accounting_storage/slurmdbd");
    list_side_effects(slurm.start(node), &side_effects::SLURM, 1, Cluster::restart)
}

#[test]
#[ignore = "needs root, Slurm and MariaDB"]
fn slurm_with_accounting_has_none() {
    assert_eq!(list_slurm_side_effects(Node::shuffled()), "");
}

mod torque {
    use super::*;

    #[test]
    #[ignore = "needs root and TORQUE_PREFIX"]
    fn torque_without_usecp_has_none() {
        let cluster = Cluster::torque(Node::shuffled());
        cluster.root("sed -i /usecp/d /var/spool/torque/mom_priv/config").ok();
        cluster.restart_torque_moms();
        let restart = |cluster: &mut Cluster| cluster.restart_torque_moms();
        assert_eq!(list_side_effects(cluster, &side_effects::TORQUE, 2, restart), "");
    }
}

mod pbs {
    use super::*;

    #[test]
    #[ignore = "needs root and PBS_PREFIX"]
    fn pbs_has_none() {
        let cluster = Cluster::pbs(Node::shuffled());
        cluster.count_pbs_gpus();
        let wait_for_hook = |cluster: &mut Cluster| {
            let is_published = || cluster.root("pbsnodes node1").out.contains("gpus_status");
            eventually("the periodic hook has run", is_published);
        };
        assert_eq!(list_side_effects(cluster, &side_effects::PBS, 2, wait_for_hook), "");
    }
}
