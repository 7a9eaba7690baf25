//! Observes all that the hooks could change on a healthy site. Two observations may differ only as
//! the table in docs/side-effects.md says.

use std::{collections::BTreeMap, fs};

use super::cluster::Cluster;

/// The shell commands that observe one scheduler. The records are printed as `NAME=VALUE` lines.
pub struct Scheduler {
    /// As the manual's table has it.
    name: &'static str,
    /// As `gpu-check setup` takes it.
    subcommand: &'static str,
    /// Runs `$script` as job `$name` on node1 with `$gpus` GPUs, if any, and prints its final record.
    /// Its output goes to `$name.out`, and its errors to `$error` or else the same file.
    run_job: &'static str,
    print_node: &'static str,
    /// Prints the names of the site's configuration files, after it has put the rest in `dump/`.
    list_configuration: &'static str,
    /// Fields whose values differ between any two runs. Only their presence is compared.
    volatile_names: &'static str,
}

pub const GRID_ENGINE: Scheduler = Scheduler {
    name: "Grid Engine",
    subcommand: "sge",
    run_job: r#"streams='-j y'; [ -z "$error" ] || streams="-e $error"
        id=$(qsub -terse -sync y -cwd -N $name -v $variables -l h=node1${gpus:+,gpu=$gpus} -o $name.out $streams $script | head -n 1)
        until qacct -j $id >/dev/null 2>&1; do sleep 0.2; done
        qacct -j $id | sed -E '1d; s/ +/=/'"#,
    print_node: r"qstat -F -q all.q@node1 | sed -n 's/^\t..://p'; qstat -f -q all.q@node1 | awk '/^all.q/ { print $3 $6 }' | sed 's/^/state=/'",
    list_configuration: "qconf -sc >dump/complexes; qconf -sq all.q >dump/queue; qconf -srqs >dump/quotas 2>&1
        qconf -sconf >dump/global; qconf -sconf node1 >dump/node1 2>&1; qconf -ssconf >dump/scheduler
        qconf -se node1 | sed '/^load_values/,/^processors/d' >dump/host; ls -d dump/*",
    volatile_names: "PATH JOB_ID JOB_SCRIPT SGE_JOB_SPOOL_DIR TMP TMPDIR jobnumber *_time ru_* cpu mem io iow maxvmem \
        *load_* mem_* swap_* virtual_*",
};

pub const SLURM: Scheduler = Scheduler {
    name: "Slurm",
    subcommand: "slurm",
    run_job: r#"id=$(sbatch --parsable -t 10 -J $name --export ALL,$variables -w node1 ${gpus:+--gres=gpu:$gpus} -o $name.out ${error:+-e $error} $script)
        while squeue --noheader | grep -q .; do sleep 0.1; done
        scontrol --oneliner show job $id | sed -E 's/ +([[:alpha:]:\/_]+=)/\n\1/g'
        echo "AccountingComments=$(sacct --allocations --noheader --parsable2 --format SystemComment,AdminComment 2>/dev/null | tr -d '|\n')""#,
    print_node: r"scontrol --oneliner show node node1 | sed -E 's/ +([[:alpha:]]+=)/\n\1/g'",
    list_configuration: "ls lab/*.conf",
    volatile_names: "SLURM_JOB*ID SLURM_TASK_PID SLURM_*_TIME JobId *Time LastSchedEval AllocNode:Sid Priority \
        Scheduler CPULoad FreeMem",
};

const MOM_VOLATILE_NAMES: &str = "_ Error_Path history_timestamp PBS_JOBID PBS_JOBCOOKIE PBS_NODEFILE PBS_GPUFILE PBS_MICFILE TMPDIR \
    *time session_id resources_used.cpu* resources_used.*mem comment";

pub const TORQUE: Scheduler = Scheduler {
    name: "Torque",
    subcommand: "torque",
    run_job: r#"streams='-j oe'; [ -z "$error" ] || streams="-e $error"
        id=$(qsub -d . -N $name -v $variables -l nodes=node1:ppn=1${gpus:+:gpus=$gpus} -o $name.out $streams $script)
        until qstat -f $id | grep -q 'job_state = C'; do sleep 0.2; done
        qstat -f -1 $id | sed -n 's/^ *\([^ ]*\) = /\1=/p'"#,
    print_node: r"pbsnodes node1 | sed -n 's/^ *\([^ ]*\) = /\1=/p' | grep -v status=; pbsnodes node1 | grep -o 'message=[^,]*'",
    list_configuration: "qmgr -c 'print server' | grep -v next_job_number >dump/server
        find dump /var/spool/torque/mom_priv /var/spool/torque/server_priv/nodes -maxdepth 1 ! -type d ! -name mom.lock",
    volatile_names: MOM_VOLATILE_NAMES,
};

pub const PBS: Scheduler = Scheduler {
    name: "PBS",
    subcommand: "pbs",
    run_job: r#"streams='-j oe'; [ -z "$error" ] || streams="-e $error"
        id=$(qsub -N $name -v $variables -l select=1:host=node1${gpus:+:ngpus=$gpus} -o $name.out $streams $script)
        until qstat -xf $id | grep -q 'job_state = F'; do sleep 0.2; done
        qstat -xfw $id | sed -n 's/^ *\([^ ]*\) = /\1=/p'"#,
    print_node: r"pbsnodes node1 | sed -n 's/^ *\([^ ]*\) = /\1=/p'",
    list_configuration: "qmgr -c 'print server' >dump/server; qmgr -c 'print hook' >dump/hooks; qmgr -c 'print node @default' >dump/nodes
        find dump /var/spool/pbs/mom_priv /var/spool/pbs/sched_priv/sched_config -maxdepth 1 ! -type d ! -name mom.lock",
    volatile_names: MOM_VOLATILE_NAMES,
};

/// A job's name, its count of GPUs, its error file if it has one, and its exit code.
const JOBS: [(&str, &str, &str, u8); 3] =
    [("joined", "1", "", 0), ("separate", "1", "separate.err", 3), ("cpu", "", "cpu.err", 0)];

/// Variables that the submitter passes, with names that a script of ours might use.
const USER_VARIABLES: &str = "site=London,exports=7,is_login=never";

/// The kind as in the manual's table, the name within that kind, and the job, GPU or host that has it.
type Key = (&'static str, String, String);

#[derive(Default)]
pub struct Observation(BTreeMap<Key, String>);

impl Observation {
    fn insert_fields<'a>(
        &mut self,
        kind: &'static str,
        subject: &str,
        fields: impl Iterator<Item = &'a str>,
    ) {
        let count_before = self.0.len();
        for (name, value) in fields.filter_map(|field| field.split_once('=')) {
            self.0.insert((kind, name.to_owned(), subject.to_owned()), value.trim_end().to_owned());
        }
        assert!(self.0.len() > count_before, "no {kind} was observed for {subject}");
    }
}

impl Scheduler {
    /// Applies both parts of `setup` on `host_count` hosts that have their own files. With
    /// `arguments` of `undo`, it removes them.
    pub fn run_setup(&self, cluster: &Cluster, host_count: u32, arguments: &str) {
        let get_command = |part| {
            format!(
                "set -o pipefail; gpu-check setup {} --{part} | sh -s {arguments}",
                self.subcommand
            )
        };
        cluster.root(&get_command("node")).ok();
        if host_count == 2 {
            cluster.root_on_node2(&get_command("node")).ok();
        }
        cluster.root(&get_command("cluster")).ok();
    }

    /// Runs jobs and an ssh login's shell on an idle cluster, and then reads the node and its driver.
    pub fn observe(&self, cluster: &Cluster) -> Observation {
        let mut observation = Observation::default();
        let directory = cluster.node.path("lab/home/user1/observed");
        cluster.user("rm -rf observed; mkdir observed").ok();
        for (name, gpus, error, exit_code) in JOBS {
            // The output is binary, and has no final newline.
            let body =
                format!(r"env -0 >~/{name}.environment; printf '\037\213{{}}'; exit {exit_code}");
            let script = cluster.node.script(&format!("lab/{name}.sh"), &body);
            let settings = format!(
                "name={name} gpus={gpus} error={error} script={script} variables={USER_VARIABLES}"
            );
            let record = cluster.user(&format!("cd observed; {settings}\n{}", self.run_job)).ok();
            observation.insert_fields("Job record", name, record.out.lines());
            let environment =
                cluster.user(&format!("cat {name}.environment && rm {name}.environment"));
            observation.insert_fields("Environment", name, environment.ok().out.split('\0'));
        }
        cluster.wait_until_all_free();

        let login =
            cluster.user("SSH_CONNECTION=ssh CUDA_VISIBLE_DEVICES=1 bash -lc 'env -0'").ok();
        observation.insert_fields("Login", "user1", login.out.split('\0'));
        observation.insert_fields(
            "Node record",
            "node1",
            cluster.root(self.print_node).out.lines(),
        );
        for (uuid, reading) in cluster.node.file().readings {
            for (name, value) in serde_json::to_value(reading).unwrap().as_object().unwrap() {
                observation.0.insert(("Driver", name.clone(), uuid.to_string()), value.to_string());
            }
        }
        for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
            let key = ("File", entry.file_name().display().to_string(), "a job".to_owned());
            observation.0.insert(key, fs::read(entry.path()).unwrap().escape_ascii().to_string());
        }
        observation
    }

    /// Reads the site's configuration files with their modes and owners, and the scheduler's settings.
    pub fn read_configuration(&self, cluster: &Cluster) -> Observation {
        let script = format!(
            "mkdir -p dump; for file in $({}; find /etc/profile.d /etc/csh/login.d -type f 2>/dev/null); do
                printf '%s=%s\\n' $file \"$(stat -c '%a %U' $file)\"; cat $file; printf '\\0'; done",
            self.list_configuration
        );
        let mut observation = Observation::default();
        let files = cluster.root(&script).ok().out;
        observation.insert_fields("After undo", "node1", files.split('\0'));
        observation
    }

    /// Returns one line for each difference that the manual does not allow.
    pub fn list_side_effects(&self, before: &Observation, after: &Observation) -> Vec<String> {
        let mut keys: Vec<&Key> = before.0.keys().chain(after.0.keys()).collect();
        keys.sort();
        keys.dedup();
        let describe_difference = |key: &Key| {
            let (kind, name, subject) = key;
            let (old, new) = (before.0.get(key), after.0.get(key));
            let is_volatile = self.volatile_names.split_whitespace().any(|it| is_match(it, name));
            let is_same = old == new || (is_volatile && old.is_some() && new.is_some());
            (!is_same && !self.is_allowed(kind, name))
                .then(|| format!("{kind} {name} of {subject}: {old:?} became {new:?}"))
        };
        keys.into_iter().filter_map(describe_difference).collect()
    }

    #[track_caller]
    pub fn assert_no_side_effects(&self, before: &Observation, after: &Observation) {
        let side_effects = self.list_side_effects(before, after);
        assert!(side_effects.is_empty(), "{}", side_effects.join("\n"));
    }

    fn is_allowed(&self, kind: &str, name: &str) -> bool {
        include_str!("../../docs/side-effects.md").lines().any(|row| {
            let [_, row_kind, schedulers, names, ..] =
                row.split('|').map(str::trim).collect::<Vec<_>>()[..]
            else {
                return false;
            };
            row_kind == kind
                && (schedulers == "All" || schedulers.contains(self.name))
                && names.split('`').skip(1).step_by(2).any(|pattern| is_match(pattern, name))
        })
    }
}

/// In `pattern`, `*` matches any text.
fn is_match(pattern: &str, name: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(prefix).is_some_and(|tail| {
        (0..=tail.len()).filter_map(|start| tail.get(start..)).any(|suffix| is_match(rest, suffix))
    })
}
