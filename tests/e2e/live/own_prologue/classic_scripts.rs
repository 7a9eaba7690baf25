//! The checks that the prologues of Torque and PBS have in common.

use super::*;
use crate::harness::eventually;

pub struct Site {
    pub cluster: Cluster,
    pub heading: &'static str,
    pub mom_priv: &'static str,
    /// The options of qsub for one GPU on node1.
    pub one_gpu: &'static str,
    pub array_option: &'static str,
}

impl Site {
    pub(super) fn install_scripts(&self, shell: Shell, prologue: &str, epilogue: &str) {
        for (name, line) in [("prologue", prologue), ("epilogue", epilogue)] {
            write_site_script(&self.cluster, shell, &format!("{}/{name}", self.mom_priv), line);
        }
    }

    pub(super) fn install_documented_lines(&self, shell: Shell) {
        let [prologue, epilogue] =
            ["prologue", "epilogue"].map(|label| get_documented_line(self.heading, shell, label));
        self.install_scripts(shell, &prologue, &epilogue);
        for (shell, path) in [(Shell::Sh, "profile.d/gpu.sh"), (Shell::Csh, "csh/login.d/gpu.csh")]
        {
            let line = get_documented_line(self.heading, shell, "profile");
            self.cluster.node.write("draft", &(relocate_programs(&self.cluster, &line) + "\n"));
            self.cluster.root(&format!("install -D -m 644 draft /etc/{path}")).ok();
        }
    }

    /// Runs an array of two tasks, which overlap.
    #[track_caller]
    pub(super) fn assert_tasks_get_distinct_gpus(&self, shell: Shell) {
        let cluster = &self.cluster;
        let body = format!(
            "cd; {} >>array.out; gpu-check >>array.out; echo >>started
                 until [ $(wc -l <started) = 2 ]; do sleep 0.1; done",
            cluster.probe()
        );
        let job = cluster.job("task.sh", &body);
        let login_shell = match shell {
            Shell::Sh => "/bin/bash",
            Shell::Csh => "/bin/tcsh",
        };
        let Self { one_gpu, array_option, .. } = self;
        let run = cluster.user(&format!(
                "rm -f array.*; : >started
                 echo {job} | qsub -S {login_shell} -j oe -o array.log {one_gpu} {array_option} 1-2 &&
                 until [ $(wc -l <started) = 2 ]; do sleep 0.1; done; cat array.out"
            ));
        let gpus = list_fenced_gpus(cluster, &run.clone().ok());
        assert!(gpus.len() == 2 && gpus[0] != gpus[1], "{}", run.text());
        assert_eq!(run.text().matches("1 GPU, fenced").count(), 2, "{}", run.text());
        cluster.wait_until_all_free();
        cluster.user("cat array.log*").lacks("GPU_HOOKS");
    }

    #[track_caller]
    pub fn assert_job_waits_for_busy_node(&self) {
        let cluster = &self.cluster;
        cluster.root("gpu-prolog --job admin --gpus all").ok();
        let earlier_count = count_events(cluster, "busy");
        let id = cluster.submit("waiting", self.one_gpu, &cluster.probe());
        eventually("it is rejected twice", || count_events(cluster, "busy") >= earlier_count + 2);
        cluster.user("test ! -e waiting.out").ok();
        cluster.root("gpu-epilog --job admin").ok();
        cluster.wait_for_end(&id);
        assert_eq!(list_fenced_gpus(cluster, &cluster.user("cat waiting.out")).len(), 1);
    }

    pub(super) fn check_documented_lines(&self, shell: Shell) {
        self.install_documented_lines(shell);
        self.assert_tasks_get_distinct_gpus(shell);
        self.assert_job_waits_for_busy_node();
    }

    /// `subcommand` is the scheduler's name on the command line.
    pub fn check_other_forms(&self, subcommand: &str) {
        self.install_documented_lines(Shell::Sh);
        let by_name = format!("/usr/bin/gpu-epilog {subcommand}");
        for (shell, job) in [(Shell::Sh, "\"$1\""), (Shell::Csh, "$1:q")] {
            let options = format!("--job {job} --gpus 1");
            let by_id = format!("/usr/bin/gpu-epilog --job {job}");
            self.install_scripts(shell, &shell.list_eval_forms(&options)[1], &by_name);
            self.assert_tasks_get_distinct_gpus(shell);
            self.install_scripts(shell, &shell.list_eval_forms(subcommand)[0], &by_id);
            self.assert_tasks_get_distinct_gpus(shell);
        }
        // Without `noglob`, csh expands the brackets in an array task's id.
        let with_arguments = &Shell::Csh.list_eval_forms(&format!("{subcommand} $argv:q"))[0];
        self.install_scripts(Shell::Csh, &format!("set noglob\n{with_arguments}"), &by_name);
        self.assert_tasks_get_distinct_gpus(Shell::Csh);
        self.assert_job_waits_for_busy_node();

        let [prologue, epilogue] = ["prolog --gpus 1", "epilog"]
            .map(|call| format!("exec /usr/bin/gpu-{call} --job \"$1\""));
        self.install_scripts(Shell::Sh, &prologue, &epilogue);
        self.assert_tasks_get_distinct_gpus(Shell::Sh);
    }

    pub fn check_ignored_exit_code(&self, subcommand: &str) {
        let cluster = &self.cluster;
        self.install_documented_lines(Shell::Csh);
        self.install_scripts(Shell::Csh, &format!("/usr/bin/gpu-prolog {subcommand}"), "");
        cluster.root("gpu-prolog --job admin --gpus all").ok();
        let job = cluster.job("rejected.sh", "touch ~/ran");
        for login_shell in ["/bin/bash", "/bin/tcsh"] {
            let qsub = format!("echo {job} | qsub -S {login_shell} -j oe -o log {}", self.one_gpu);
            cluster.wait_for_end(cluster.user(&qsub).ok().out.trim());
            cluster.user("test ! -e ran").ok();
        }
        cluster.root("rm /etc/profile.d/gpu.sh").ok();
        let run = cluster.run_job(self.one_gpu, &cluster.probe());
        assert_eq!(cluster.fenced_cards(&run), [[0; 0]]);
    }
}
