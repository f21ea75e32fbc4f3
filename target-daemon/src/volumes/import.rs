//! Applying a stream to a volume, whole or not at all.
//!
//! The stream is written to a draft, while other changes go on. Only once all of it has been
//! checked does the draft become the volume, together with the snapshot that the stream ends in.

use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farblock_backend::drive::{BLOCK_BYTES, is_block_size};
use farblock_fabric::Size;
use farblock_target_api::ErrorCode::{AlreadyExists, DamagedStream, WrongBase};
use farblock_target_api::volume::{Import, Name, Rollback};
use farblock_target_api::{Error, Flags, Outcome};
use uuid::Uuid;

use super::catalog::{Image, OpenPool, require_volume_name};
use super::diff::{Header, Piece, Reader, StreamError, Trailer};
use super::draft::{Draft, commit};
use super::rollback::{describe_new_shape, holds};
use super::snapshot::snapshot_of;
use super::update::MAX_BYTES;
use super::{Volumes, answer, invalid};
use crate::pool::{ImageFile, Record};

/// The draft is flushed this often, so that an import does not fill the page cache.
const FLUSH_BYTES: usize = 64 << 20;

/// Where a stream goes, as things stood when it began.
struct Destination {
    pool: Arc<OpenPool>,
    volume: Option<Arc<Record>>,
    base: Option<Arc<Record>>,
    /// The snapshot that the stream ends in.
    end: Option<Name>,
    /// The image that an earlier import of a stream with this end has made.
    earlier: Option<Arc<Record>>,
    _pin: Option<Arc<Uuid>>,
}

impl Volumes {
    pub fn import(
        &self,
        name: &Name,
        options: &Import,
        stream: impl Read,
    ) -> Result<Outcome, Error> {
        answer(self.apply_stream(name, options, stream), Flags::default())
    }

    fn apply_stream(&self, name: &Name, options: &Import, stream: impl Read) -> Result<Outcome> {
        let flags = Flags { force: options.force, ..Flags::default() };
        let (header, mut reader) = Reader::new(stream).map_err(refusal)?;
        let to = self.destination(name, options, &header)?;
        if let Some(earlier) = &to.earlier {
            return self.repeat(name, earlier, finish(reader, options)?, options);
        }
        let failed = || format!("cannot write to pool {}", to.pool.name);
        let mut draft = to.draft(name, header.size_bytes).with_context(failed)?;
        let file = to.pool.open_image(&draft.record, true)?;
        let mut unflushed = 0;
        while let Some(piece) = reader.piece().map_err(refusal)? {
            write(&*file, piece, &mut unflushed).with_context(failed)?;
        }
        let trailer = finish(reader, options)?;
        file.sync().with_context(failed)?;
        drop(file);

        let base = to.base.as_deref();
        if let Some((trailer, base)) = trailer.zip(base) {
            let refusal = format!(
                "the stream starts from another snapshot than this {}, though one of the same name",
                base.name
            );
            ensure!(trailer.from == base.contents, WrongBase.with(refusal));
        }
        let block_size = trailer.map(|it| it.block_size).or(base.map(|it| it.block_size));
        ensure!(
            block_size.is_none_or(is_block_size),
            DamagedStream.with("the stream has no valid block size")
        );
        draft.fit_blocks(block_size)?;
        ensure!(
            draft.record.size_bytes == header.size_bytes,
            "the stream's size is no whole number of blocks"
        );
        let contents = trailer.map_or_else(Uuid::new_v4, |it| it.to);
        (draft.record.origin, draft.record.contents) = (to.end.clone(), Some(contents));

        let _guard = self.lock(vec![to.pool.clone()])?;
        let volume = self.find(name)?;
        let end = to.end.as_ref().filter(|_| to.pool.takes_snapshots());
        ensure!(
            volume.as_ref().map(|it| it.record.uuid) == to.volume.as_ref().map(|it| it.uuid)
                && end.map(|end| self.find(end)).transpose()?.flatten().is_none()
                && self.pool(Some(&to.pool.name)).is_ok_and(|it| Arc::ptr_eq(&it, &to.pool)),
            "{name} has been changed during the import. Try again"
        );
        draft.record.shared = options.shared;
        if let Some(volume) = &volume {
            draft.record = volume.record.replaced_by(draft.record.clone());
        }
        let snapshot = end.map(|end| {
            Draft::copy(&draft.record, snapshot_of(&draft.record, end.clone(), contents), &to.pool)
        });
        let drafts =
            Vec::from_iter(snapshot.transpose().with_context(failed)?.into_iter().chain([draft]));
        let (mut changes, mut warnings) = (Vec::new(), Vec::new());
        match volume {
            Some(volume) => {
                warnings.extend(self.check_unused(&volume, flags)?);
                warnings.extend(
                    drafts.last().and_then(|it| describe_new_shape(&volume.record, &it.record)),
                );
                self.replace(volume, drafts, |volume| {
                    check_base(volume, base, options)?;
                    self.check_unused(volume, flags).map(drop)
                })?;
                changes.push(format!("give {name} the contents of the stream, as a new namespace"));
            }
            None => {
                self.serve(commit(drafts)?)?;
                let size = Size(header.size_bytes).exact();
                changes.push(format!("create volume {name} in pool {}: {size}", to.pool.name));
            }
        }
        changes.extend(end.map(|end| format!("take snapshot {end}")));
        Ok(Outcome { warnings, ..self.outcome(changes, [name]) })
    }

