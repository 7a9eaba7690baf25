//! One versioned JSON file, changed under a lock and replaced by rename.

use std::{
    cell::RefCell,
    fs::{self, File, OpenOptions},
    io::ErrorKind,
    marker::PhantomData,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Writes;
use crate::os::{
    files::{self, Durability, Trust},
    log,
};

const FORMAT: u32 = 1;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    data: T,
}

#[derive(Deserialize)]
struct Header {
    format: u32,
}

pub struct Document<T> {
    path: PathBuf,
    lock: PathBuf,
    durability: Durability,
    target: Target,
    contents: PhantomData<T>,
}

/// Where changes go.
enum Target {
    Disk,
    /// In a dry run. Until the first change, reads still come from the disk.
    Memory(RefCell<Option<Vec<u8>>>),
}

/// Waits for the lock for as long as the command's deadline allows. The kernel drops it with the
/// file, however the process ends. Only its owner can open it, so no user can hold it.
pub fn lock(path: &Path) -> Result<File> {
    files::own_directory(path.parent().unwrap_or(path))?;
    let file = files::create(path, OpenOptions::new().write(true), 0o600);
    (file.and_then(|file| file.lock().map(|()| file)))
        .with_context(|| format!("cannot lock {}", path.display()))
}

impl<T: Serialize + DeserializeOwned + Default> Document<T> {
    pub fn new(path: PathBuf, durability: Durability, writes: Writes) -> Self {
        let target = match writes {
            Writes::All => Target::Disk,
            Writes::WatchEvents | Writes::None => Target::Memory(RefCell::default()),
        };
        Self { lock: path.with_extension("lock"), path, durability, target, contents: PhantomData }
    }

    pub fn locked_by(self, lock: PathBuf) -> Self {
        Self { lock, ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn bytes_on_disk(&self) -> Result<Option<Vec<u8>>> {
        files::read(&self.path, MAX_BYTES, Some(Trust::default()))
    }

    fn bytes(&self) -> Result<Option<Vec<u8>>> {
        if let Target::Memory(copy) = &self.target
            && let Some(bytes) = &*copy.borrow()
        {
            return Ok(Some(bytes.clone()));
        }
        self.bytes_on_disk()
    }

    /// Only a missing file is empty. A newer or damaged one is an error, and is left as it is.
    fn parse(&self, bytes: Option<&[u8]>) -> Result<T> {
        let Some(bytes) = bytes else {
            return Ok(T::default());
        };
        let path = self.path.display();
        let damage = match serde_json::from_slice::<Envelope<T>>(bytes) {
            Ok(Envelope { format: FORMAT, data }) => return Ok(data),
            Ok(Envelope { format, .. }) => format!("format {format}"),
            Err(error) => error.to_string(),
        };
        match serde_json::from_slice::<Header>(bytes) {
            Ok(Header { format }) if format > FORMAT => bail!(
                "{path} has format {format}, newer than this version's {FORMAT}; \
                 upgrade gpu-hooks, or run: gpu-check init --recover"
            ),
            _ => bail!("{path} is damaged ({damage:.120}); run: gpu-check init --recover"),
        }
    }

    pub fn read(&self) -> Result<T> {
        self.parse(self.bytes()?.as_deref())
    }

    /// What is on the disk now, whatever a dry run has changed.
    pub fn read_from_disk(&self) -> Result<T> {
        self.parse(self.bytes_on_disk()?.as_deref())
    }

    fn encode(data: &T) -> Result<Vec<u8>> {
        let mut bytes = serde_json::to_vec(&Envelope { format: FORMAT, data })?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    /// The caller holds the lock.
    fn write(&self, bytes: &[u8]) -> Result<()> {
        if self.path.parent() != self.lock.parent() {
            files::own_directory(self.path.parent().unwrap_or(&self.path))?;
        }
        files::replace(&self.path, bytes, self.durability)
    }

    /// Writes only if `change` changed something.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> Result<R> {
        let _lock = match self.target {
            Target::Disk => Some(lock(&self.lock)?),
            Target::Memory(_) => None,
        };
        let old = self.bytes()?;
        let mut data = self.parse(old.as_deref())?;
        let result = change(&mut data);
        let new = Self::encode(&data)?;
        if old.as_ref() != Some(&new) {
            match &self.target {
                Target::Disk => self.write(&new)?,
                Target::Memory(copy) => *copy.borrow_mut() = Some(new),
            }
        }
        Ok(result)
    }

    /// Sets room aside, so that a change is kept even if the disk is then full.
    pub fn keep_reserve(&self) -> Result<()> {
        if matches!(self.target, Target::Disk) {
            let _lock = lock(&self.lock)?;
            files::keep_reserve(&self.path)?;
        }
        Ok(())
    }

    /// For a file that holds nothing of its own, so that damage to it can be written over.
    pub fn replace(&self, data: &T) -> Result<()> {
        let new = Self::encode(data)?;
        if matches!(self.target, Target::Disk) && self.bytes().ok().flatten().as_ref() != Some(&new)
        {
            let _lock = lock(&self.lock)?;
            self.write(&new)?;
        }
        Ok(())
    }

    /// Puts `fresh` in the place of a file that can't be read, and returns where that was kept.
    pub fn recover(&self, fresh: &T) -> Result<Option<PathBuf>> {
        ensure!(matches!(self.target, Target::Disk), "a dry run recovers nothing");
        let _lock = lock(&self.lock)?;
        if self.read().is_ok() {
            return Ok(None);
        }
        let kept = self
            .path
            .with_extension(format!("damaged-{}", jiff::Timestamp::now().as_millisecond()));
        // A link, so that there is no moment at which the file is missing and reads as empty.
        fs::hard_link(&self.path, &kept)
            .with_context(|| format!("cannot keep a copy as {}", kept.display()))?;
        self.write(&Self::encode(fresh)?)?;
        Ok(Some(kept))
    }

    pub fn remove(&self) {
        if matches!(self.target, Target::Disk)
            && let Err(error) = fs::remove_file(&self.path)
            && error.kind() != ErrorKind::NotFound
        {
            log::warn(&format!("cannot remove {}: {error}", self.path.display()));
        }
    }
}
