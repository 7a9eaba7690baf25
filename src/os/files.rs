//! Reading and writing the files that root has to be careful with.

use std::{
    fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    libc,
    sys::statvfs::{FsFlags, statvfs},
    unistd::geteuid,
};

use super::system::{is_root, user_name};

/// Whose files may be believed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trust {
    /// The scheduler's admin user, beside root.
    pub admin: Option<u32>,
}

impl Trust {
    /// Only root has anything to lose, so only root checks.
    pub fn check(self, path: &Path, metadata: &Metadata) -> Result<()> {
        if !is_root() {
            return Ok(());
        }
        let (path, owner) = (path.display(), metadata.uid());
        if owner != 0 && Some(owner) != self.admin {
            bail!(
                "{path} belongs to {}, so root won't trust it; run: chown root {path}",
                user_name(owner)
            );
        }
        ensure!(
            metadata.mode() & 0o022 == 0,
            "{path} is writable by others, so root won't trust it; run: chmod go-w {path}"
        );
        Ok(())
    }

    pub fn check_path(self, path: &Path) -> Result<()> {
        let metadata =
            fs::metadata(path).with_context(|| format!("cannot use {}", path.display()))?;
        self.check(path, &metadata)
    }
}

/// `None` if there is no such file.
pub fn read(path: &Path, limit: u64, trust: Option<Trust>) -> Result<Option<Vec<u8>>> {
    let context = || format!("cannot read {}", path.display());
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file.with_context(context)?,
    };
    let metadata = file.metadata().with_context(context)?;
    if let Some(trust) = trust {
        trust.check(path, &metadata)?;
    }
    let mut bytes = Vec::with_capacity(metadata.len().min(limit) as usize + 1);
    if metadata.len() <= limit {
        file.take(limit + 1).read_to_end(&mut bytes).with_context(context)?;
    }
    let fits = metadata.len().max(bytes.len() as u64) <= limit;
    ensure!(fits, "{} is larger than the limit of {} MiB", path.display(), limit >> 20);
    Ok(Some(bytes))
}

/// Like [`read`], for text that must exist. Bytes that aren't UTF-8 are replaced.
pub fn read_text(path: &Path, limit: u64, trust: Option<Trust>) -> Result<String> {
    let bytes =
        read(path, limit, trust)?.with_context(|| format!("{} does not exist", path.display()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Makes a directory that only we can write to, or checks that the one there is such.
pub fn own_directory(path: &Path) -> Result<()> {
    if !path.exists() {
        if let Some(parent) = path.parent()
            && !parent.as_os_str().is_empty()
            && !parent.exists()
        {
            own_directory(parent)?;
        }
        match DirBuilder::new().mode(0o755).create(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            // The umask is the scheduler's, and users have to be able to read.
            made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o755))),
        }
        .with_context(|| format!("cannot create {}", path.display()))?;
    }
    // In a shared place such as /tmp, anyone could have put a link there first.
    let owner = fs::symlink_metadata(path)?.uid();
    ensure!(
        owner == geteuid().as_raw(),
        "{} belongs to {}; only they can change it",
        path.display(),
        user_name(owner)
    );
    Trust::default().check_path(path)
}

/// Opens a file in one of our own directories, with exactly `mode` if it is new.
pub fn create(path: &Path, options: &mut OpenOptions, mode: u32) -> io::Result<File> {
    let file = options.create(true).mode(mode).custom_flags(libc::O_NOFOLLOW).open(path)?;
    if mode & 0o077 != 0 {
        file.set_permissions(Permissions::from_mode(mode))?;
    }
    Ok(file)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// A power cut may lose the write.
    Cached,
    /// The write is on the disk when the call returns.
    Synced,
}

/// Why root could not replace a file in `directory` now. A missing one is made when it is needed.
pub fn check_writable(directory: &Path) -> Result<()> {
    let existing = directory.ancestors().find(|path| path.exists()).unwrap_or(directory);
    if is_root() && existing == directory {
        own_directory(directory)?;
    }
    let (disk, name) = (statvfs(existing)?, directory.display());
    // A user's own view of it, as in a container, may be read-only.
    ensure!(!(is_root() && disk.flags().contains(FsFlags::ST_RDONLY)), "{name} is read-only");
    let has_room = (disk.blocks() == 0
        || disk.blocks_free() * disk.fragment_size() > RESERVE_BYTES as u64)
        && (disk.files() == 0 || disk.files_free() > 0);
    ensure!(has_room, "the disk of {name} is full");
    Ok(())
}

const RESERVE_BYTES: usize = 256 << 10;

fn reserve_of(path: &Path) -> PathBuf {
    path.with_extension("reserve")
}

/// Sets room aside on the disk, so that one [`replace`] of `path` works even if that is then full.
pub fn keep_reserve(path: &Path) -> Result<()> {
    let reserve = reserve_of(path);
    if reserve.exists() {
        return Ok(());
    }
    replace(&reserve, &vec![b' '; RESERVE_BYTES], Durability::Cached)
}

/// Readers see the old file or the new one, never a part. Writers must take turns.
pub fn replace(path: &Path, bytes: &[u8], durability: Durability) -> Result<()> {
    let draft = path.with_extension("new");
    let mut written = write_and_rename(&draft, path, bytes, durability);
    if written.is_err() {
        // It may never have been made.
        let _ = fs::remove_file(&draft);
        if reserve_of(path).exists() {
            written = write_and_rename(&reserve_of(path), path, bytes, durability);
        }
    }
    written.with_context(|| format!("cannot write {}", path.display()))
}

fn write_and_rename(
    draft: &Path,
    path: &Path,
    bytes: &[u8],
    durability: Durability,
) -> io::Result<()> {
    // It is cut to length only afterwards, so that the room that it has is not given up.
    let mut file = create(draft, OpenOptions::new().write(true), 0o644)?;
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)?;
    if durability == Durability::Cached {
        return fs::rename(draft, path);
    }
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

pub fn is_same_file(first: &Metadata, second: &Metadata) -> bool {
    (first.dev(), first.ino()) == (second.dev(), second.ino())
}