    /// Refuses what can be refused before the stream has been read.
    fn destination(&self, name: &Name, options: &Import, header: &Header) -> Result<Destination> {
        require_volume_name(name)?;
        let is_sound = header.size_bytes <= MAX_BYTES
            && header.size_bytes.is_multiple_of((*BLOCK_BYTES.start()).into());
        ensure!(is_sound, DamagedStream.with("the stream's size is none that a volume can have"));
        let named = |short: &String| {
            name.at(short).map_err(|error| DamagedStream.with(format!("in the stream, {error}")))
        };
        let [from, end] = [&header.from, &header.to].map(|it| it.as_ref().map(named).transpose());
        let (from, end, guard) = (from?, end?, self.lock_for(&[name], options.pool.as_deref())?);
        let volume = self.find(name)?;
        let pool = match &volume {
            Some(volume) => volume.pool.clone(),
            None if from.is_some() => bail!(WrongBase.with(format!(
                "the stream holds only changes, and there is no volume {name}. Import the full backup first"
            ))),
            None => self.check_name_is_free(name).and(self.check_room()).and(self.pool(options.pool.as_deref()))?,
        };
        ensure!(
            options.pool.as_ref().is_none_or(|it| *it == pool.name),
            invalid(format!(
                "{name} is in pool {}. Import the stream under another name",
                pool.name
            ))
        );
        let earlier = match (&end, &volume) {
            (Some(end), _) if pool.takes_snapshots() => self.find(end)?,
            (Some(_), Some(volume)) if volume.record.origin == end && !options.overwrite => {
                Some(volume.clone())
            }
            _ => None,
        };
        let mut base = None;
        if let Some(from) = from.filter(|_| earlier.is_none()) {
            pool.require_snapshots().context("only a full stream can be imported here")?;
            let missing = format!(
                "the stream starts from {from}, and there is no such snapshot. Import the backups in order"
            );
            base = Some(self.find(&from)?.ok_or_else(|| WrongBase.with(missing))?);
        }
        let (_pin, base) = base.map(|it| (self.pin(&it), it.record)).unzip();
        let replaced = volume.as_ref().filter(|_| earlier.is_none());
        let flags = Flags { force: options.force, ..Flags::default() };
        replaced.map(|it| self.check_unused(it, flags)).transpose()?;
        drop(guard);
        replaced.map(|it| check_base(it, base.as_deref(), options)).transpose()?;
        let [volume, earlier] = [volume, earlier].map(|it| it.map(|it| it.record));
        Ok(Destination { pool, volume, base, end, earlier, _pin })
    }

