//! A cgroup of the job's own, in which other GPUs' device files can't be opened.

mod mover;
mod registry;
mod v1;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;

use self::mover::Mover;
pub use self::registry::{anchor_around, anchors, is_fence, sweep};
use super::{
    bpf, cgroup,
    devices::{self, DeviceSet},
};
use crate::model::{
    ids::{Minor, ProcessId},
    inventory::Gpu,
    job::Cgroup,
    view::Access,
};

/// A fence that denies nothing yet. The kernel takes about 10 ms to move a process, so a child
/// does the move while the hook goes on.
pub struct OpenFence {
    cgroup: Cgroup,
    anchor: ProcessId,
    mover: Mover,
}

impl OpenFence {
    /// Starts moving `anchor` and this process, which then sees what the job will.
    pub fn around_and_self(anchor: ProcessId, registry: &Path) -> Result<Self> {
        Self::open(anchor, vec![anchor.pid, Pid::this().as_raw()], registry)
    }

    pub fn open(anchor: ProcessId, mut pids: Vec<i32>, registry: &Path) -> Result<Self> {
        let cgroup = of_anchor(anchor, registry)?;
        pids.retain(|pid| !cgroup::contains(&cgroup, *pid));
        let mover = Mover::start(&cgroup.directory, &pids)?;
        Ok(Self { cgroup, anchor, mover })
    }

    /// Closes the fence on every GPU but `gpus`. This process must be inside, to check that it
    /// took.
    pub fn admit_only(self, gpus: &[Gpu]) -> Result<Cgroup> {
        let cgroup = self.close(&all_but(gpus)?)?;
        for minor in devices::minors() {
            let is_admitted = gpus.iter().any(|gpu| gpu.card.minor == Some(minor));
            ensure!(
                is_admitted || devices::access_to(minor) != Access::Open,
                "/dev/nvidia{minor} can still be opened"
            );
        }
        Ok(cgroup)
    }

    pub fn close(mut self, denied: &[DeviceSet]) -> Result<Cgroup> {
        let directory = &self.cgroup.directory;
        self.mover.wait().with_context(|| format!("cannot move into {}", directory.display()))?;
        deny(directory, denied)?;
        ensure!(
            cgroup::contains(&self.cgroup, self.anchor.pid),
            "the job did not stay in {}",
            directory.display()
        );
        Ok(self.cgroup)
    }
}

/// A new child of the anchor's cgroup, so that the site's limits still hold. A link in `registry`
/// lets [`sweep`] find it.
fn of_anchor(anchor: ProcessId, registry: &Path) -> Result<Cgroup> {
    let (_, cgroup) = cgroup::for_devices(anchor.pid)?;
    // A second hook for the same job finds the anchor fenced already.
    if anchor_around(anchor.pid) == Some(anchor) {
        return Ok(cgroup);
    }
    registry::create(&cgroup, &registry::name_for(anchor), registry)
}

/// Puts this process, `me`, in a fence of its own that denies those cards.
pub fn keep_self_from(me: ProcessId, cards: &[Minor], registry: &Path) -> Result<()> {
    let fence = of_anchor(me, registry)?;
    deny(&fence.directory, &[DeviceSet::of_cards(cards.iter().copied())])?;
    cgroup::enter(&fence.directory).with_context(|| format!("cannot enter {}", fence.name))
}

/// Puts this process, a job's anchor, in the job's fence, which denies nothing yet.
pub fn enter_as_anchor(me: ProcessId, registry: &Path) -> Result<()> {
    Ok(cgroup::enter(&of_anchor(me, registry)?.directory)?)
}

fn all_but(gpus: &[Gpu]) -> Result<Vec<DeviceSet>> {
    devices::all_but(gpus).context("the driver does not give the GPUs' minor numbers")
}

/// Makes one more fence for a running job, in the cgroup that pid `stray` has been moved to.
pub fn beside(
    parent: &Cgroup,
    stray: i32,
    anchor: ProcessId,
    gpus: &[Gpu],
    registry: &Path,
) -> Result<Cgroup> {
    let name = format!("{}.{stray}", registry::name_for(anchor));
    let fence = registry::create(parent, &name, registry)?;
    deny(&fence.directory, &all_but(gpus)?)?;
    Ok(fence)
}

/// From now on the fence admits no GPU. A hook that runs inside it steps out first.
pub fn seal(fence: &Cgroup) -> Result<()> {
    let directory = &fence.directory;
    if cgroup::contains(fence, Pid::this().as_raw()) {
        cgroup::enter(directory.parent().unwrap_or(directory))
            .with_context(|| format!("cannot leave {}", directory.display()))?;
    }
    let denied = deny(directory, &[devices::every_card()]);
    // Another hook may have swept it away.
    if directory.exists() { denied } else { Ok(()) }
}

fn deny(directory: &Path, denied: &[DeviceSet]) -> Result<()> {
    if cgroup::is_v1(directory) {
        v1::deny(directory, denied)
    } else {
        bpf::deny(directory, denied)
    }
    .with_context(|| format!("cannot deny devices in {}", directory.display()))
}
