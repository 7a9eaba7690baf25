//! Asking the driver for every card and the paths between them.

use super::{Path, session::Session};
use crate::model::{
    ids::NvmlIndex,
    index_set::IndexSet,
    inventory::{Card, Inventory},
    link::{Link, LinkRow},
    node_file::MAX_CARDS,
    reading::Failure,
};

/// `old` names the cards that have failed to answer before. While the driver's list is unchanged
/// they are not asked again, since each may cost a whole budget.
pub fn discover(
    session: &mut Session,
    boot: &str,
    old: Option<&Inventory>,
) -> Result<Inventory, Failure> {
    let info = session.info()?;
    let same_list = |old: &&Inventory| {
        old.boot == boot && old.counted == info.cards && old.driver_version == info.driver_version
    };
    let mut unresponsive = old.filter(same_list).map_or(Vec::new(), |old| old.unresponsive.clone());
    let mut unanswered = Vec::new();
    let mut cards: Vec<Card> = Vec::new();
    for index in (0..info.cards.min(MAX_CARDS as u32)).map(NvmlIndex) {
        if unresponsive.contains(&index) {
            unanswered.push(index);
            continue;
        }
        match session.describe(index) {
            Ok(card) => cards.push(card),
            // Old drivers count the cards that a cgroup hides.
            Err(Failure::NoPermission) => {}
            Err(
                failure @ (Failure::NoDriver(_) | Failure::Stalled(_) | Failure::Interrupted(_)),
            ) => return Err(failure),
            Err(failure) => {
                unanswered.push(index);
                if matches!(failure, Failure::Unresponsive(_) | Failure::OffTheBus) {
                    unresponsive.push(index);
                }
            }
        }
    }
    cards.sort_by_key(|card| card.pci);
    connect(session, &mut cards)?;
    Ok(Inventory {
        boot: boot.to_owned(),
        driver_version: info.driver_version,
        counted: info.cards,
        unanswered,
        unresponsive,
        cards,
        ..Inventory::default()
    })
}

fn connect(session: &mut Session, cards: &mut [Card]) -> Result<(), Failure> {
    let mut paths = vec![vec![Path { link: Link::Unknown, peer: false }; cards.len()]; cards.len()];
    for a in 0..cards.len() {
        paths[a][a].link = Link::Itself;
        let row = match session.paths(&cards[a], cards[..a].iter().map(|card| card.pci).collect()) {
            Ok(row) => row,
            // Either end may be at fault, and asking on could hang on each row.
            Err(Failure::Unresponsive(_)) => break,
            Err(
                failure @ (Failure::NoDriver(_) | Failure::Stalled(_) | Failure::Interrupted(_)),
            ) => return Err(failure),
            Err(_) => continue,
        };
        for (b, mut path) in row.into_iter().enumerate().take(a) {
            if cards[a].nvswitch && cards[b].nvswitch {
                path.link = Link::NvLink(cards[a].nvlinks.min(cards[b].nvlinks));
            }
            (paths[a][b], paths[b][a]) = (path, path);
        }
    }
    for (card, row) in cards.iter_mut().zip(paths) {
        card.peers = IndexSet::from_iter(
            (0..).zip(&row).filter(|(_, path)| path.peer).map(|(index, _)| index),
        );
        card.links = LinkRow(row.iter().map(|path| path.link).collect());
    }
    Ok(())
}
