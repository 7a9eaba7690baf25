//! Which GPUs a job gets.

use gpu_hooks::{driver::built_in, model::index_set::IndexSet, os::affinity};

use crate::harness::{Node, built_in, topology};

#[test]
fn the_set_is_as_well_linked_as_brute_force_can_find() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..150 {
        let size = if round < 5 { 16 } else { random.usize(2..=12) };
        let node = topology::random_node(&mut random, size);
        let taken: Vec<usize> = (0..size).filter(|_| round > 0 && random.u8(..5) == 0).collect();
        let count = if round == 0 { 8 } else { random.usize(1..=size) };
        let chosen = topology::choose(&node, &taken, count);
        assert!(chosen.iter().flatten().all(|at| !taken.contains(at)));
        assert_eq!(
            chosen.map(|set| topology::quality(&node, &set)),
            topology::best_quality(&node, &taken, count),
            "round {round}"
        );
    }
}

#[test]
fn a_large_node_gets_whole_sets_of_every_size() {
    let node = topology::random_node(&mut fastrand::Rng::with_seed(2), 64);
    for count in [1, 2, 3, 17, 61, 62] {
        let mut chosen = topology::choose(&node, &[5, 9], count).unwrap();
        chosen.dedup();
        assert!(chosen.len() == count && !chosen.contains(&5) && !chosen.contains(&9));
    }
    assert_eq!(topology::choose(&node, &[5, 9], 63), None);
}

#[test]
fn single_gpu_jobs_fill_broken_pairs_first() {
    let node = Node::named("nvlink-pairs");
    for job in 0..6 {
        assert_eq!(node.grant(&format!("j{job}"), "1"), [job]);
    }
    [0, 1, 5].iter().for_each(|job| drop(node.epilog(&format!("j{job}")).ok()));
    assert_eq!(node.grant("single", "1"), [5]);
    assert_eq!(node.grant("pair", "2"), [0, 1]);
    assert_eq!(node.grant("last", "2"), [6, 7]);
}

#[test]
fn a_desktops_card_is_usable_and_comes_last() {
    let node = Node::named("titan-x-2");
    node.prolog("--job a --gpus 1 --dry-run").says("a card that drives a display comes last");
    assert_eq!([node.grant("a", "1"), node.grant("b", "1")], [[1], [0]]);
    node.check("status").ok();
}

#[test]
fn the_socket_of_the_jobs_cores_comes_first() {
    let node = Node::named("nvlink-pairs");
    let elsewhere: IndexSet = "1020-1023".parse().unwrap();
    node.edit(|file| {
        (0..8).for_each(|at| {
            file.cards[at].cpus = if at < 4 { elsewhere.clone() } else { affinity::cores(0) }
        })
    });
    node.prolog("--job a --gpus 2 --dry-run").says("are on that socket");
    assert_eq!(node.grant("a", "2"), [4, 5]);
    assert_eq!(node.grant("b", "4"), [0, 1, 2, 3]);
}

#[test]
fn model_memory_and_peer_access_narrow_the_choice() {
    let node = Node::named("m2070-3");
    node.edit(|file| {
        (file.cards[0].model, file.cards[0].memory_mib) =
            ("NVIDIA A100-SXM4-80GB".to_owned(), Some(81559));
        (file.cards[1].model, file.cards[1].memory_mib) = ("NVIDIA A10".to_owned(), Some(23028));
    });
    let would = |arguments: &str| node.grant("a", &format!("{arguments} --dry-run"));
    assert_eq!(
        [would("1 --model a10"), would("1 --model A-100"), would("all --model m2070")],
        [[1], [0], [2]]
    );
    assert_eq!(
        [would("1 --min-memory 80gb"), would("all --min-memory 20000MiB")],
        [vec![0], vec![0, 1]]
    );
    node.prolog("--job a --gpus 1 --min-memory 81G").exits(65);
    node.prolog("--job a --gpus 3 --p2p").denied(65, "not that many with peer access");
    node.grant("a", "1 --model A10");
    node.prolog("--job b --gpus 2 --p2p").denied(75, "with peer access, 2 are free");
    assert_eq!(node.grant("b", "2"), [0, 2]);
}

#[test]
fn each_mig_instance_is_a_gpu_and_its_parent_never_is() {
    let node = Node::named("a100-mig");
    let instances = node.file().cards[0].mig.clone().unwrap();
    assert_eq!(node.prolog("--job small --gpus 1").devices(), instances[2].uuid.as_str());
    assert_eq!(
        node.prolog("--job big --gpus 1 --model 3g.40gb").devices(),
        instances[0].uuid.as_str()
    );
    assert_eq!(node.states(), "held free held free");
    node.prolog("--job a --gpus 1 --min-memory 60G").exits(65);
    node.prolog("--job a --gpus 1 --mode exclusive_process")
        .denied(65, "the mode of a MIG instance can't be changed");

    let node = Node::new(built_in::mig(1, &[]));
    node.prolog("--job a --gpus 1").denied(65, "no GPU to give (1 excluded)");
    assert_eq!(node.states(), "excluded");
}

#[test]
fn a_job_gets_cards_of_one_model_where_links_allow() {
    let mut file = built_in::nvswitch(4);
    let other = &built_in("k20c-2").cards[0];
    [0, 2].iter().for_each(|at| file.cards[*at].model = other.model.clone());
    assert_eq!(Node::new(file).grant("a", "2"), [0, 2]);
}
