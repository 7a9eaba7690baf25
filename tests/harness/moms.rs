//! A live Torque or OpenPBS on two hosts. Debian has neither, so a variable names the installation.

use super::{Cgroups, Node, Run, cluster::Cluster, eventually};

/// Returns the installation directory in the environment variable `name`.
pub fn get_install_prefix(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} must name the scheduler's installation"))
}

impl Cluster {
    pub fn torque(node: Node) -> Self {
        Self::of_moms(node, "torque.sh", &get_install_prefix("TORQUE_PREFIX"))
    }

    pub fn pbs(node: Node) -> Self {
        Self::of_moms(node, "pbs.sh", &get_install_prefix("PBS_PREFIX"))
    }

    fn of_moms(node: Node, script: &str, prefix: &str) -> Self {
        let node = node.in_cgroup(Cgroups::Native);
        let devices = node.cgroup.as_ref().unwrap();
        let lent = devices.twins(&["cpu", "cpuacct", "cpuset", "freezer"]);
        let (cgroups, gpus) = (devices.listed_with(&lent), node.file().cards.len().to_string());
        Self::start(node, script, &[prefix, &cgroups, &gpus], lent)
    }

    /// Has PBS count node1's four GPUs, as a site does without the hooks.
    pub fn count_pbs_gpus(&self) {
        self.root(r#"set -e; qmgr -c 'create resource ngpus type=long,flag=nh'; qmgr -c 'set node node1 resources_available.ngpus=4'
            sed -i -E 's/^(resources:.*)"/\1, ngpus"/' /var/spool/pbs/sched_priv/sched_config; pkill -HUP pbs_sched"#).ok();
    }

    /// Restarts Torque's pbs_mom on both hosts. It keeps its running jobs.
    pub fn restart_torque_moms(&self) {
        let restart = "pid=$(head -n 1 /var/spool/torque/mom_priv/mom.lock); kill $pid
            while kill -0 $pid 2>/dev/null; do sleep 0.1; done
            for root in /sys/fs/cgroup/*; do echo $$ >$root/cgroup.procs; done
            pbs_mom -p && until momctl -d 0 | grep -q 'Last Msg To Server: *[0-9]'; do sleep 0.2; done";
        self.root(restart).ok();
        self.root_on_node2(restart).ok();
    }

    /// Returns the job's id. Its output goes to `NAME.out`.
    pub fn submit(&self, name: &str, options: &str, body: &str) -> String {
        let job = self.job(name, &format!("cd ~; exec >>{name}.out 2>&1\n{body}"));
        let qsub = format!("rm -f {name}.out; qsub -N {name} -j oe -o {name}.log {options} {job}");
        self.user(&qsub).ok().out.trim().to_owned()
    }

    /// Submits a job that runs `body` and then stays until `end_job`. The result has its output.
    pub fn submit_and_stay(&self, name: &str, options: &str, body: &str) -> (String, Run) {
        let stay = format!(
            "{body}\ntouch {name}.stays; until rm {name}.end 2>/dev/null; do sleep 0.1; done"
        );
        let id = self.submit(name, options, &stay);
        let wait = format!("until rm {name}.stays 2>/dev/null; do sleep 0.1; done; cat {name}.out");
        (id, self.user(&wait).ok())
    }

    /// Runs a job to its end. The result has its output.
    pub fn run_job(&self, options: &str, body: &str) -> Run {
        self.wait_for_end(&self.submit("job", options, body));
        self.user("cat job.out").ok()
    }

    #[track_caller]
    pub fn wait_for_end(&self, id: &str) {
        eventually("the job ends", || ["C", "F"].contains(&&*self.attribute(id, "job_state")));
    }

    /// Empty if the job has none of that name.
    pub fn attribute(&self, id: &str, name: &str) -> String {
        let listing = self.root(&format!("qstat -f '{id}' 2>/dev/null || qstat -xf '{id}'")).out;
        let listing = listing.replace("\n\t", "");
        let value =
            listing.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(" = "));
        value.unwrap_or("").to_owned()
    }
}
