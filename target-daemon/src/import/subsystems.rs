//! Subsystems, with their hosts and namespaces.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farblock_nvme::auth::Key;
use farblock_target_core::export::{NamespaceExport, SubsystemExport, WriteCache};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use uuid::Uuid;

use super::ports::Port;
use super::saved::{Namespace, Saved, Subsystem};
use super::writer::ConfigWriter;
use super::{Configfs, Import};
use crate::config;

/// The kernel serves a file in the blocks of its file system, up to this size.
const FILE_BLOCK_BYTES: u64 = 4096;

/// What is percent-encoded when a host's NQN becomes the name of its key file.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b':').remove(b'_');

const ATTRIBUTES: &[&str] = &[
    "allow_any_host",
    "cntlid_max",
    "cntlid_min",
    "firmware",
    "ieee_oui",
    "model",
    "pi_enable",
    "qid_max",
    "serial",
    "subsys_vendor_id",
    "vendor_id",
    "version",
];

pub struct SubsystemWriter<'a> {
    pub saved: &'a Saved,
    pub flags: &'a Import,
    pub running: Configfs<'a>,
    pub writer: &'a mut ConfigWriter,
}

impl SubsystemWriter<'_> {
    /// `ports` are those that serve it, unless all do.
    pub fn subsystem(&mut self, subsystem: &Subsystem, ports: Option<&[&Port<'_>]>) -> Result<()> {
        let (nqn, attr) = (&subsystem.nqn, &subsystem.attr);
        for passthru in &subsystem.passthru {
            // nvmetcli doesn't save whether it is enabled.
            let enabled = passthru.enable.as_ref().map_or(Ok(true), |it| it.flag("enable"))?;
            if let Some(path) = passthru.device.text("path").filter(|_| enabled) {
                bail!(
                    "it passes hosts' commands through to {path}, which Farblock never does. \
                     Remove the subsystem from the file, and export that drive's namespaces"
                );
            }
        }
        self.writer.table("subsystem");
        self.writer.unique("nqn", config::subsystem_nqn(nqn).map_err(|it| anyhow!(it))?, nqn)?;
        match attr.text("serial") {
            Some(serial) => {
                let serial = config::serial(serial).map_err(|it| anyhow!("serial: {it}"))?;
                self.check_current(&["subsystems", nqn, "attr_serial"], &serial, nqn)?;
                self.writer.string("serial", serial);
            }
            None => self.writer.note(format!(
                "{nqn} has no serial number in the file, so it gets a new one. To keep the one \
                 that hosts know, run `nvmetcli save` and import that"
            )),
        }
        let model = config::model(attr.text("model").unwrap_or("Linux"));
        self.writer.string("model", model.map_err(|it| anyhow!("model: {it}"))?);
        self.controller_ids(subsystem)?;
        if let Some(ports) = ports {
            let names = ports.iter().map(|it| config::string(&it.address.to_string()).to_string());
            self.writer.key("listeners", format!("[{}]", Vec::from_iter(names).join(", ")));
        }

        if attr.flag("pi_enable")? {
            self.writer.note(format!("{nqn} no longer offers protection information"));
        }
        if let Some(queues) = attr.text("qid_max").filter(|&queues| queues != "128") {
            self.writer.note(format!("{nqn} no longer holds hosts to {queues} queues"));
        }
        let is_set = |name: &&str| {
            attr.text(name).is_some_and(|it| it.chars().any(|digit| !"0x".contains(digit)))
        };
        let vendor = ["ieee_oui", "vendor_id", "subsys_vendor_id"].into_iter().filter(is_set);
        for name in vendor.chain(attr.names_other_than(ATTRIBUTES)) {
            self.writer.note(format!("the setting {name} of {nqn} is left out"));
        }
        self.hosts(subsystem)?;

        let mut namespaces = BTreeMap::new();
        for namespace in &subsystem.namespaces {
            let id = namespace.nsid.number("nsid", 1..=NamespaceExport::MAX_ID)?;
            let earlier = namespaces.insert(id, namespace);
            ensure!(earlier.is_none(), "it has namespace {id} twice. Remove one");
        }
        namespaces.into_iter().try_for_each(|(id, namespace)| {
            self.namespace(nqn, id, namespace).with_context(|| format!("namespace {id}"))
        })
    }

    fn controller_ids(&mut self, subsystem: &Subsystem) -> Result<()> {
        let (least, most) = SubsystemExport::CONTROLLER_IDS.into_inner();
        let (least, most) = (u32::from(least), u32::from(most));
        let id = |name, least, usual| {
            subsystem.attr.get(name).map_or(Ok(usual), |id| id.number(name, least..=most))
        };
        let first = id("cntlid_min", least, least)?;
        let ids = [first, id("cntlid_max", first, most)?];
        if ids != [least, most] {
            self.writer.key("controller_ids", format!("{ids:?}"));
        }
        Ok(())
    }

    fn hosts(&mut self, subsystem: &Subsystem) -> Result<()> {
        let (nqn, hosts) = (&subsystem.nqn, BTreeSet::from_iter(&subsystem.allowed_hosts));
        match (subsystem.attr.flag("allow_any_host")?, hosts.is_empty()) {
            (true, true) => self.writer.key("allow_any_host", true),
            (true, false) => self.writer.note(format!(
                "{nqn} lets in only its listed hosts, since the kernel refuses allow_any_host \
                 beside a list"
            )),
            (false, _) => {}
        }
        for host in hosts {
            let parsed =
                config::host_nqn(host).map_err(|fault| anyhow!("host {host:?}: {fault}"))?;
            let saved = self.saved.hosts.iter().find(|it| it.nqn == *host);
            let keys = saved.and_then(|it| it.dhchap.as_ref());
            let key = |name| {
                let running =
                    || self.running.attribute(&["hosts", host, &format!("dhchap_{name}")]);
                let text = keys.and_then(|it| it.text(name)).map(str::to_owned).or_else(running);
                let key = text.map(|text| text.parse::<Key>()).transpose();
                key.with_context(|| format!("the {name} of {host}"))
            };
            let (own, controller) = (key("key")?, key("ctrl_key")?);
            self.writer.table("subsystem.host");
            self.writer.string("nqn", &parsed);
            // The kernel ignores a controller key unless the host has a key too.
            if let Some(own) = own {
                let Some(folder) = &self.flags.key_dir else {
                    bail!(
                        "the host {parsed} has a key, which belongs in a file. Say where with \
                         --key-dir"
                    );
                };
                let stem = format!("{folder}/{}", utf8_percent_encode(parsed.as_str(), ESCAPED));
                self.writer.key_file("dhchap_key_file", format!("{stem}.key"), own);
                if let Some(key) = controller {
                    let path = format!("{stem}.controller.key");
                    self.writer.key_file("dhchap_controller_key_file", path, key);
                }
            } else if keys.is_none() && !self.running.has_host(host) {
                ensure!(
                    self.flags.assume_no_keys,
                    "the file doesn't say whether {host} has a key, so whoever gives that name \
                     might get in. Import on the storage node while the kernel's target is set up. \
                     If it has no key, give --assume-no-keys"
                );
                self.writer.note(format!(
                    "the file doesn't say whether {host} has a key. It is now admitted to {nqn} by \
                     its NQN alone"
                ));
            }
        }
        Ok(())
    }

    fn namespace(&mut self, nqn: &str, id: u32, namespace: &Namespace) -> Result<()> {
        let (name, device) = (format!("namespace {id} of {nqn}"), &namespace.device);
        let folder = id.to_string();
        let attribute = |name| ["subsystems", nqn, "namespaces", &folder, name];
        self.writer.is_disabled =
            !namespace.enable.as_ref().map_or(Ok(false), |it| it.flag("enable"))?;
        self.writer.table("subsystem.namespace");
        if self.writer.is_disabled {
            self.writer.note(format!("{name} is disabled, so it is commented out"));
        }
        self.writer.key("id", id);
        match device.text("path") {
            Some(path) if Path::new(path).is_absolute() => {
                self.writer.unique("path", path, &name)?;
                let is_buffered = self.running.attribute(&attribute("buffered_io"));
                self.block_size(Path::new(path), is_buffered.map(|it| it == "1"));
            }
            _ if self.writer.is_disabled => {}
            path => bail!("its path is {:?}. Give one that starts with /", path.unwrap_or("")),
        }
        let identifier = |key| {
            let parse = |text: &str| {
                let wrong = || format!("{key} is {text:?}. Give 32 hexadecimal digits");
                text.replace(['-', ':'], "").parse::<Uuid>().ok().with_context(wrong)
            };
            anyhow::Ok(device.text(key).map(parse).transpose()?.filter(|id| !id.is_nil()))
        };
        match identifier("uuid")? {
            Some(uuid) => {
                self.check_current(&attribute("device_uuid"), &uuid.to_string(), &name)?;
                self.writer.unique("uuid", uuid, &name)?;
            }
            None => self.writer.note(format!(
                "{name} has no UUID in the file, so hosts will see a different disk. To keep the \
                 one that they know, run `nvmetcli save` and import that"
            )),
        }
        match identifier("nguid")? {
            Some(nguid) => self.writer.unique("nguid", nguid.simple(), &name)?,
            None => self.writer.string("nguid", "none"),
        }
        if let group @ 2.. = namespace.ana_group()? {
            self.writer.key("ana_group", group);
        }
        if self.flags.write_cache == WriteCache::Back {
            self.writer.string("write_cache", "back");
        }
        // The kernel does not say who holds what, and an older nvmetcli does not save this.
        let can_reserve = match self.running.attribute(&attribute("resv_enable")) {
            Some(running) => running == "1",
            None => namespace.resv.flag("enable")?,
        };
        if can_reserve && !self.writer.is_disabled {
            ensure!(
                self.flags.drop_reservations,
                "hosts may hold reservations on it, which cannot be read from the kernel, so a \
                 host that they keep out could write again. Stop those hosts, and give \
                 --drop-reservations"
            );
            self.writer.note(format!("hosts must register and reserve {name} again"));
        }
        for key in device.names_other_than(&["path", "uuid", "nguid"]) {
            self.writer.note(format!("the setting {key} of {name} is left out"));
        }
        self.writer.is_disabled = false;
        Ok(())
    }

    /// With `buffered_io`, which nvmetcli doesn't save, the kernel takes a device for a file.
    fn block_size(&mut self, path: &Path, is_buffered: Option<bool>) {
        let shown = path.display();
        let kind = fs::metadata(path).map(|it| it.file_type());
        let is_device = kind.as_ref().map_or(path.starts_with("/dev"), |it| it.is_block_device());
        if !is_device || is_buffered == Some(true) {
            let bytes = rustix::fs::statvfs(path).map_or(FILE_BLOCK_BYTES, |it| it.f_bsize);
            self.writer.key("block_size", bytes.min(FILE_BLOCK_BYTES));
        }
        if is_buffered == Some(true) {
            self.writer.note(format!("{shown} is no longer served through the page cache"));
        }
        if self.writer.is_disabled {
            return;
        }
        if let Err(error) = kind {
            self.writer.note(format!(
                "cannot look at {shown}: {error}. Its block size is a guess. Import on the storage \
                 node, or compare with `nvme list` on a host"
            ));
        } else if is_device && is_buffered.is_none() {
            self.writer.note(format!(
                "the file doesn't say whether {shown} had buffered_io. If it had, add block_size = \
                 {FILE_BLOCK_BYTES}"
            ));
        }
    }

    /// Refuses a file that has other identifiers than hosts are being shown.
    fn check_current(&self, attribute: &[&str], saved: &str, owner: &str) -> Result<()> {
        match self.running.attribute(attribute) {
            Some(current) if current != saved => bail!(
                "the file has {saved} for {owner}, and the running kernel has {current}. Run \
                 `nvmetcli save`, and import that"
            ),
            _ => Ok(()),
        }
    }
}
