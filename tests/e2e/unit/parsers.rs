//! Properties of the request parsers, and seeded fuzzing of them. `FUZZ_ROUNDS` makes that longer.

use gpu_hooks::{
    model::{
        config::Config,
        reading::Mode,
        request::{Count, Model, Size},
    },
    os::system::same_host,
    scheduler::{
        pbs,
        sge::request::{HostShare, Submission},
        slurm, torque,
    },
};
use proptest::{prelude::*, test_runner::RngSeed};

type ModeWord = Option<(&'static str, Mode)>;

fn mode_word() -> impl Strategy<Value = ModeWord> {
    let words = [
        ("shared", Mode::Shared),
        ("Default", Mode::Shared),
        ("EXCLUSIVE", Mode::ExclusiveProcess),
        ("exclusive_thread", Mode::ExclusiveProcess),
        ("exclusive_process", Mode::ExclusiveProcess),
    ];
    prop::option::of(prop::sample::select(words.to_vec()))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn torque_takes_the_last_mode_that_follows_a_gpu_count(
        specs in prop::collection::vec((mode_word(), prop::option::of((1..9usize, mode_word(), any::<bool>()))), 1..5),
    ) {
        let spec = |(property, gpus): &(ModeWord, Option<(usize, ModeWord, bool)>)| {
            let gpus = gpus.map(|(count, mode, reseterr)| format!("gpus={count}:{}:{}", mode.map_or("fast", |it| it.0), if reseterr { "ResetErr" } else { "mics=1" }));
            format!("node-gpu1:ppn=2:{}:{}", property.map_or("ib", |it| it.0), gpus.unwrap_or_default())
        };
        let nodes = specs.iter().map(spec).collect::<Vec<_>>().join("+");
        let asked = torque::request::parse(&format!("nodes={nodes},walltime=01:00:00,neednodes={nodes}")).unwrap();
        let with_gpus = || specs.iter().filter_map(|(_, gpus)| *gpus);
        prop_assert_eq!(asked.gpus, with_gpus().map(|it| it.0).max().unwrap_or(0));
        prop_assert_eq!(asked.mode, with_gpus().filter_map(|it| it.1).next_back().map(|it| it.1));
        prop_assert_eq!(asked.reseterr, with_gpus().any(|it| it.2));
    }

    #[test]
    fn pbs_sums_this_hosts_chunks_and_no_others(chunks in prop::collection::vec((prop::sample::select(vec!["n1", "N1.example", "n10", "n"]), 0..5usize), 1..9)) {
        let text = chunks.iter().map(|(name, gpus)| format!("({name}-numa0:ngpus={gpus}:mem=1kb+other:ncpus=1)")).collect::<Vec<_>>().join("+");
        let hosts = chunks.iter().map(|(name, _)| format!("{name}:15002/0*2")).collect::<Vec<_>>().join("+");
        let own = chunks.iter().filter(|(name, _)| !["n10", "n"].contains(name)).map(|(_, gpus)| *gpus).reduce(|a, b| a + b);
        let counted = pbs::amounts_on(|name| same_host(name, "n1"), &hosts, &text).map(|amounts| Config::default().request(&amounts, 1).unwrap().gpus);
        prop_assert_eq!(counted, own.map(Count::Exactly));
    }
}

const SEEDS: [&str; 7] = [
    "nodes=a:ppn=1:gpus=1:reseterr:exclusive_process+2:gpus=2#shared,gres=gpus:2%x,neednodes=a",
    "node-gpu/0+node-gpu/1-3\nnode-gpu7\nnode-gpuGPU-0a",
    "(n1:ncpus=1:ngpus=1)+(n1[0]:ngpus=1+n2:gpu_mode=shared)",
    "gpu:big:2(IDX:0,2-3),gpu:small:0(IDX:),nic:1(CNT:1),shard:1(0/2,1/2)",
    "<a><djob_info><e><JB_owner>u</JB_owner><JB_hard_resource_list><q><CE_name>gpu</CE_name><CE_doubleval>2.0</CE_doubleval><CE_consumable>1</CE_consumable></q></JB_hard_resource_list></e></djob_info></a>",
    "exclude = [\"0000:3b:00.0\"]\n[resources.k]\ngpus = \"slots\"\nmin_memory = \"1.5 GiB\"\nmodel = \"A100\"",
    "[a100*2&p2p] gpu_mode=shared 0,1,MIG-ab 16GB",
];

#[test]
fn no_parser_panics_or_lets_an_absurd_count_through() {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(20_000, |rounds| rounds.parse().unwrap());
    let splices = [
        "",
        "99999999999999999999",
        "4000000000",
        "-1",
        "1e9",
        "nan",
        "é",
        "\u{feff}",
        "\0",
        "[",
        "]",
        "-",
        "=",
        ":",
        "+",
        ",",
        "#",
        "<",
        "\n",
        "gpus=",
    ];
    let place = HostShare {
        host: "n1".to_owned(),
        task: 1,
        slots: Some(3),
        is_first_host: true,
        hosts: Vec::new(),
    };
    let (config, mut random, mut accepted) = (Config::default(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..rounds {
        let mut text: Vec<char> = random.choice(SEEDS).unwrap().chars().collect();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..=text.len());
            text.splice(
                at..text.len().min(at + random.usize(..4)),
                random.choice(splices).unwrap().chars(),
            );
        }
        let text: String = text.into_iter().collect();
        let _ =
            (Config::parse(&text), torque::request::assigned(&text), slurm::parse_gres_used(&text));
        let _ = (text.parse::<Size>(), text.parse::<Model>(), text.parse::<Count>());
        let lists = [
            torque::request::parse(&text).ok().map(|asked| asked.amounts),
            pbs::amounts_on(|_| true, "a+b+c", &text),
            Some(slurm::amounts(&text, &text)),
        ];
        let from_sge = Submission::parse(&text, &place, &|_| Ok(String::new()))
            .ok()
            .and_then(|it| it.request(&config).ok())
            .map(|(request, _)| request);
        for request in lists
            .iter()
            .flatten()
            .filter_map(|amounts| config.request(amounts, 3).ok())
            .chain(from_sge)
        {
            assert!(matches!(request.gpus, Count::Exactly(..=1024) | Count::All), "{text:?}");
            accepted += usize::from(!request.wants_no_gpu());
        }
    }
    assert!(accepted > rounds / 20, "the inputs are too broken to reach anything");
}

#[test]
fn a_huge_request_is_refused_and_a_large_one_is_read() {
    let specs = |count| format!("nodes={}1:gpus=2", "host:ppn=4:gpus=1:shared+".repeat(count));
    assert_eq!(torque::request::parse(&specs(40_000)).unwrap().gpus, 2);
    assert!(torque::request::parse(&specs(50_000)).unwrap_err().contains("longer than 1 MiB"));
    assert_eq!(
        pbs::amounts_on(
            |name| name == "n1",
            &("other/0+".repeat(200_000) + "n1/0"),
            &format!("{}(n1:ngpus=3)", "(other:ngpus=8)+".repeat(200_000))
        )
        .unwrap()[0]
            .on_host,
        Some(3.0)
    );
}
