//! `farblockd volume export` and `import`. This process reads or writes the file, and the daemon
//! the pool.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use farblock_target::sys::durable;
use farblock_target_api::volume::{self, Name};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::NamedTempFile;
use tokio::signal::unix::{SignalKind, signal};

use super::common::{Call, DaemonArgs};
use super::snapshot::wrong_call;
use crate::output::print_outcome;

#[derive(Args)]
pub struct Export {
    /// The snapshot
    #[arg(value_name = "VOLUME@SNAPSHOT")]
    snapshot: Name,
    /// A new file, which appears only once it is whole [default: standard output]
    file: Option<PathBuf>,
    /// Write only what has changed since this snapshot of the same volume
    #[arg(long, value_name = "SNAPSHOT")]
    since: Option<String>,
    #[command(flatten)]
    daemon: DaemonArgs,
}

#[derive(Args)]
pub struct Import {
    /// The volume, which a full backup creates
    name: Name,
    /// [default: standard input]
    file: Option<PathBuf>,
    /// The pool for a new volume [default: the only one]
    #[arg(long)]
    pool: Option<String>,
    /// Let several hosts write to a new volume
    #[arg(long)]
    shared: bool,
    /// Replace what the volume holds, even if that is in no snapshot
    #[arg(long)]
    overwrite: bool,
    /// Go on even if a host is using the volume
    #[arg(long)]
    force: bool,
    /// Take the output of `rbd export-diff`, in which damage cannot be noticed
    #[arg(long)]
    no_checksum: bool,
    #[command(flatten)]
    call: Call,
}

impl Export {
    pub async fn run(self) -> Result<()> {
        if self.snapshot.snapshot().is_none() {
            wrong_call(
                "only a snapshot can be exported. Take one with `farblockd snapshot create`",
            );
        }
        let Some(path) = self.file.as_deref().filter(|&it| it != "-") else {
            if io::stdout().is_terminal() {
                wrong_call("a backup is not text. Name a file, or redirect the output");
            }
            return self.write(&io::stdout().as_fd().try_clone_to_owned()?.into()).await;
        };
        let failed = || format!("cannot write {}", path.display());
        ensure!(
            !path.exists(),
            "{} exists already. Give a new name, or redirect the output",
            path.display()
        );
        let folder = path.parent().filter(|&it| it != "").unwrap_or(Path::new("."));
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let prefix = format!("{}.partial-", path.file_name().unwrap_or_default().display());
        let draft = NamedTempFile::with_prefix_in(prefix, folder).with_context(failed)?;
        tokio::select! {
            written = self.write(draft.as_file()) => written.with_context(|| format!("there is no backup in {}", path.display()))?,
            _ = interrupt.recv() => bail!("interrupted, so there is no backup in {}", path.display()),
            _ = terminate.recv() => bail!("stopped, so there is no backup in {}", path.display()),
        }
        draft.persist_noclobber(path).map_err(|it| it.error).with_context(failed)?;
        durable::sync_folder(folder).with_context(failed)
    }

    async fn write(&self, mut output: &File) -> Result<()> {
        const FAILED: &str = "cannot write the backup";
        let own = format!("{}@", self.snapshot.volume());
        let since = self
            .since
            .as_deref()
            .map(|it| it.strip_prefix(&own).unwrap_or(it).trim_start_matches('@'));
        if since.is_some_and(|it| it.contains('@')) {
            bail!("--since takes a snapshot of {}", self.snapshot.volume());
        }
        let mut export = self.daemon.client()?.export(&self.snapshot, since).await?;
        let bar = progress(export.estimated_bytes);
        while let Some(bytes) =
            export.next().await.context("the backup is incomplete. See the daemon's log")?
        {
            output.write_all(&bytes).context(FAILED)?;
            bar.inc(bytes.len() as u64);
        }
        if output.metadata()?.is_file() {
            output.sync_all().context(FAILED)?;
        }
        Ok(())
    }
}

impl Import {
    pub async fn run(self) -> Result<()> {
        let Self { name, file, pool, shared, overwrite, force, no_checksum, call } = self;
        let input = match file.filter(|it| it.as_os_str() != "-") {
            Some(path) => {
                File::open(&path).with_context(|| format!("cannot read {}", path.display()))?
            }
            None if io::stdin().is_terminal() => wrong_call("name a file, or redirect the input"),
            None => io::stdin().as_fd().try_clone_to_owned()?.into(),
        };
        let bar = progress(input.metadata().ok().filter(|it| it.is_file()).map(|it| it.len()));
        let options = volume::Import { pool, shared, overwrite, force, no_checksum };
        let answer = call.daemon.client()?.import_json(&name, &options, bar.wrap_read(input)).await;
        bar.finish_and_clear();
        print_outcome(&answer?, call.json, false)
    }
}

/// A bar on standard error, which shows only on a terminal.
fn progress(total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (
            ProgressBar::new(total),
            "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
        ),
        None => (ProgressBar::no_length(), "{spinner} {bytes}, {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are well formed");
    bar.with_style(style).with_finish(ProgressFinish::AndClear)
}
