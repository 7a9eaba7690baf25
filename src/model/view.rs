//! Which cards a process can reach.

use std::collections::BTreeMap;

use super::{ids::Minor, inventory::Card};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Open,
    Denied,
    /// There is no device file, and CUDA may or may not be able to make one.
    Unknown,
}

/// Which device files a process can open.
#[derive(Clone, Debug, PartialEq)]
pub enum View {
    Everything,
    Files(BTreeMap<Minor, Access>),
}

impl View {
    pub fn access(&self, card: &Card) -> Access {
        self.of_minor(card.minor)
    }

    pub fn of_minor(&self, minor: Option<Minor>) -> Access {
        match self {
            Self::Everything => Access::Open,
            Self::Files(files) => {
                *minor.and_then(|minor| files.get(&minor)).unwrap_or(&Access::Unknown)
            }
        }
    }

    pub fn hides_any(&self) -> bool {
        matches!(self, Self::Files(files) if files.values().any(|access| *access == Access::Denied))
    }
}
