//! Whether CUDA starts at all. That opens no context, so it disturbs no job and needs no claim.

use anyhow::Result;

use super::{host::Host, mode::HostMode};
use crate::{
    decide::cuda_error::{self, Blame},
    driver::{CudaUse, session::Session},
    model::{
        concern::{Concern, Topic},
        finding::Finding,
        ids::{GpuId, ProcessId},
        inventory::{Gpu, Inventory},
        ledger::Ledger,
        reading::Failure,
        view::Access,
    },
    os::system::Environment,
};

/// Nothing is there, and only root could put it there. So our child joins no MPS server.
const NO_MPS: &str = "/proc/gpu-hooks-no-mps";

/// How an attempt to use CUDA ended short of its results.
pub enum Setback {
    /// These two say nothing of the card or the node. The second may be gone at the next try.
    Untested(String),
    Blocked(String),
    /// With the finding that holds if other cards give it too.
    Failed {
        failure: Failure,
        of_node: Finding,
        stuck_child: Option<ProcessId>,
    },
}

impl Setback {
    pub fn of(failure: Failure, cuda: &Session) -> Self {
        let of_node = match &failure {
            Failure::Cuda(code) => match cuda_error::blame(*code) {
                Blame::Circumstance(why) => return Self::Untested(format!("{why} ({failure})")),
                Blame::Crowded(why) => return Self::Blocked(format!("{why} ({failure})")),
                Blame::Node | Blame::Unclear => cuda_error::of_node(*code),
            },
            Failure::Unresponsive(what) => {
                Finding::withheld(format!("{what} as it started"), "see the kernel log")
            }
            Failure::Interrupted(why) => return Self::Blocked(why.clone()),
            _ => return Self::Untested(failure.to_string()),
        };
        Self::Failed { failure, of_node, stuck_child: cuda.stuck_child() }
    }
}

/// Starts CUDA in the child of `cuda`, with `gpu` as its only device.
pub fn start(host: &Host, cuda: &mut Session, gpu: &GpuId) -> Result<(), Setback> {
    let environment = Environment::from([
        ("CUDA_VISIBLE_DEVICES".to_owned(), gpu.uuid.to_string()),
        ("CUDA_MPS_PIPE_DIRECTORY".to_owned(), NO_MPS.to_owned()),
    ]);
    match cuda.cuda_devices(&environment, CudaUse::ListOnly) {
        Ok(devices) if !devices.is_empty() => Ok(()),
        Ok(_) if has_computed(host, gpu) => {
            Err(Setback::of(Failure::Cuda(cuda_error::NO_DEVICE), cuda))
        }
        // Some vGPUs are only for graphics.
        Ok(_) => Err(Setback::Untested("CUDA does not list it".into())),
        Err(failure) => Err(Setback::of(failure, cuda)),
    }
}

fn has_computed(host: &Host, gpu: &GpuId) -> bool {
    host.ledger().is_ok_and(|ledger| ledger.tally(gpu.card()).is_some_and(|it| it.has_computed))
}

/// The child is kept from the other cards, since a sick one can fail CUDA for all.
pub fn try_on(host: &Host, gpu: &GpuId) -> Result<(), Setback> {
    let (mut cuda, _) = host.session.for_cuda(host.cards_besides(std::slice::from_ref(gpu)));
    let started = start(host, &mut cuda, gpu);
    cuda.close();
    started
}

/// One GPU of each card against which nothing is known.
pub fn well_gpus<'a>(host: &Host, inventory: &'a Inventory, ledger: &Ledger) -> Vec<Gpu<'a>> {
    let (mut gpus, view) = (inventory.gpus(), host.machine.view());
    gpus.retain(|gpu| {
        !(gpu.card.lost || gpu.is_mig_parent() || host.config.excludes(&gpu.id))
            && ledger.quarantine_of(&gpu.id).is_none()
            && ledger.doubt_of(gpu.id.card()).is_none()
            && view.access(gpu.card) != Access::Denied
    });
    gpus.dedup_by_key(|gpu| gpu.index);
    gpus
}

pub fn raise_fault(host: &Host, finding: &Finding, stuck_child: Option<ProcessId>) {
    host.raise(Concern { stuck_child, ..host.concern(Topic::CudaDown, None, finding) });
    host.note_node_fault(Some(&format!("{}; {}", finding.reason, finding.remedy)));
}

/// Raises the node fault if CUDA fails twice, on two cards where there are two, and else ends it.
pub fn check(host: &Host, inventory: &Inventory) -> Result<()> {
    let ledger = host.ledger()?;
    let known = ledger.concern(Topic::CudaDown, None);
    // Under a job's own limits, CUDA may fail on a node that is well.
    if host.mode().limits_too_low().is_some() || known.is_some_and(|it| !host.may_look_again(it)) {
        return Ok(());
    }
    let gpus = well_gpus(host, inventory, &ledger);
    let [first, ..] = &gpus[..] else {
        return Ok(());
    };
    let mut started = try_on(host, &first.id);
    if let Err(Setback::Failed { .. }) = started {
        started = try_on(host, &gpus.get(1).unwrap_or(first).id);
        if started.is_ok() {
            host.owe_proof(&first.id, "CUDA did not start on it");
        }
    }
    match started {
        Err(Setback::Failed { of_node, stuck_child, .. }) => {
            raise_fault(host, &of_node, stuck_child)
        }
        // What keeps only a hook or a user from trying does not end the fault.
        Err(_) if *host.mode() != HostMode::NodeCheck => {}
        Ok(()) | Err(_) => host.settle(&ledger, Topic::CudaDown, None),
    }
    Ok(())
}
