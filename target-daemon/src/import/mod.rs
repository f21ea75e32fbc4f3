//! `farblockd import`: converting the configuration of the kernel's target.
//!
//! What would let in more hosts, drop their reservations, or change a disk under them, is refused.
//! Any other difference is a warning, and a comment in the result.

mod ports;
mod saved;
mod subsystems;
#[cfg(test)]
mod tests;
mod writer;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use farblock_fabric::key_file;
use farblock_nvme::Nqn;
use farblock_target_core::export::{Key, WriteCache};

use crate::config;
use crate::sys::{absolute_text, bounded, durable};
use saved::Saved;
use subsystems::SubsystemWriter;
use writer::ConfigWriter;

#[derive(Args, Default)]
pub struct Import {
    /// What `nvmetcli save` wrote
    #[arg(value_name = "FILE.json")]
    file: PathBuf,
    /// Take only the port with this ID, and its subsystems. May be repeated
    #[arg(long = "port", value_name = "ID")]
    ports: Vec<u32>,
    /// Serve every subsystem at every port, where the kernel kept them apart
    #[arg(long)]
    merge_ports: bool,
    /// Whether a write is durable when it completes (through), or at the next flush (back)
    #[arg(long, value_name = "through|back", default_value = "through")]
    #[arg(value_parser = config::write_cache)]
    write_cache: WriteCache,
    /// Save the keys of hosts in this folder, such as /etc/farblock/keys
    #[arg(long, value_name = "DIR", value_parser = absolute_text)]
    key_dir: Option<String>,
    /// Accept that hosts lose the reservations and registrations that they have in the kernel
    #[arg(long)]
    drop_reservations: bool,
    /// Let a host in by its NQN alone if neither the file nor the kernel says whether it has a key
    #[arg(long)]
    assume_no_keys: bool,
}

/// The kernel's running target, if there is one. It knows what nvmetcli doesn't save.
#[derive(Clone, Copy)]
struct Configfs<'a>(&'a Path);

impl Import {
    pub fn run(&self) -> Result<()> {
        let read = bounded::read(&self.file).map_err(Into::into);
        let writer = read
            .and_then(|bytes| self.convert(&bytes, Configfs("/sys/kernel/config/nvmet".as_ref())))
            .with_context(|| format!("cannot import {}", self.file.display()))?;
        for (path, key) in &writer.keys {
            save(path.as_ref(), key).with_context(|| format!("cannot save a key as {path}"))?;
        }
        writer.notes.iter().for_each(|note| tracing::warn!("{note}"));
        io::stdout().write_all(writer.text.as_bytes()).context("cannot write to standard output")
    }

    fn convert(&self, bytes: &[u8], running: Configfs<'_>) -> Result<ConfigWriter> {
        let (saved, mut writer) = (Saved::parse(bytes)?, ConfigWriter::default());
        if saved.subsystems.is_empty() {
            bail!("it has no subsystems. Run `nvmetcli save` while the kernel's target is set up");
        }
        writer.comment("Imported from the kernel's target by `farblockd import`.");
        if self.write_cache == WriteCache::Through {
            writer.note(
                "the kernel completes a write while it is in the drive's cache, and Farblock once \
                 it is durable, which is slower on a drive with a volatile cache. To keep the \
                 kernel's way, import with --write-cache back"
                    .to_owned(),
            );
        }
        let usual = Nqn::discovery();
        if let Some(own) = saved.discovery.text("nqn").filter(|&own| own != usual.as_str()) {
            writer.note(format!("discovery answers to {usual} only, and not to {own}"));
        }
        let ports = ports::choose(&saved, self, &mut writer)?;
        let mut served = Vec::new();
        for subsystem in &saved.subsystems {
            let nqn = &subsystem.nqn;
            if ports.iter().any(|port| port.serves(nqn)) {
                served.push(subsystem);
            } else {
                writer.note(format!("{nqn} is left out, because no imported port serves it"));
            }
        }
        served.sort_by_key(|subsystem| &subsystem.nqn);
        for port in &ports {
            port.write(&served, &mut writer).with_context(|| format!("port {}", port.id))?;
        }
        ports::write_referrals(&ports, &mut writer);
        let mut subsystems =
            SubsystemWriter { saved: &saved, flags: self, running, writer: &mut writer };
        for subsystem in served {
            let own = Vec::from_iter(ports.iter().filter(|it| it.serves(&subsystem.nqn)));
            let is_limited = own.len() < ports.len() && !self.merge_ports;
            ensure!(
                is_limited || own.iter().any(|it| !it.tls) || ports.iter().all(|it| it.tls),
                "{} is served only with TLS, and --merge-ports would serve it in the clear too. \
                 Leave that flag out",
                subsystem.nqn
            );
            subsystems
                .subsystem(subsystem, is_limited.then_some(&own))
                .with_context(|| subsystem.nqn.clone())?;
        }
        Ok(writer)
    }
}

/// Saves a key. An existing file is never replaced, and must hold the same key.
fn save(path: &Path, key: &Key) -> Result<()> {
    if path.exists() {
        let found = key_file::read::<Key>(path).context("a file is there already")?;
        ensure!(
            found.keys.current == *key,
            "that file holds another key. Move it away, or give another --key-dir"
        );
        return Ok(());
    }
    durable::create_folder(path.parent().unwrap_or(path))?;
    Ok(key_file::create(path, key)?)
}

impl Configfs<'_> {
    fn has_host(self, host: &str) -> bool {
        !host.contains('/') && self.0.join("hosts").join(host).is_dir()
    }

    /// An attribute, unless it is absent or blank.
    fn attribute(self, path: &[&str]) -> Option<String> {
        if path.iter().any(|name| name.contains('/')) {
            return None;
        }
        let text = fs::read_to_string(self.0.join(path.join("/"))).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }
}
