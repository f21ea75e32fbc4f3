//! `farblock disconnect`.

use std::path::PathBuf;

use anyhow::{Context, bail};
use farblock_fuse::FINISH_LIMIT;

use crate::attachment::Peer;
use crate::{devices, mount_table};

#[derive(clap::Args)]
pub struct Arguments {
    /// The block device, or the mounted folder
    #[arg(value_name = "DEVICE|DIR")]
    path: PathBuf,
    /// Go ahead even if it is in use. Its I/O then fails
    #[arg(long)]
    force: bool,
    /// First unmount the file systems that are on the device
    #[arg(long, conflicts_with = "force")]
    unmount: bool,
}

pub fn run(Arguments { path, force, unmount }: Arguments) -> anyhow::Result<()> {
    let Some(entry) = mount_table::find(&path)? else {
        let number = devices::number_of(&path).with_context(|| {
            let path = path.display();
            format!(
                "{path} is not a Farblock mount or device. `farblock list` shows those that are"
            )
        })?;
        return devices::disconnect(number, force, unmount);
    };
    let peer = Peer::all()?.into_iter().find(|peer| peer.report.device == entry.device);
    let ask = if force { Peer::stop } else { Peer::watch };
    let watch = peer.and_then(|peer| ask(&peer).ok());
    if !force {
        entry.unmount()?;
    }
    let outcome = watch.map(|watch| watch.outcome(FINISH_LIMIT + FINISH_LIMIT / 2));
    if force {
        // A server that answers has done this itself.
        entry.abort()?;
    }
    match outcome {
        // The server is dead, stopped or another user's. The mount is gone all the same.
        None => Ok(()),
        Some(Some(outcome)) => outcome,
        Some(None) => bail!(
            "{} is unmounted, but its process did not confirm that it has flushed and ended. \
             `farblock list` shows whether it still runs",
            path.display()
        ),
    }
}
