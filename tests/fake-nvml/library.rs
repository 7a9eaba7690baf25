//! What all the calls share: the node, handles, faults and the log.

use std::{
    collections::BTreeSet,
    ffi::{CStr, c_char, c_uint},
    fs::{self, File, OpenOptions},
    io::Write,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::sleep,
    time::Duration,
};

use gpu_hooks::model::{
    checkup::Checkup,
    ids::Uuid,
    inventory::{Card, Instance},
    node_file::NodeFile,
    reading::{Change, Failure, Reading},
};
use nix::{
    errno::Errno,
    libc,
    unistd::{AccessFlags, access, geteuid},
};
pub use nvml_wrapper_sys::bindings::{
    nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH as VERSION_MISMATCH,
    nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE as INSUFFICIENT_SIZE,
    nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT as INVALID_ARGUMENT,
    nvmlReturn_enum_NVML_ERROR_NO_PERMISSION as NO_PERMISSION,
    nvmlReturn_enum_NVML_ERROR_NOT_FOUND as NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED,
    nvmlReturn_enum_NVML_SUCCESS as SUCCESS, *,
};

use crate::faults::{Effect, Faults};

pub type Answer = Result<(), nvmlReturn_t>;

pub static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| unsafe {
    let mut info: libc::Dl_info = std::mem::zeroed();
    libc::dladdr(node as *const libc::c_void, &mut info);
    Path::new(CStr::from_ptr(info.dli_fname).to_str().unwrap()).parent().unwrap().to_owned()
});
pub static FAULTS: LazyLock<Faults> = LazyLock::new(|| {
    fs::read(DIRECTORY.join("faults.json"))
        .map_or(Faults::default(), |it| serde_json::from_slice(&it).unwrap())
});
static LOG: LazyLock<Option<File>> =
    LazyLock::new(|| OpenOptions::new().append(true).open(DIRECTORY.join("calls.log")).ok());
pub static INITIALISED: AtomicBool = AtomicBool::new(false);

/// The node as it is now. Another process may have changed it.
pub fn node() -> Arc<NodeFile> {
    type Stamp = (u64, i64, i64);
    static LOADED: Mutex<Option<(Stamp, Arc<NodeFile>)>> = Mutex::new(None);
    let path = DIRECTORY.join("node.json");
    let stamp = fs::metadata(&path).map(|it| (it.ino(), it.mtime(), it.mtime_nsec())).unwrap();
    let mut loaded = LOADED.lock().unwrap();
    if loaded.as_ref().is_none_or(|(known, _)| *known != stamp) {
        *loaded =
            Some((stamp, Arc::new(NodeFile::parse(&fs::read_to_string(path).unwrap()).unwrap())));
    }
    loaded.as_ref().unwrap().1.clone()
}

pub fn change(uuid: &Uuid, change: Change) -> Answer {
    edit_node(|node| node.apply(uuid, change))
}

/// Only root may change a card. Here, root is whoever owns the node's file. `edit` returns false if
/// the card does not support the change.
pub fn edit_node(edit: impl FnOnce(&mut NodeFile) -> bool) -> Answer {
    let path = DIRECTORY.join("node.json");
    if fs::metadata(&path).unwrap().uid() != geteuid().as_raw() {
        return Err(NO_PERMISSION);
    }
    let lock = File::open(&*DIRECTORY).unwrap();
    lock.lock().unwrap();
    let mut node = NodeFile::parse(&fs::read_to_string(&path).unwrap()).unwrap();
    if !edit(&mut node) {
        return Err(NOT_SUPPORTED);
    }
    fs::write(path.with_extension("new"), serde_json::to_vec(&node).unwrap()).unwrap();
    fs::set_permissions(path.with_extension("new"), PermissionsExt::from_mode(0o644)).unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
    Ok(())
}

pub fn can_open(card: &Card) -> bool {
    card.minor.is_none_or(|minor| {
        access(format!("/dev/nvidia{minor}").as_str(), AccessFlags::R_OK) != Err(Errno::EPERM)
    })
}

/// The places of the cards that could be opened when the library started.
static ATTACHED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// NVIDIA's libraries open every card that they may as they start.
pub fn attach_all() {
    let node = node();
    let open: BTreeSet<usize> =
        (0..node.cards.len()).filter(|at| can_open(&node.cards[*at])).collect();
    for at in open.iter().filter(|at| !node.cards[**at].lost) {
        if let Ok(mut log) = OpenOptions::new().append(true).open(DIRECTORY.join("attached.log")) {
            let _ = log.write_all(format!("{at}\n").as_bytes());
        }
        sleep(Duration::from_millis(FAULTS.attach_milliseconds));
    }
    *ATTACHED.lock().unwrap() = open;
}

fn is_attached(at: usize) -> bool {
    ATTACHED.lock().unwrap().contains(&at)
}

/// The places of the cards that NVML lists, in its order.
pub fn listed(node: &NodeFile) -> Vec<usize> {
    let is_listed =
        |at: &usize| !node.cards[*at].lost && (FAULTS.counts_hidden_cards || is_attached(*at));
    (0..node.cards.len()).filter(is_listed).collect()
}

