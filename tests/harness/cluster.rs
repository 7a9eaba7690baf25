//! A scheduler's real daemons on a test node, started by the scripts in tests/lab.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
};

use super::{
    Node, Run, eventually, isolation::TestCgroup, moms::get_install_prefix, slowness,
    slurm::is_under_systemd,
};

pub struct Cluster {
    lab: Child,
    /// The pid, as seen from here, of the first process in the lab's namespaces.
    init: String,
    lent: Vec<TestCgroup>,
    pub node: Node,
}

impl Cluster {
    /// `execd_params` is the cell's setting of that name.
    pub fn sge(node: Node, hosts: u32, execd_params: &str) -> Self {
        Self::start(node, "sge.sh", &[&hosts.to_string(), execd_params], Vec::new())
    }

    /// The Open Cluster Scheduler that `OCS_PREFIX` names, in place of Debian's Grid Engine.
    pub fn ocs(node: Node, hosts: u32) -> Self {
        let arguments =
            [&hosts.to_string(), "ENABLE_ADDGRP_KILL=false", &get_install_prefix("OCS_PREFIX")];
        Self::start(node, "sge.sh", &arguments, Vec::new())
    }

    fn command(node: &Node, program: &str) -> Command {
        let mut command = node.command(program);
        command
            .env("SGE_ROOT", node.path("lab/cell"))
            .env("SGE_CELL", "default")
            .env("SLURM_CONF", node.path("lab/slurm.conf"));
        command.env("SGE_QMASTER_PORT", "6444").env("SGE_EXECD_PORT", "6445");
        command
    }

    /// `lent` are cgroups for the daemons, which are removed after them.
    pub(super) fn start(
        node: Node,
        script: &str,
        arguments: &[&str],
        lent: Vec<TestCgroup>,
    ) -> Self {
        let mut command = Self::command(&node, "unshare");
        // systemd has to know the daemons' pids, and its machine is thrown away afterwards.
        if is_under_systemd() {
            command.env("LAB_UNDER_SYSTEMD", "1");
        } else {
            command.arg("--pid");
        }
        command.args(["--net", "--uts", "--mount", "--fork", "--kill-child", "bash"]);
        command
            .arg(format!("{}/tests/lab/{script}", env!("CARGO_MANIFEST_DIR")))
            .arg(node.dir())
            .args(arguments);
        let lab = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut cluster = Self { lab, init: String::new(), lent, node };
        cluster.wait_until_ready();
        cluster
    }

