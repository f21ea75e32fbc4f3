//! A pool that is a folder of sparse files. Snapshots and clones are reflinks.
//!
//! | File | Holds |
//! |---|---|
//! | `NAME.UUID.img` | An image's bytes |
//! | `NAME.UUID.json` | Its record |
//! | `NAME.UUID.draft` | Its next record. Without a `.json` beside it, the image is a draft. |
//! | `farblock-pool` | The pool's ID |
//! | `farblock-reserve` | Space that is given up to save a record when the file system is full |

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::drive;
use rustix::fs::{Access, FallocateFlags, copy_file_range, fallocate, fstatvfs, ioctl_ficlone};
use tracing::{info, warn};
use uuid::Uuid;

use super::{Changes, Damage, Opened, Pool, Record, Space, extents};
use crate::sys::{bounded, durable};

const ID_FILE: &str = "farblock-pool";
const RESERVE_FILE: &str = "farblock-reserve";
const RESERVE_BYTES: u64 = 8 << 20;
const RESERVE_STEP: u64 = 1 << 20;

/// A reflink stops all I/O to its source, for a time that grows with the extents that it covers.
const PIECE_BYTES: u64 = 32 << 20;

struct Directory {
    path: PathBuf,
    /// The folder itself, which is locked.
    folder: File,
    id: Uuid,
    has_reflinks: bool,
    reserve: Mutex<File>,
}

pub fn inspect(path: &Path, marker: &Path) -> Result<()> {
    ensure!(!path.is_file(), "it is a file, and a pool needs a folder");
    ensure!(path.is_dir(), "there is no such folder. Create it, or mount its file system");
    if let Ok(expected) = fs::read(marker) {
        ensure!(
            fs::read(path.join(ID_FILE)).is_ok_and(|id| id == expected),
            "it does not hold the pool that it held before. Mount its file system. To go on with \
             what it holds now, delete {}",
            marker.display()
        );
    }
    rustix::fs::access(path, Access::WRITE_OK).context(
        "cannot write to it. Under systemd, a folder outside /srv must be in the unit's \
         ReadWritePaths",
    )
}

pub fn open(path: &Path, marker: &Path) -> Result<Opened> {
    inspect(path, marker)?;
    let (folder, id_file) = (super::lock(File::open(path)?)?, path.join(ID_FILE));
    if !id_file.exists() {
        durable::write(&id_file, format!("{}\n", Uuid::new_v4()).as_bytes())?;
    }
    let text = fs::read_to_string(&id_file)?;
    let id = text.trim().parse().with_context(|| format!("{} is damaged", id_file.display()))?;
    if !marker.exists() {
        let remember = durable::create_folder(marker.parent().unwrap_or(marker));
        let remember = remember.and_then(|()| durable::write(marker, text.as_bytes()));
        remember.with_context(|| format!("cannot create {}", marker.display()))?;
    }
    // A daemon that was killed may have left writes in a cache, where hosts would read them.
    rustix::fs::syncfs(&folder)
        .unwrap_or_else(|error| warn!("cannot flush {}: {error}", path.display()));
    let reserve = create(&path.join(RESERVE_FILE))?;
    let has_reflinks = has_reflinks(path, &id_file);
    let pool =
        Directory { path: path.to_owned(), folder, id, has_reflinks, reserve: reserve.into() };
    let (records, damage) = pool.read()?;
    Ok(Opened { pool: Box::new(pool), records, damage })
}

/// A full file system gets the benefit of the doubt. Without reflinks its copies are only slow.
fn has_reflinks(folder: &Path, file: &Path) -> bool {
    let probe =
        || Ok::<_, io::Error>(ioctl_ficlone(tempfile::tempfile_in(folder)?, File::open(file)?)?);
    probe().err().is_none_or(|error| error.kind() == ErrorKind::StorageFull)
}

