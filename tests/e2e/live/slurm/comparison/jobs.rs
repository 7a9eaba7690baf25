//! Seeded jobs for a site. Each task runs `./probe`.

use fastrand::Rng;

use super::site::Site;

/// Commands that each submit one job. Another job holds `taken` of the first node's GPUs.
pub fn generate(random: &mut Rng, site: &Site, taken: usize) -> Vec<String> {
    let mut kinds: Vec<fn(&mut Jobs) -> String> =
        vec![batch, srun, salloc, bound_tasks, array, without_gpu, own_environment];
    random.shuffle(&mut kinds);
    kinds.truncate(4);
    if site.shared.is_some() {
        kinds.push(shared);
    }
    if site.counts.iter().filter(|(_, count)| *count > taken).count() > 1 {
        kinds.push(several_types);
    }
    if site.slurm.nodes == 2 {
        kinds.extend([heterogeneous, two_nodes]);
    }
    if taken == 0 {
        kinds.push(whole_node);
    }
    kinds.push(all_that_is_left);
    let mut jobs = Jobs { random, site, taken };
    kinds.iter().map(|kind| kind(&mut jobs)).collect()
}

struct Jobs<'a> {
    random: &'a mut Rng,
    site: &'a Site,
    taken: usize,
}

impl Jobs<'_> {
    fn count(&mut self) -> usize {
        self.random.usize(1..=self.site.total() - self.taken)
    }

    /// Such as `gpu:2` or `gpu:big:1`.
    fn gres(&mut self) -> String {
        match self.random.choice(&self.site.counts).unwrap() {
            (Some(kind), count) if *count > self.taken && self.random.bool() => {
                format!("gpu:{kind}:{}", self.random.usize(1..=count - self.taken))
            }
            _ => format!("gpu:{}", self.count()),
        }
    }
}

fn batch(jobs: &mut Jobs) -> String {
    let one = "srun -n1 --exact --gres=gpu:1 ./probe";
    let steps = format!("./probe; srun -n1 ./probe; srun -n1 --gres=none ./probe; {one}");
    let count = jobs.count();
    format!("env JOB_HAS={count} sbatch -N1 -n2 --gres=gpu:{count} --wrap '{steps}'")
}

fn srun(jobs: &mut Jobs) -> String {
    format!("srun --gres={} ./probe", jobs.gres())
}

fn salloc(jobs: &mut Jobs) -> String {
    let gres = jobs.gres();
    let (count, steps) =
        (gres.rsplit(':').next().unwrap(), "srun ./probe; srun --gres=none ./probe");
    format!("env JOB_HAS={count} salloc -N1 -n2 --gres={gres} sh -c '{steps}'")
}

fn bound_tasks(jobs: &mut Jobs) -> String {
    let count = jobs.count();
    let binding = match jobs.random.u8(..3) {
        0 => "--gpus-per-task=1".to_owned(),
        1 => format!("--gres=gpu:{count} --gpu-bind=per_task:1"),
        _ => format!("--gres=gpu:{count} --gpu-bind=single:1"),
    };
    format!("srun -N1 -n{count} {binding} ./probe")
}

fn array(_: &mut Jobs) -> String {
    "sbatch --array=1-3 --gres=gpu:1 --wrap ./probe".to_owned()
}

fn without_gpu(_: &mut Jobs) -> String {
    "sbatch --wrap './probe; srun ./probe'".to_owned()
}

fn own_environment(jobs: &mut Jobs) -> String {
    let before = [
        "CUDA_DEVICE_ORDER=FASTEST_FIRST",
        "SLURM_STEP_GPUS=0 GPU_HOOKS_JOB=1",
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
    ];
    let before = jobs.random.choice(before).unwrap();
    format!("env {before} sbatch --gres={} --wrap ./probe", jobs.gres())
}

fn shared(jobs: &mut Jobs) -> String {
    let gres = if jobs.site.shared == Some("mps") { "mps:40" } else { "shard:2" };
    format!("sbatch --array=1-3 --gres={gres} --wrap './probe; srun ./probe'")
}

fn several_types(jobs: &mut Jobs) -> String {
    let kinds = jobs.site.counts.iter().filter(|(_, count)| *count > jobs.taken);
    let gres: Vec<String> =
        kinds.map(|(kind, _)| format!("gpu:{}:1", kind.as_ref().unwrap())).collect();
    format!("sbatch --gres={} --wrap './probe; srun ./probe'", gres.join(","))
}

fn heterogeneous(jobs: &mut Jobs) -> String {
    let (first, second) = (jobs.gres(), jobs.gres());
    let (first, second) = (format!("-w node1 --gres={first}"), format!("-w node2 --gres={second}"));
    match jobs.random.u8(..3) {
        0 => format!("srun {first} ./probe : {second} ./probe"),
        1 => format!("salloc {first} : {second} srun ./probe : ./probe"),
        _ => format!("sbatch {second} : {first} --wrap './probe; srun ./probe : ./probe'"),
    }
}

fn two_nodes(jobs: &mut Jobs) -> String {
    format!("sbatch -N2 --gres={} --wrap './probe; srun ./probe'", jobs.gres())
}

fn all_that_is_left(jobs: &mut Jobs) -> String {
    format!("sbatch -w node1 --gres=gpu:{} --wrap ./probe", jobs.site.total() - jobs.taken)
}

fn whole_node(_: &mut Jobs) -> String {
    "env WHOLE_NODE=1 sbatch -N1 --exclusive --wrap './probe; srun -n1 ./probe'".to_owned()
}
