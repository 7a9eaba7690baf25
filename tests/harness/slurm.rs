//! A private Slurm cluster: which Slurm it runs, and how it is configured before any wiring.

use std::path::{Path, PathBuf};

use super::{Cgroups, Node, Run, cluster::Cluster, eventually, isolation::TestCgroup};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Release {
    /// This machine's own packages.
    #[default]
    Installed,
    /// Those of the Debian suite `SLURM_SUITE`, which `scripts/test` unpacks.
    Newer,
}

impl Release {
    fn unpacked(self) -> Option<PathBuf> {
        let suite = std::env::var("SLURM_SUITE").unwrap_or("trixie".to_owned());
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/slurm").join(suite);
        (self == Self::Newer).then_some(directory)
    }

    /// The text of one of its plugins, such as `gpu_nvml`. Empty if it has none.
    pub fn plugin(self, name: &str) -> String {
        let architecture = std::env::consts::ARCH;
        let file = format!("usr/lib/{architecture}-linux-gnu/slurm-wlm/{name}.so");
        let bytes = std::fs::read(self.unpacked().unwrap_or("/".into()).join(file));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }
}

/// Makes each of these functions of a [`Release`] a test on both.
#[macro_export]
macro_rules! on_each_slurm {
    ($($name:ident),* $(,)?) => {
        $crate::on_each_slurm!(installed_slurm Installed $($name)*);
        $crate::on_each_slurm!(newer_slurm Newer $($name)*);
    };
    ($module:ident $release:ident $($name:ident)*) => {
        mod $module {$(
            #[test]
            #[ignore = "needs root and Slurm"]
            fn $name() {
                super::$name($crate::harness::slurm::Release::$release);
            }
        )*}
    };
}

/// Set in the virtual machine, where systemd manages cgroup v2.
pub fn is_under_systemd() -> bool {
    std::env::var_os("LAB_UNDER_SYSTEMD").is_some()
}

#[derive(Clone, Debug)]
pub struct Slurm {
    pub release: Release,
    /// 1 or 2.
    pub nodes: u32,
    /// `Gres=` on the nodes' lines, and the text of gres.conf.
    pub gres: String,
    pub gres_conf: String,
    pub proctrack: &'static str,
    pub constrains_devices: bool,
    /// More lines for slurm.conf.
    pub lines: String,
}

impl Slurm {
    /// It has not been told of any GPU.
    pub fn new(release: Release) -> Self {
        Self {
            release,
            nodes: 1,
            gres: String::new(),
            gres_conf: String::new(),
            proctrack: "linuxproc",
            constrains_devices: false,
            lines: String::new(),
        }
    }

    pub fn can_have_cgroups() -> bool {
        is_under_systemd() || Path::new("/sys/fs/cgroup/devices").is_dir()
    }

    pub fn with_gres(self, gres: &str, gres_conf: &str) -> Self {
        Self { gres: gres.to_owned(), gres_conf: format!("{gres_conf}\n"), ..self }
    }

    pub fn with_lines(self, lines: &str) -> Self {
        Self { lines: format!("{}\n{lines}", self.lines), ..self }
    }

    pub fn fenced(self) -> Self {
        Self { constrains_devices: true, ..self }
    }

    pub fn start(&self, node: Node) -> Cluster {
        let node = node.in_cgroup(Cgroups::Native);
        let mut lines = format!("ProctrackType=proctrack/{}\n{}\n", self.proctrack, self.lines);
        if !self.gres.is_empty() {
            let shared = ["shard", "mps"].into_iter().filter(|name| self.gres.contains(name));
            lines +=
                &format!("GresTypes=gpu{}\n", shared.flat_map(|it| [",", it]).collect::<String>());
            node.write("lab/gres.conf", &self.gres_conf);
        }
        if self.constrains_devices {
            lines += "TaskPlugin=task/cgroup\n";
            node.write("lab/cgroup.conf", "ConstrainDevices=yes\n");
        }
        let (cgroups, lent) = self.cgroups(&node);
        let unpacked = self.release.unpacked().unwrap_or_default().display().to_string();
        let arguments = [&self.nodes.to_string(), &self.gres, &lines, &cgroups, &unpacked];
        Cluster::start(node, "slurm.sh", &arguments.map(String::as_str), lent)
    }

    /// Started, and wired by the script that `gpu-check setup slurm` prints.
    pub fn wired(&self, node: Node) -> Cluster {
        let mut cluster = self.start(node);
        cluster.set_up_slurm("");
        cluster
    }

    /// The lab's argument, and the cgroups that were made for it.
    fn cgroups(&self, node: &Node) -> (String, Vec<TestCgroup>) {
        if is_under_systemd() {
            return ("systemd".to_owned(), Vec::new());
        }
        if !self.constrains_devices && self.proctrack != "cgroup" {
            return ("none".to_owned(), Vec::new());
        }
        let devices = node.cgroup.as_ref().unwrap();
        let lent = devices.twins(&["freezer", "cpuset", "memory", "cpuacct"]);
        (devices.listed_with(&lent), lent)
    }
}

impl Cluster {
    /// Applies what `setup` prints for Slurm, and restarts the daemons.
    pub fn set_up_slurm(&mut self, options: &str) {
        self.root(&format!("gpu-check setup slurm {options} >setup.sh && sh setup.sh")).ok();
        self.restart();
    }

    /// Has the daemons read their files again, under running jobs.
    pub fn reconfigure(&self) {
        // Nothing shows when slurmd has finished.
        self.root("scontrol reconfigure && sleep 2").ok();
    }

    /// Starts a batch job that runs `body` and then stays. The result has its environment.
    pub fn sbatch(&self, name: &str, options: &str, body: &str) -> Run {
        let script = format!("{body}\nenv >{name}.new; mv {name}.new {name}.env; exec sleep 600");
        let job = self.job(name, &script);
        let wait = format!("until [ -e {name}.env ]; do sleep 0.1; done; cat {name}.env");
        self.user(&format!("sbatch -J {name} -o {name}.out {options} {job} >&2 && {wait}")).ok()
    }

    #[track_caller]
    pub fn wait_until_no_job(&self) {
        eventually("every job has ended", || self.root("squeue --noheader").ok().out.is_empty());
    }

    /// The reason for which node1 is drained, if it is.
    pub fn drain_reason(&self) -> Option<String> {
        let line = self.root("sinfo --noheader --nodes node1 --format '%T %E'").ok().out;
        let (state, reason) = line.trim().split_once(' ').unwrap();
        state.starts_with("drain").then(|| reason.to_owned())
    }

    /// Runs the health check as slurmd does, with no wait for its interval.
    pub fn health_check(&self) {
        self.root("env -i SLURM_CONF=$SLURM_CONF SLURMD_NODENAME=node1 etc/slurm/health").ok();
    }
}
