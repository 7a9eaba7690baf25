//! How two cards are connected, in the words of `nvidia-smi topo -m`.

use std::{fmt, str::FromStr};

use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::text::{joined, quoted};

/// Ordered from worst to best.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, SerializeDisplay, DeserializeFromStr,
)]
pub enum Link {
    Unknown,
    AcrossSockets,
    OneSocket,
    HostBridge,
    Switches,
    OneSwitch,
    OneBoard,
    NvLink(u8),
    Itself,
}

const CODES: [(Link, &str, &str); 8] = [
    (Link::Unknown, "?", "an unknown path"),
    (Link::AcrossSockets, "SYS", "the link between sockets"),
    (Link::OneSocket, "NODE", "one socket"),
    (Link::HostBridge, "PHB", "one PCIe host bridge"),
    (Link::Switches, "PXB", "several PCIe switches"),
    (Link::OneSwitch, "PIX", "one PCIe switch"),
    (Link::OneBoard, "PSB", "one board"),
    (Link::Itself, "X", "one card"),
];

impl Link {
    pub fn in_words(self) -> String {
        match CODES.iter().find(|(link, ..)| *link == self) {
            Some((.., words)) => (*words).to_owned(),
            None => "NVLink".to_owned(),
        }
    }
}

impl FromStr for Link {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let nvlink = || text.strip_prefix("NV")?.parse().ok().map(Self::NvLink);
        let named = CODES.iter().find(|(_, code, _)| *code == text);
        (named.map(|(link, ..)| *link).or_else(nvlink))
            .ok_or_else(|| format!("{} is not a link like NV4, PIX or SYS", quoted(text)))
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self, CODES.iter().find(|(link, ..)| link == self)) {
            (Self::NvLink(count), _) => write!(f, "NV{count}"),
            (_, named) => f.write_str(named.map_or("?", |(_, code, _)| code)),
        }
    }
}

/// One card's links to every card, in inventory order: `X PIX SYS SYS`.
#[derive(Clone, Debug, Default, PartialEq, SerializeDisplay, DeserializeFromStr)]
pub struct LinkRow(pub Vec<Link>);

impl FromStr for LinkRow {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let links = text.split_ascii_whitespace().map(str::parse);
        links.collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for LinkRow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&joined(&self.0, " "))
    }
}
