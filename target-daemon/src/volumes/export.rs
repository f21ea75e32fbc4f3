//! Writing a snapshot, or its changes since another, as a stream.

use std::io::{BufWriter, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use farblock_backend::drive::is_zero;
use farblock_target_api::Error;
use farblock_target_api::volume::Name;
use uuid::Uuid;

use super::diff::{Header, PIECE_BYTES, Piece, Trailer, Writer};
use super::{Volumes, with_code};
use crate::pool::{Changes, ImageFile};

/// Blocks of this size that hold only zeroes are not written as data.
const ZERO_BYTES: usize = 4096;

/// An export that is ready to be written. Its snapshots cannot be deleted meanwhile.
pub struct Export {
    header: Header,
    trailer: Trailer,
    changes: Changes,
    file: Box<dyn ImageFile>,
    _pins: Vec<Arc<Uuid>>,
}

impl Volumes {
    pub fn export(&self, name: &Name, since: Option<&Name>) -> Result<Export, Error> {
        self.prepare_export(name, since).map_err(with_code)
    }

    fn prepare_export(&self, name: &Name, since: Option<&Name>) -> Result<Export> {
        let guard = self.change_lock.lock();
        let snapshot = self.get_snapshot(name)?;
        let base = since.map(|since| self.get_snapshot(since)).transpose()?;
        let _pins = base.iter().chain([&snapshot]).map(|it| self.pin(it)).collect();
        drop(guard);

        let (record, pool, base) = (&snapshot.record, &snapshot.pool, base.map(|it| it.record));
        let changes =
            pool.changes(base.as_deref(), record).with_context(|| format!("cannot map {name}"))?;
        let short = |name: &Name| name.snapshot().map(str::to_owned);
        Ok(Export {
            header: Header {
                from: since.and_then(short),
                to: short(name),
                size_bytes: record.size_bytes,
            },
            trailer: Trailer {
                from: base.and_then(|it| it.contents),
                to: record.contents.unwrap_or(record.uuid),
                block_size: record.block_size,
            },
            changes,
            file: pool.open_image(record, false)?,
            _pins,
        })
    }
}

impl Export {
    pub fn estimated_bytes(&self) -> u64 {
        self.changes.data.iter().map(|range| range.end - range.start).sum()
    }

    pub fn write(self, output: impl Write) -> Result<()> {
        let mut writer = Writer::new(BufWriter::with_capacity(1 << 20, output), &self.header)?;
        let mut buffer = vec![0; PIECE_BYTES];
        for range in self.changes.holes {
            writer.write(Piece::Zeroes(range))?;
        }
        for range in self.changes.data {
            for mut offset in range.clone().step_by(PIECE_BYTES) {
                let piece = &mut buffer[..(range.end - offset).min(PIECE_BYTES as u64) as usize];
                self.file.read(piece, offset).context("cannot read the snapshot")?;
                let (blocks, mut rest) =
                    (Vec::from_iter(piece.chunks(ZERO_BYTES).map(is_zero)), &*piece);
                for run in blocks.chunk_by(PartialEq::eq) {
                    let bytes = rest
                        .split_off(..rest.len().min(run.len() * ZERO_BYTES))
                        .expect("it is in range");
                    let end = offset + bytes.len() as u64;
                    if !run[0] {
                        writer.write(Piece::Data { offset, bytes })?;
                    } else if self.header.from.is_some() {
                        writer.write(Piece::Zeroes(offset..end))?;
                    }
                    offset = end;
                }
            }
        }
        self.file.sync()?;
        writer.finish(self.trailer)?;
        Ok(())
    }
}
