//! How good and how quick the choice of GPUs is.

use gpu_hooks::{driver::built_in, model::inventory::Inventory};

use crate::{
    harness::{built_in, topology::*},
    timing::*,
};

pub fn run() {
    let mut random = fastrand::Rng::with_seed(1);
    let is_best = |_: &usize| {
        let size = random.usize(2..=16);
        let (node, count) = (random_node(&mut random, size), random.usize(1..=size));
        choose(&node, &[], count).map(|set| quality(&node, &set)) == best_quality(&node, &[], count)
    };
    println!(
        "As good as brute force on {} of 2000 random nodes of 2 to 16 GPUs.\n",
        (0..2000).filter(is_best).count()
    );

    header(&["Node", "GPUs asked for", "Slowest median, ms"]);
    let nodes = [
        ("16 on NVSwitch", inventory(built_in::nvswitch(16))),
        ("16, random links", random_node(&mut random, 16)),
        ("64 on NVSwitch", inventory(built_in::nvswitch(64))),
        ("64, random links", random_node(&mut random, 64)),
        ("112 MIG instances", inventory(built_in::mig(16, &[("1g.10gb", 9728, 7); 7]))),
    ];
    for (name, node) in &nodes {
        let time = |count| {
            (
                percentile(
                    (0..21)
                        .map(|_| milliseconds(|| drop(choose(node, &[], count).unwrap())))
                        .collect(),
                    50,
                ),
                count,
            )
        };
        let (slowest, count) =
            (1..=node.gpus().len()).map(time).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        row(name, [count.to_string(), format!("{slowest:.2}")]);
    }

    for load in [60, 90] {
        println!(
            "\nMulti-GPU jobs that got a set as good as the empty node's best, at {load}% offered load:\n"
        );
        header(&["Node", "gpu-hooks", "First fit", "Random"]);
        for name in ["pcie-8", "nvlink-pairs", "dgx-1"] {
            let node = inventory(built_in(name));
            let free =
                |taken: &[usize]| (0..8).filter(|at| !taken.contains(at)).collect::<Vec<_>>();
            let shares = [
                replay(&node, load, |taken, count| choose(&node, taken, count).unwrap()),
                replay(&node, load, |taken, count| free(taken)[..count].to_vec()),
                replay(&node, load, |taken, count| random.choose_multiple(free(taken), count)),
            ];
            row(name, shares.map(|share| format!("{share:.1}%")));
        }
    }
}

/// 20,000 jobs of 1, 2 and 4 GPUs in the ratio 5:3:2, with exponential arrivals and run times. As
/// under a scheduler that only counts, each starts in turn once enough GPUs are free.
fn replay(
    node: &Inventory,
    load_percent: u32,
    mut policy: impl FnMut(&[usize], usize) -> Vec<usize>,
) -> f64 {
    let mut random = fastrand::Rng::with_seed(7);
    let ideal = [1, 2, 3, 4].map(|count| best_quality(node, &[], count).unwrap());
    let (mut running, mut arrival, mut now): (Vec<(f64, Vec<usize>)>, f64, f64) =
        (Vec::new(), 0.0, 0.0);
    let (mut hits, mut jobs) = (0, 0);
    for _ in 0..20_000 {
        let count = random.choice([1, 1, 1, 1, 1, 2, 2, 2, 4, 4]).unwrap();
        arrival -= (1.0 - random.f64()).ln() * 1.9 / (8.0 * f64::from(load_percent) / 100.0);
        now = now.max(arrival);
        let taken = loop {
            running.retain(|(end, _)| *end > now);
            let taken: Vec<usize> = running.iter().flat_map(|(_, set)| set.clone()).collect();
            if taken.len() + count <= 8 {
                break taken;
            }
            now = running.iter().map(|(end, _)| *end).fold(f64::MAX, f64::min);
        };
        let set = policy(&taken, count);
        if count > 1 {
            jobs += 1;
            hits += u32::from(quality(node, &set) == ideal[count - 1]);
        }
        running.push((now - (1.0 - random.f64()).ln(), set));
    }
    f64::from(hits) * 100.0 / f64::from(jobs)
}
