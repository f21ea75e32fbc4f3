//! `farblock read`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use farblock::{Bytes, Error, Location};
use farblock_fabric::Size;
use indicatif::ProgressBar;

use super::sparse;
use super::transfer::{self, Pipeline};
use crate::flags::{Connection, UsageError};

#[derive(clap::Args)]
pub struct Arguments {
    /// ADDRESS/NQN/NSID or ADDRESS/NAME. Several are paths to one namespace
    #[arg(required = true, value_name = "NAMESPACE")]
    paths: Vec<Location>,
    /// The first byte, as in 4096 or 1M
    #[arg(long, value_name = "SIZE", default_value = "0")]
    offset: Size,
    /// How many bytes [default: up to the end]
    #[arg(long, value_name = "SIZE")]
    length: Option<Size>,
    #[command(flatten)]
    connection: Connection,
}

pub fn run(Arguments { paths, offset, length, connection }: Arguments) -> Result<()> {
    // `Stdout` is line-buffered, and would scan the data for newlines.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let to_terminal = output.is_terminal();
    ensure!(
        !to_terminal || length.is_some(),
        UsageError("this would print a whole drive here. Redirect it, or give --length".into())
    );
    let connected = connection.namespace(&paths)?;
    let (namespace, Size(mut offset)) = (&connected.0, offset);
    let size = namespace.info()?.size_bytes;
    let length = length.map_or(size.saturating_sub(offset), |Size(length)| length);
    let end = offset.checked_add(length).filter(|&end| end <= size).with_context(|| {
        format!(
            "{length} bytes at offset {offset} pass the end of the namespace, which has {size} \
             bytes. Use a smaller --offset or --length"
        )
    })?;

    let bar = if to_terminal { ProgressBar::hidden() } else { transfer::progress(Some(length)) };
    // In any other file, a hole would leave old data in the place of zeroes.
    let is_sparse = output.metadata().is_ok_and(|it| it.is_file() && it.len() == 0);
    let mut deliver = |(offset, data): (u64, Result<Bytes, Error>)| {
        let data = data.with_context(|| format!("the read stopped at offset {offset}"))?;
        bar.inc(data.len() as u64);
        let written =
            if is_sparse { sparse::append(&output, &data) } else { output.write_all(&data) };
        written.context("cannot write to standard output")
    };
    let mut reads = Pipeline::new();
    while offset < end {
        let length = transfer::chunk_at(offset).min(end - offset);
        let read = async move { (offset, namespace.read_at(offset, length as usize).await) };
        reads.push(read).map_or(Ok(()), &mut deliver)?;
        offset += length;
    }
    reads.try_for_each(deliver)
}
