//! How CUDA reads its two variables, written from the CUDA Programming Guide and the MIG guide.
//! It shares no code with the product's numbering, so that tests can check one against the other.

pub struct Card {
    pub bus: u8,
    pub uuid: String,
    /// Cards of one model have one speed.
    pub speed: u64,
    /// In MIG mode: the instances that the process can reach.
    pub instances: Option<Vec<String>>,
}

/// The UUIDs that a process sees, by ordinal. `cards` are those that it can open and that work.
pub fn visible(mut cards: Vec<Card>, list: Option<&str>, order: Option<&str>) -> Vec<String> {
    match order {
        Some("PCI_BUS_ID") => cards.sort_by_key(|card| card.bus),
        // The guide promises no order among equals, so take an awkward one.
        _ => cards.sort_by_key(|card| std::cmp::Reverse((card.speed, card.bus))),
    }
    // A number reaches only the first instance of a MIG card.
    let by_number = |card: &Card| {
        card.instances.as_ref().map_or(Some(card.uuid.clone()), |all| all.first().cloned())
    };
    let Some(list) = list else {
        return cards.iter().filter_map(by_number).collect();
    };
    let mut seen = Vec::new();
    for entry in list.split(',') {
        let named = if entry.starts_with("GPU-") || entry.starts_with("MIG-") {
            let all = cards
                .iter()
                .flat_map(|card| card.instances.clone().unwrap_or(vec![card.uuid.clone()]));
            let matches: Vec<String> = all.filter(|uuid| uuid.starts_with(entry)).collect();
            matches.first().filter(|_| matches.len() == 1).cloned()
        } else {
            let digits: String = entry.trim().chars().take_while(char::is_ascii_digit).collect();
            digits.parse().ok().and_then(|number: usize| by_number(cards.get(number)?))
        };
        match named {
            None => break,
            Some(uuid) if seen.contains(&uuid) => return Vec::new(),
            Some(uuid) => seen.push(uuid),
        }
    }
    seen
}