/// Opens a file that only this user may use, and creates it if it is missing.
fn create(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

impl Directory {
    fn file(&self, image: &Record, extension: &str) -> PathBuf {
        self.path.join(format!("{}.{}.{extension}", image.name, image.uuid.simple()))
    }

    /// After a mount or an unmount, the pool's path leads to another file system's files.
    fn check_place(&self) -> Result<()> {
        let (own, shown) = (self.folder.metadata()?, self.path.display());
        ensure!(
            fs::metadata(&self.path).is_ok_and(|it| (it.dev(), it.ino()) == (own.dev(), own.ino())),
            "{shown} is no longer the folder that the pool was opened in. Mount or move that back, \
             or restart farblockd"
        );
        Ok(())
    }

    /// Opens an image to be copied or mapped, where a missing end would pass for zeroes.
    fn open_whole(&self, image: &Record) -> Result<File> {
        let (path, name) = (self.path(image), &image.name);
        let file = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        ensure!(
            file.metadata()?.len() >= image.size_bytes,
            "the file of {name} has been truncated"
        );
        Ok(file)
    }

    /// Reads the records, and deletes the drafts.
    fn read(&self) -> Result<(Vec<Record>, Vec<Damage>)> {
        let entries = fs::read_dir(&self.path)?.map(|entry| Ok(entry?.path()));
        let paths = entries.collect::<io::Result<Vec<_>>>()?.into_iter();
        let mut paths = Vec::from_iter(paths.filter_map(|path| Some((image_of(&path)?, path))));
        paths.sort_by_key(|(_, path)| path.extension().is_none_or(|it| it != "draft"));
        let (mut records, mut damage) = (Vec::new(), Vec::new());
        for ((name, uuid), path) in paths {
            let damaged = |fault| Damage { name: name.parse().ok(), uuid, fault };
            let (has_record, shown) = (|| path.with_extension("json").try_exists(), path.display());
            match path.extension().and_then(|it| it.to_str()) {
                Some("draft") if has_record()? => fs::remove_file(&path)?,
                Some("draft") => {
                    info!("deleting {shown}, which an interrupted change has left");
                    self.delete_draft(&path)?;
                }
                Some("json") => match self.read_record(&path) {
                    Ok(record) => records.push(record),
                    Err(error) => damage.push(damaged(format!("cannot read {shown}: {error:#}"))),
                },
                _ if !has_record()? && path.exists() => {
                    damage.push(damaged(format!("{shown} has no record")))
                }
                _ => {}
            }
        }
        Ok((records, damage))
    }

    fn read_record(&self, path: &Path) -> Result<Record> {
        let record = Record::decode(&bounded::read(path)?)?;
        ensure!(self.file(&record, "json") == path, "it describes another file");
        Ok(record)
    }

    fn create_draft(&self, draft: &Record) -> Result<File> {
        self.check_place()?;
        create(&self.file(draft, "draft"))?;
        self.folder.sync_all()?;
        let file = create(&self.path(draft))?;
        file.set_len(draft.size_bytes)?;
        Ok(file)
    }

    fn delete_draft(&self, draft: &Path) -> io::Result<()> {
        durable::remove(&draft.with_extension("img"))?;
        durable::remove(draft)
    }

    /// Tenants can fill the file system, and that must not keep the operator from revoking or
    /// deleting anything.
    fn with_reserve(&self, step: impl Fn() -> io::Result<()>) -> io::Result<()> {
        let reserve = self.reserve.lock().unwrap();
        loop {
            match (step(), reserve.metadata()?.len()) {
                (Err(error), bytes @ 1..) if error.kind() == ErrorKind::StorageFull => {
                    reserve.set_len(bytes.saturating_sub(RESERVE_STEP))?;
                    reserve.sync_all()?;
                }
                (outcome, _) => return outcome,
            }
        }
    }
}

impl Pool for Directory {
    fn id(&self) -> Uuid {
        self.id
    }

    fn takes_snapshots(&self) -> bool {
        self.has_reflinks
    }

    fn path(&self, image: &Record) -> PathBuf {
        self.file(image, "img")
    }

    fn create(&self, draft: &Record) -> Result<()> {
        Ok(self.create_draft(draft)?.sync_all()?)
    }

    /// Hosts go on writing between the pieces, and `copy` then takes only what they have changed.
    fn prepare_copy(&self, from: &Record, draft: &Record) -> Result<()> {
        let (source, copy) = (self.open_whole(from)?, self.create_draft(draft)?);
        let mut end = 0;
        while let Some(start) = extents::next_data(&source, end)?.filter(|&it| it < from.size_bytes)
        {
            end = (start + PIECE_BYTES).min(from.size_bytes);
            clone_range(&source, &copy, start..end)?;
        }
        Ok(copy.sync_all()?)
    }

    fn copy(&self, from: &Record, draft: &Record) -> Result<()> {
        let (source, copy) = (self.open_whole(from)?, create(&self.path(draft))?);
        let Changes { data, holes } =
            extents::changes(Some(&copy), &source)?.within(from.size_bytes);
        holes.into_iter().try_for_each(|range| drive::zero(&copy, range))?;
        data.into_iter().try_for_each(|range| clone_range(&source, &copy, range))?;
        Ok(copy.sync_all()?)
    }

    fn resize(&self, image: &Record, bytes: u64) -> Result<()> {
        let file = File::options().write(true).open(self.path(image))?;
        Ok(file.set_len(bytes).and_then(|()| file.sync_all())?)
    }

    fn save(&self, image: &Record) -> Result<()> {
        self.check_place()?;
        let draft = self.file(image, "draft");
        self.with_reserve(|| {
            let mut file = create(&draft)?;
            file.set_len(0)?;
            file.write_all(&image.encode())?;
            file.sync_all()?;
            fs::rename(&draft, self.file(image, "json"))
        })?;
        Ok(self.folder.sync_all()?)
    }

    fn delete(&self, image: &Record) -> Result<()> {
        self.check_place()?;
        let draft = self.file(image, "draft");
        match self.with_reserve(|| fs::rename(self.file(image, "json"), &draft)) {
            Err(error) if error.kind() != ErrorKind::NotFound => bail!(error),
            _ => {}
        }
        if let Err(error) = self.folder.sync_all().and_then(|()| self.delete_draft(&draft)) {
            warn!("cannot delete {} before the next start: {error}", self.path(image).display());
        }
        Ok(())
    }

    fn changes(&self, base: Option<&Record>, image: &Record) -> Result<Changes> {
        let base = base.map(|base| self.open_whole(base)).transpose()?;
        Ok(extents::changes(base.as_ref(), &self.open_whole(image)?)?.within(image.size_bytes))
    }

    fn space(&self) -> Result<Space> {
        self.check_place()?;
        let it = fstatvfs(&self.folder)?;
        let (size_bytes, free_bytes) = (it.f_blocks * it.f_frsize, it.f_bavail * it.f_frsize);
        let reserve = self.reserve.lock().unwrap();
        if free_bytes > 2 * RESERVE_BYTES && reserve.metadata()?.len() < RESERVE_BYTES {
            _ = fallocate(&*reserve, FallocateFlags::empty(), 0, RESERVE_BYTES);
        }
        let metadata_used_ratio =
            it.f_files.saturating_sub(it.f_ffree) as f64 / it.f_files.max(1) as f64;
        let used_bytes = size_bytes.saturating_sub(free_bytes);
        Ok(Space { size_bytes, used_bytes, metadata_used_ratio, fault: None })
    }

    fn used_bytes(&self, _: &Record, file: &File) -> Option<u64> {
        Some(file.metadata().ok()?.blocks() * 512)
    }
}

/// Whether a file in a pool's folder is the pool's.
pub fn is_own_file(path: &Path) -> bool {
    image_of(path).is_some() || path.ends_with(ID_FILE) || path.ends_with(RESERVE_FILE)
}

/// The name and the UUID of the image that a file belongs to.
fn image_of(path: &Path) -> Option<(String, Uuid)> {
    let file = path.file_name()?.to_string_lossy();
    match Vec::from_iter(file.rsplitn(3, '.'))[..] {
        ["img" | "json" | "draft", uuid, name] if uuid.len() == 32 => {
            Some((name.to_owned(), Uuid::try_parse(uuid).ok()?))
        }
        _ => None,
    }
}

/// On a file system with reflinks, `copy_file_range` shares the blocks.
fn clone_range(source: &File, copy: &File, range: Range<u64>) -> io::Result<()> {
    let (mut from, mut to) = (range.start, range.start);
    while from < range.end {
        let length = (range.end - from).min(PIECE_BYTES) as usize;
        if copy_file_range(source, Some(&mut from), copy, Some(&mut to), length)? == 0 {
            return Err(io::Error::other("its file has been truncated"));
        }
    }
    Ok(())
}
