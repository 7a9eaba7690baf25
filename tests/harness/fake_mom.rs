//! A stand-in for Torque's and PBS's daemon, to replay the calls that the real ones were seen to make.

use super::{Node, Run};

pub struct Mom {
    pub node: Node,
}

impl Mom {
    /// Installs what `gpu-check setup SCHEDULER` prints. The server's clients only succeed.
    pub fn new(node: Node, setup: &str) -> Self {
        node.shell("umask 022; mkdir -p mom/{sbin,bin,aux,mom_priv/{jobs,hooks/tmp}}; cp /bin/bash mom/sbin/pbs_mom; touch mom/mom_priv/config").ok();
        for client in ["qmgr", "qstat"] {
            node.script(&format!("path/{client}"), "echo \"$@\" >>server-calls");
        }
        node.script("path/pbsnodes", "printf 'node1\\n     Mom = node1\\n\\n'");
        node.write("pbs.conf", &format!("PBS_HOME={}/mom\n", node.dir()));
        let private_profile = "mount -t tmpfs tmpfs /etc/profile.d; [ ! -d /etc/csh/login.d ] || mount -t tmpfs tmpfs /etc/csh/login.d";
        node.shell(&format!("{private_profile}; export PBS_CONF_FILE=$PWD/pbs.conf; gpu-check setup {setup} --torque-home $PWD/mom >setup.sh && sh setup.sh")).ok();
        Self { node }
    }

    /// With the driver's accounting, even a job that does nothing has figures.
    pub fn with_summaries(self) -> Self {
        self.node.configure("job_summary = true");
        self.node.edit(|file| file.readings.values_mut().for_each(|it| it.accounting = Some(true)));
        Self { node: self.node.with_loads() }
    }

    /// Runs `script` from the daemon itself, in mom_priv.
    pub fn daemon(&self, script: &str) -> Run {
        let mut command = self.node.command(&format!("{}/mom/sbin/pbs_mom", self.node.dir()));
        Run::of(
            command
                .current_dir(self.node.path("mom/mom_priv"))
                .args(["-c", &format!("{script}\nexit $?")]),
        )
    }

    /// A script for [`Self::daemon`]: runs `script` in the fork that goes on to become the job.
    pub fn fork(script: &str) -> String {
        format!("setsid ../sbin/pbs_mom <<'END_OF_FORK'\n{script}\nEND_OF_FORK")
    }
}