/// Logs the call, and plays out its faults.
pub fn enter(call: &str, card: Option<usize>) -> Answer {
    if let Some(mut log) = LOG.as_ref() {
        let card = card.map_or("-".to_owned(), |card| card.to_string());
        let _ = log.write_all(format!("{} {call} {card}\n", std::process::id()).as_bytes());
    }
    if FAULTS.call_microseconds > 0 {
        let requests = if call == "nvmlDeviceGetNvLinkState" { 2 } else { 1 };
        sleep(Duration::from_micros(FAULTS.call_microseconds * requests));
    }
    let opens = |at: usize| call.starts_with("nvmlInit") && can_open(&node().cards[at]);
    let rules = FAULTS.rules.iter().filter(|rule| call.starts_with(&rule.call));
    for rule in rules.filter(|rule| {
        rule.card
            .is_none_or(|at| card == Some(at) || (rule.call.starts_with("nvmlInit") && opens(at)))
    }) {
        match rule.effect {
            Effect::Error(code) => return Err(code),
            Effect::ErrorOnce(code) if File::create_new(DIRECTORY.join("once")).is_ok() => {
                return Err(code);
            }
            Effect::ErrorOnce(_) => {}
            Effect::Ignore => return Err(SUCCESS),
            Effect::Hang => sleep(Duration::MAX),
            Effect::Crash => unsafe { std::ptr::write_volatile(8 as *mut u8, 0) },
            Effect::DelayMilliseconds(delay) => sleep(Duration::from_millis(delay)),
            Effect::Banner => println!("WARNING: this is not the real libnvidia-ml.so"),
        }
    }
    Ok(())
}

pub fn system(
    call: &str,
    card: Option<usize>,
    body: impl FnOnce(&NodeFile) -> Answer,
) -> nvmlReturn_t {
    if !INITIALISED.load(Ordering::Relaxed) {
        return nvmlReturn_enum_NVML_ERROR_UNINITIALIZED;
    }
    enter(call, card).and_then(|()| body(&node())).err().unwrap_or(SUCCESS)
}

/// A card, or one MIG instance of it.
pub struct Unit<'a> {
    pub node: &'a NodeFile,
    pub at: usize,
    pub card: &'a Card,
    pub instance: Option<&'a Instance>,
}

impl<'a> Unit<'a> {
    pub fn of(node: &'a NodeFile, device: nvmlDevice_t) -> Result<Self, nvmlReturn_t> {
        let (at, slot) = ((device as usize >> 8).wrapping_sub(1), device as usize & 0xff);
        let card = node.cards.get(at).ok_or(INVALID_ARGUMENT)?;
        match node.failures.get(&card.uuid) {
            _ if card.lost => return Err(nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST),
            Some(Failure::OffTheBus) => return Err(nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST),
            Some(Failure::Sick(_)) => return Err(nvmlReturn_enum_NVML_ERROR_RESET_REQUIRED),
            Some(_) => return Err(nvmlReturn_enum_NVML_ERROR_UNKNOWN),
            None => {}
        }
        let find = || {
            card.mig
                .iter()
                .flatten()
                .find(|it| it.slot as usize + 1 == slot)
                .ok_or(INVALID_ARGUMENT)
        };
        Ok(Self { node, at, card, instance: (slot > 0).then(find).transpose()? })
    }

    pub fn uuid(&self) -> &'a Uuid {
        self.instance.map_or(&self.card.uuid, |instance| &instance.uuid)
    }

    /// A value that is absent from the node's file is not supported.
    pub fn value<T>(
        &self,
        field: impl FnOnce(&'a Reading) -> Option<T>,
    ) -> Result<T, nvmlReturn_t> {
        self.node.readings.get(self.uuid()).and_then(field).ok_or(NOT_SUPPORTED)
    }

    pub fn checkup<T>(
        &self,
        field: impl FnOnce(&'a Checkup) -> Option<T>,
    ) -> Result<T, nvmlReturn_t> {
        self.value(|reading| field(reading.checkup.as_ref()?))
    }
}

/// `NVML_STRUCT_VERSION`.
pub fn version<T>(number: c_uint) -> c_uint {
    size_of::<T>() as c_uint | number << 24
}

pub fn handle(at: usize, slot: Option<u32>) -> nvmlDevice_t {
    ((at + 1) << 8 | slot.map_or(0, |slot| slot as usize + 1)) as nvmlDevice_t
}

pub fn handle_of_card(node: &NodeFile, at: usize) -> Result<nvmlDevice_t, nvmlReturn_t> {
    if !is_attached(at) {
        return Err(NO_PERMISSION);
    }
    Unit::of(node, handle(at, None)).map(|_| handle(at, None))
}

pub fn on_device(
    call: &str,
    device: nvmlDevice_t,
    body: impl FnOnce(Unit) -> Answer,
) -> nvmlReturn_t {
    system(call, (device as usize >> 8).checked_sub(1), |node| body(Unit::of(node, device)?))
}

/// Defines NVML functions whose first argument is a device.
#[macro_export]
macro_rules! device_calls {
    ($(fn $name:ident($unit:ident $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(device: nvmlDevice_t $(, $argument: $type)*) -> nvmlReturn_t {
            on_device(stringify!($name), device, |$unit| $body)
        }
    )*};
}

pub unsafe fn put<T>(place: *mut T, value: T) -> Answer {
    if place.is_null() {
        return Err(INVALID_ARGUMENT);
    }
    place.write(value);
    Ok(())
}

pub unsafe fn put_text(place: *mut c_char, room: c_uint, text: &str) -> Answer {
    if text.len() >= room as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    text.bytes()
        .chain([0])
        .enumerate()
        .try_for_each(|(at, byte)| put(place.add(at), byte as c_char))
}

/// `count` brings the room in, and takes the length out.
pub unsafe fn put_list<T>(count: *mut c_uint, place: *mut T, items: Vec<T>) -> Answer {
    let room = count.replace(items.len() as c_uint) as usize;
    if room < items.len() {
        return Err(INSUFFICIENT_SIZE);
    }
    items.into_iter().enumerate().try_for_each(|(at, item)| put(place.add(at), item))
}