    fn wait_until_ready(&mut self) {
        let mut line = String::new();
        BufReader::new(self.lab.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(!line.is_empty(), "the lab did not start");
        self.init = line.trim().to_owned();
    }

    pub fn restart(&mut self) {
        self.lab.stdin.as_ref().unwrap().write_all(b"restart\n").unwrap();
        self.wait_until_ready();
    }

    /// A script for root on the first host. No client is left to wait for a queue that is stuck.
    pub fn root_command(&self, script: &str) -> Command {
        let mut command = Self::command(&self.node, "nsenter");
        command.args([
            "--target",
            &self.init,
            "--pid",
            "--net",
            "--uts",
            "--ipc",
            "--cgroup",
            "--mount",
            "timeout",
            "-s",
            "KILL",
            &(60 * slowness()).to_string(),
            "bash",
            "-c",
        ]);
        command.arg(format!("cd {}; {script}", self.node.dir()));
        command
    }

    pub fn root(&self, script: &str) -> Run {
        Run::of(&mut self.root_command(script))
    }

    pub fn root_on_node2(&self, script: &str) -> Run {
        Run::of(self.root_command("exec nsenter --target $(cat lab/node2.pid) --net --uts --ipc --cgroup --mount bash -c \"cd $PWD; $SCRIPT\"").env("SCRIPT", script))
    }

    /// On the first host as a head node would be: with no GPU, no driver and no files of ours.
    pub fn root_on_head(&self, script: &str) -> Run {
        Run::of(self.root_command("exec unshare --mount --uts bash -c \"$SCRIPT\"").env(
            "SCRIPT",
            format!(
                "mkdir -p lab/head/{{lib,state,etc}}; touch lab/head/etc/config.toml
                 for own in lib state etc; do mount --bind lab/head/$own $own; done
                 mount -t tmpfs tmpfs /proc/driver; {script}"
            ),
        ))
    }

    pub fn as_user(&self, user: &str, script: &str) -> Run {
        let become_user = format!(
            "cd lab/home/{user}; HOME=$PWD USER={user} exec setpriv --reuid {user} --regid {user} --init-groups env -u SCRIPT bash -c \"$SCRIPT\""
        );
        Run::of(self.root_command(&become_user).env("SCRIPT", script))
    }

    pub fn user(&self, script: &str) -> Run {
        self.as_user("user1", script)
    }

    /// A job script, with this node's commands on its PATH.
    pub fn job(&self, name: &str, body: &str) -> String {
        let dir = self.node.dir();
        self.node.script(
            &format!("lab/{name}"),
            &format!("export PATH={dir}/path:$PATH LD_LIBRARY_PATH={dir}/lib\n{body}"),
        )
    }

    /// Applies what `setup` prints for Grid Engine, and waits for execd to take it up.
    pub fn set_up_sge(&self, options: &str) {
        self.root(&format!("gpu-check setup sge {options} >setup.sh && sh setup.sh")).ok();
        self.wait_for_sensor("node1");
    }

    /// In the machine of vm.sh: starts node1's execd again, as a service with no `Delegate`.
    pub fn make_execd_a_service(&self) {
        let unit = format!(
            "[Unit]\nDefaultDependencies=no\n[Service]\nType=forking\nSlice=cell.slice\n\
             Environment=SGE_ROOT={dir}/lab/cell SGE_CELL=default SGE_QMASTER_PORT=6444 SGE_EXECD_PORT=6445\n\
             Environment=PATH={dir}/path:/usr/sbin:/usr/bin\n\
             ExecStart=/usr/bin/nsenter --target {} --net --uts --mount env sge_execd\n",
            self.init,
            dir = self.node.dir()
        );
        self.node.write("execd.service", &unit);
        self.root(
            "set -e; systemctl stop execd || true; rm -rf /etc/systemd/system/execd.service.d; qconf -ke node1
             while pgrep sge_execd; do sleep 0.2; done
             cp execd.service /etc/systemd/system/; systemctl daemon-reload; systemctl start execd
             until qselect -qs u >/dev/null 2>&1; [ $? != 0 ]; do sleep 0.2; done",
        )
        .ok();
    }

    /// Up to systemd 246 a reload is enough. Later ones act when a unit beside execd needs the devices
    /// controller, or no longer does.
    pub fn have_systemd_redo_cgroups(&self) {
        let sibling = "systemd-run --wait --slice cell.slice -p DefaultDependencies=no -p DevicePolicy=closed true";
        self.root(&format!("systemctl daemon-reload && {sibling}")).ok();
    }

    pub fn wait_for_sensor(&self, host: &str) {
        eventually("the sensor reports", || {
            self.root(&format!("qhost -F gpus_model -h {host}")).out.contains("gpus_model")
        });
    }

    /// Runs a Grid Engine batch job to its end. The result has the job's code and output.
    pub fn qsub(&self, options: &str, body: &str) -> Run {
        let job = self.job("job.sh", body);
        self.user(&format!("rm -f out err; qsub -sync y -o out -e err {options} {job} >&2; code=$?; cat out; cat err >&2; exit $code"))
    }

    /// Starts a Grid Engine job that runs `body` and then waits to be told to end.
    pub fn start_job(&self, name: &str, options: &str, body: &str) -> Run {
        let job = self.job(name, &format!("{body}\nenv >~/{name}.new; mv ~/{name}.new ~/{name}.env\nuntil [ -e ~/{name}.end ]; do sleep 0.1; done"));
        self.user(&format!("qsub {options} {job} >&2 && until [ -e {name}.env ]; do sleep 0.1; done; cat {name}.env")).ok()
    }

    /// For a parallel Grid Engine job's script.
    pub fn task_on_each_host(&self, command: &str) -> String {
        let task = |host, port| format!("SGE_EXECD_PORT={port} qrsh -inherit {host} {command}");
        format!("{}; {}", task("node1", 6445), task("node2", 6446))
    }

    pub fn end_job(&self, name: &str) {
        self.user(&format!("touch {name}.end")).ok();
    }

    /// "free held ...", as seen among the lab's processes.
    pub fn states(&self) -> String {
        let status = self.root("gpu-check status --json").json();
        status["gpus"]
            .as_array()
            .unwrap()
            .iter()
            .map(|gpu| gpu["state"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[track_caller]
    pub fn wait_until_all_free(&self) {
        eventually("every GPU is free", || self.states().split(' ').all(|state| state == "free"));
    }

    #[track_caller]
    pub fn assert_no_queue_in_error(&self) {
        self.root("qstat -f -explain E").ok().lacks("QERROR");
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "tail -n 5 lab.log; grep -hE '[|][EWC][|]|error' lab/execd/*/messages lab/qmaster/messages lab/slurm*.log | grep -vE 'pmix|seqnum|not defined|state (save )?file|hwloc|socket dir' | tail -n 8; gpu-check history -n 6";
            eprintln!("{}", self.node.shell(logs).out);
        }
        let _ = self.lab.kill();
        let _ = self.lab.wait();
    }
}

/// A script that prints the minors of the GPU device files that it may open, as `OPENS=1,3`.
/// With no driver behind them, those fail with another error than the fence's.
pub const LIST_OPENABLE: &str = r#"echo OPENS=$(for file in /dev/nvidia[0-9]*; do (: <$file) 2>&1 | grep -q 'not permitted' || echo ${file#/dev/nvidia}; done | paste -sd , -)"#;
