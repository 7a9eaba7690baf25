//! The binaries under fire, judged by an oracle that knows only what jobs were told and what the
//! fake driver saw. `TORTURE_OPERATIONS`, `TORTURE_JOBS` and `TORTURE_SEED` make it longer or other.

mod oracle;
mod sabotage;
mod storm;

use gpu_hooks::model::reading::Mode;

use self::{sabotage::Sabotage, storm::Storm};
use crate::harness::{Node, get_numeric_setting};

#[test]
#[ignore = "needs root"]
fn the_promises_hold_under_fire() {
    let broken = Storm::new(get_numeric_setting("TORTURE_SEED", 1), Sabotage::None)
        .run(get_numeric_setting("TORTURE_OPERATIONS", 1200));
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
#[ignore = "needs root"]
fn the_oracle_notices_a_missing_lock() {
    let broken = Storm::new(1, Sabotage::NoLock).run(20_000);
    // Which promise goes first is a race: two owners, a lost grant or a torn file.
    assert!(!broken.is_empty());
}

#[test]
#[ignore = "needs root"]
fn the_oracle_notices_a_skipped_restore() {
    let broken = Storm::new(1, Sabotage::NoRestore).run(2000);
    assert!(broken.iter().any(|what| what.starts_with("mode left changed")), "{broken:#?}");
}

#[test]
#[ignore = "needs root"]
fn the_oracle_notices_a_card_that_waits_for_no_reason() {
    let broken = Storm::new(1, Sabotage::NoReturn).run(80);
    assert!(broken.iter().any(|what| what.starts_with("no needless admin")), "{broken:#?}");
}

#[test]
fn a_hook_that_is_killed_between_any_two_effects_is_put_right_by_the_next() {
    let node = Node::named("m2070-3");
    let bystander = node.grant("bystander", "1");
    for (program, arguments) in
        [("gpu-prolog", "--job a --gpus 2 --mode exclusive_process"), ("gpu-epilog", "--job a")]
    {
        let mut kills = 0;
        loop {
            let owner = node.sleeper();
            let pid = format!(" --pid {}", owner.pid());
            if program == "gpu-epilog" {
                node.grant("a", &format!("2 --mode exclusive_process{pid}"));
            }
            let arguments = arguments.to_owned() + if program == "gpu-prolog" { &pid } else { "" };
            let was_killed =
                sabotage::kill_after_effects(&mut node.binary(program, &arguments), kills);
            drop(owner);
            assert!(!node.grant("next", "2").contains(&bystander[0]), "{program}, kill {kills}");
            assert_eq!(
                [1, 2].map(|card| node.reading(card).mode),
                [Some(Mode::Shared); 2],
                "{program}, kill {kills}"
            );
            node.epilog("next").ok();
            if !was_killed {
                break;
            }
            kills += 1;
        }
        assert!(kills > 15, "{program} made only {kills} changes");
    }
}