    /// Answers a stream whose end is here already.
    fn repeat(
        &self,
        name: &Name,
        earlier: &Record,
        trailer: Option<Trailer>,
        options: &Import,
    ) -> Result<Outcome> {
        let own = &earlier.name;
        ensure!(
            trailer.is_some_and(|it| Some(it.to) == earlier.contents),
            AlreadyExists.with(format!(
                "{own} exists already, and is not what the stream ends in. If you no longer need it, \
                 delete it and repeat the import"
            ))
        );
        if let Some(snapshot) = own.snapshot().filter(|_| options.overwrite) {
            let _guard = self.lock_for(&[name], None)?;
            let rollback = Rollback { snapshot: snapshot.to_owned(), uuid: None };
            return self.rollback(
                name,
                &rollback,
                Flags { force: options.force, ..Flags::default() },
            );
        }
        let warning = format!("{own} has this backup already");
        let remedy = format!("To return {name} to it, give --overwrite");
        ensure!(
            own == name || holds(&self.get(name)?, Some(earlier))?,
            AlreadyExists.with(format!("{warning}, and {name} differs from it. {remedy}"))
        );
        let warning = if own == name {
            format!("{name} was given this backup already. {remedy}")
        } else {
            warning
        };
        Ok(Outcome { warnings: vec![warning], ..self.outcome(Vec::new(), [name]) })
    }
}

impl Destination {
    /// A draft of `bytes` that holds what the stream starts from.
    fn draft(&self, name: &Name, bytes: u64) -> Result<Draft> {
        let Some(base) = &self.base else {
            return Draft::empty(
                Record::new(name.clone(), bytes, *BLOCK_BYTES.start()),
                &self.pool,
            );
        };
        let mut draft = Draft::copy(base, Record::copy_of(base, name.clone()), &self.pool)?;
        // A logical volume keeps its size, and what lies beyond the new end must not come back.
        self.pool.open_image(&draft.record, true)?.zero(bytes..base.size_bytes)?;
        self.pool.resize(&draft.record, bytes)?;
        draft.record.size_bytes = bytes;
        Ok(draft)
    }
}

/// An import replaces the volume, so it must not hold anything that the stream knows nothing of.
fn check_base(volume: &Image, base: Option<&Record>, options: &Import) -> Result<()> {
    if options.overwrite || holds(volume, base)? {
        return Ok(());
    }
    let name = &volume.record.name;
    let fault =
        base.map_or("holds data".to_owned(), |base| format!("has changed since {}", base.name));
    bail!(WrongBase.with(format!(
        "{name} {fault}, and the import would lose that. Take a snapshot if you need it, and give \
         --overwrite (overwrite=true in the API)"
    )))
}

fn write(file: &dyn ImageFile, piece: Piece<'_>, unflushed: &mut usize) -> Result<()> {
    match piece {
        Piece::Zeroes(range) => file.zero(range)?,
        Piece::Data { offset, bytes } => {
            file.write(bytes, offset)?;
            *unflushed += bytes.len();
        }
    }
    if *unflushed >= FLUSH_BYTES {
        *unflushed = 0;
        file.sync()?;
    }
    Ok(())
}

fn finish(reader: Reader<impl Read>, options: &Import) -> Result<Option<Trailer>> {
    let trailer = reader.finish().map_err(refusal)?;
    ensure!(
        trailer.is_some() || options.no_checksum,
        DamagedStream.with(
            "the stream has no checksum, so it may be cut short. If `rbd export-diff` wrote it, give \
             --no-checksum (no_checksum=true in the API)"
        )
    );
    Ok(trailer)
}

fn refusal(error: StreamError) -> Error {
    DamagedStream.with(format!("{error}. Nothing has changed"))
}
