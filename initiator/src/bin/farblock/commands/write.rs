//! `farblock write`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farblock::reservation::Kind;
use farblock::{Error, Location, Namespace, blocking};
use farblock_fabric::Size;
use futures_lite::future::block_on;

use super::sparse::{self, Extent};
use super::transfer::{self, Pipeline};
use crate::flags::{Connected, Connection, UsageError};

const INPUT: &str = "cannot read standard input";

/// The most of a hole that one request zeroes, so that the progress bar moves.
const HOLE_STEP_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Arguments {
    /// ADDRESS/NQN/NSID or ADDRESS/NAME. Several are paths to one namespace
    #[arg(required = true, value_name = "NAMESPACE")]
    paths: Vec<Location>,
    /// Where the first byte goes, as in 4096 or 1M
    #[arg(long, value_name = "SIZE", default_value = "0")]
    offset: Size,
    /// Promise that no other host writes to the namespace. Writing part of a block needs that if the
    /// target has no compare-and-write, unless this host has claimed the namespace
    #[arg(long)]
    only_writer: bool,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let Size(start) = arguments.offset;
    let mut input = File::from(io::stdin().as_fd().try_clone_to_owned().context(INPUT)?);
    ensure!(
        !input.is_terminal(),
        UsageError("what you type would overwrite the drive. Use `< FILE` or a pipe".into())
    );
    let length = length_of(&mut input).context(INPUT)?;
    let (connected, allows_partial_blocks) = connect(&arguments)?;
    let (namespace, info) = (&connected.0, connected.0.info()?);
    let size = info.size_bytes;
    ensure!(!info.read_only, Error::ReadOnly);
    let Some(room) = size.checked_sub(start) else {
        bail!(
            "offset {start} is past the end of the namespace, which has {size} bytes. Use a \
             smaller --offset"
        );
    };
    let too_long = |done: &str| {
        anyhow!(
            "the input does not fit: from offset {start} it passes the end of the namespace, which \
             has {size} bytes. {done}. Use less input, a smaller --offset or a larger namespace"
        )
    };
    ensure!(length.is_none_or(|length| length <= room), too_long("Nothing was written"));
    let block = u64::from(info.block_size);
    let partial = |done: &str| {
        anyhow!(
            "the input starts or ends within a block of {block} bytes, and the target has no \
             compare-and-write, so writing it could undo another host's write. {done}. If no other \
             host writes to the namespace, add --only-writer"
        )
    };
    let is_refused = |bytes: u64| !allows_partial_blocks && !bytes.is_multiple_of(block);
    ensure!(!is_refused(start) && !length.is_some_and(is_refused), partial("Nothing was written"));

    let bar = transfer::progress(length);
    let finish_write = |(offset, length, outcome): (u64, u64, Result<(), Error>)| {
        bar.inc(length);
        outcome.with_context(|| format!("the write failed at or after offset {offset}"))
    };
    let (mut writes, mut offset) = (Pipeline::new(), start);
    let mut is_cut = false;
    let has_holes = length.is_some() && input.metadata().is_ok_and(|it| it.is_file());
    // Where on the disk the input's next hole may begin.
    let mut data_end = if has_holes { start } else { u64::MAX };
    let overflows = loop {
        let room = size - offset;
        let longest = HOLE_STEP_BYTES.min(room);
        match (offset == data_end).then(|| sparse::next_extent(&input, offset, block, longest)) {
            Some(Ok(Extent::Hole(length))) => {
                let zero =
                    async move { (offset, length, namespace.write_zeroes(offset, length).await) };
                writes.push(zero).map_or(Ok(()), finish_write)?;
                (offset, data_end) = (offset + length, offset + length);
                continue;
            }
            Some(Ok(Extent::Data(length))) => data_end = offset + length,
            Some(Err(error)) => break Err(error),
            None => {}
        }
        let chunk = transfer::chunk_at(offset).min(data_end - offset);
        // For the last chunk, one extra byte shows whether the input is too long.
        let limit = if room <= chunk { room + 1 } else { chunk };
        let mut data = Vec::with_capacity(limit as usize);
        let read = match (&input).take(limit).read_to_end(&mut data) {
            Ok(read) => read as u64,
            Err(error) => break Err(error),
        };
        ensure!(read <= room || offset > start, too_long("Nothing was written"));
        let mut length = read.min(room);
        if is_refused(length) {
            (length, is_cut) = (length - length % block, true);
        }
        data.truncate(length as usize);
        let write = async move { (offset, length, namespace.write_at(offset, data).await) };
        writes.push(write).map_or(Ok(()), finish_write)?;
        offset += length;
        if read < limit || read > room {
            break Ok(read > room);
        }
    };
    writes.try_for_each(finish_write)?;
    block_on(namespace.flush()).context("the data was sent, but may not be durable")?;

    let written = offset - start;
    ensure!(
        !overflows.with_context(|| format!("{INPUT} after {written} bytes, which were written"))?,
        too_long(&format!("Its first {written} bytes were written"))
    );
    ensure!(!is_cut, partial(&format!("Its first {written} bytes were written")));
    Ok(())
}

/// Connects, and returns whether writing part of a block is safe.
fn connect(arguments: &Arguments) -> Result<(Connected, bool), Error> {
    let options = arguments.connection.one_shot_options()?;
    let connect = |only_writer| {
        let options = options.clone().only_writer(only_writer);
        blocking::Namespace::connect_with(&arguments.paths, &options).map(|it| Connected(it.into()))
    };
    let connected = connect(arguments.only_writer)?;
    let info = connected.0.info()?;
    if arguments.only_writer || info.max_compare_and_write_bytes > 0 {
        Ok((connected, true))
    } else if info.can_reserve && is_claimed(&connected.0)? {
        Ok((connect(true)?, true))
    } else {
        Ok((connected, false))
    }
}

/// Whether this host holds a reservation that keeps all others from writing.
fn is_claimed(namespace: &Namespace) -> Result<bool, Error> {
    let report = block_on(namespace.reservations())?;
    Ok(matches!(report.kind, Some(Kind::WriteExclusive | Kind::ExclusiveAccess))
        && report.registrant(namespace.host().id()).is_some_and(|this| this.holds))
}

/// How much is left of `input`, if that can be known without reading it.
fn length_of(input: &mut File) -> io::Result<Option<u64>> {
    let metadata = input.metadata()?;
    // Files under /proc report a size of 0.
    if !(metadata.is_file() && metadata.len() > 0 || metadata.file_type().is_block_device()) {
        return Ok(None);
    }
    let here = input.stream_position()?;
    let end = input.seek(SeekFrom::End(0))?;
    input.seek(SeekFrom::Start(here))?;
    Ok(Some(end.saturating_sub(here)))
}
