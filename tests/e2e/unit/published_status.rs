//! The encoding of the status that a node publishes through its scheduler.

use gpu_hooks::model::bulletin::{Bulletin, Cards, TurnedAway};
use proptest::prelude::*;

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_bulletin_is_one_plain_word_that_keeps_its_text(text in "(?s).{0,20}", limit in 400..900_usize) {
        let bulletin = Bulletin {
            cards: vec![Cards { model: "A 100".into(), count: 2, minors: vec![3, 1], cores: "0-3,8".into() }],
            out: 1,
            troubles: vec![text.clone()],
            turned_away: vec![TurnedAway { job: "19[1].head".into(), reason: text }],
            ..Bulletin::default()
        };
        let word = bulletin.to_text(900);
        prop_assert!(word.bytes().all(|b| b.is_ascii_alphanumeric() || b"/~%_.-".contains(&b)));
        prop_assert_eq!(Bulletin::found_in(&format!("a=b,{word},c")), Some(bulletin.clone()));

        let crowded = Bulletin { troubles: vec!["x".repeat(500); 64], ..bulletin };
        let word = crowded.to_text(limit);
        let read = Bulletin::found_in(&word).unwrap();
        prop_assert!(word.len() <= limit && read.total() == 2);
        prop_assert!(read.troubles.last().unwrap().contains("more"));
    }
}
