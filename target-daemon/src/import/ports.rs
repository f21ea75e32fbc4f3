//! Ports become listeners.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, Result, bail, ensure};
use farblock_fabric::Address;
use farblock_target_core::export::NamespaceExport;

use super::Import;
use super::saved::{self, Saved, Subsystem};
use super::writer::ConfigWriter;
use crate::config;

pub struct Port<'a> {
    pub id: u32,
    pub address: Address,
    pub tls: bool,
    saved: &'a saved::Port,
}

/// The ports that become listeners, of which there is at least one.
pub fn choose<'a>(
    saved: &'a Saved,
    import: &Import,
    writer: &mut ConfigWriter,
) -> Result<Vec<Port<'a>>> {
    let mut all = BTreeMap::new();
    for port in &saved.ports {
        let id = port.portid.number("portid", 0..=u16::MAX.into())?;
        ensure!(all.insert(id, port).is_none(), "it has port {id} twice. Remove one");
    }
    if let Some(id) = import.ports.iter().find(|id| !all.contains_key(id)) {
        bail!("it has no port {id}. Give --port one of {:?}", Vec::from_iter(all.keys()));
    }
    all.retain(|id, _| import.ports.is_empty() || import.ports.contains(id));
    let mut ports: Vec<Port<'_>> = Vec::new();
    for (id, port) in all {
        let is_known = |nqn: &&String| saved.subsystems.iter().any(|it| it.nqn == **nqn);
        if let Some(nqn) = port.subsystems.iter().find(|nqn| !is_known(nqn)) {
            bail!("port {id} serves {nqn}, which is not among the subsystems. Correct the name");
        }
        match port.addr.text("trtype") {
            _ if port.subsystems.is_empty() => {
                writer.note(format!("port {id} is left out, because it serves no subsystem"));
            }
            Some(transport @ ("tcp" | "rdma")) => {
                let address =
                    address(transport, &port.addr).with_context(|| format!("port {id}"))?;
                if let Some(twin) = ports.iter().find(|other| other.address == address) {
                    bail!("ports {} and {id} are both {address}. Choose one with --port", twin.id);
                }
                let tls = has_tls(transport, &port.addr).with_context(|| format!("port {id}"))?;
                ports.push(Port { id, address, tls, saved: port });
            }
            other => writer.note(format!(
                "port {id} is left out, because its transport is {}, and not rdma or tcp",
                other.unwrap_or("not set")
            )),
        }
    }
    if ports.is_empty() {
        bail!("no rdma or tcp port serves a subsystem. Add one, and save the file again");
    }
    let served = BTreeSet::from_iter(ports.iter().flat_map(|port| &port.saved.subsystems));
    for port in ports.iter().filter(|_| import.merge_ports) {
        for nqn in served.iter().filter(|nqn| !port.serves(nqn)) {
            writer.note(format!("{nqn} can now be reached at {} too", port.address));
        }
    }
    Ok(ports)
}

/// Writes the referrals of all of `ports`, each once.
pub fn write_referrals(ports: &[Port<'_>], writer: &mut ConfigWriter) {
    let mut written = HashSet::new();
    for Port { id, saved, .. } in ports {
        for referral in &saved.referrals {
            match referred(referral) {
                Ok(address) if written.insert(address.clone()) => {
                    writer.table("referral");
                    writer.string("address", address);
                }
                Ok(_) => {}
                Err(error) => {
                    writer.note(format!("one of the referrals of port {id} is left out: {error}"))
                }
            }
        }
    }
}

fn referred(saved::Referral { enable, addr }: &saved::Referral) -> Result<Address> {
    ensure!(enable.as_ref().map_or(Ok(true), |it| it.flag("enable"))?, "it is disabled");
    let transport = addr.text("trtype").filter(|it| ["rdma", "tcp"].contains(it));
    ensure!(!asks_for_tls(addr), "it asks for TLS, and a referral here cannot say so");
    let address = address(transport.context("its transport is not rdma or tcp")?, addr)?;
    config::referral(&address.to_string()).map_err(anyhow::Error::msg)
}

fn asks_for_tls(addr: &saved::Group) -> bool {
    addr.text("tsas").is_some_and(|it| it.starts_with("tls"))
        || addr.text("treq") == Some("required")
}

/// Whether a port becomes a listener with TLS. Any other secure channel is refused.
fn has_tls(transport: &str, addr: &saved::Group) -> Result<bool> {
    let is_supported = transport == "tcp" && addr.text("tsas").is_none_or(|it| it == "tls1.3");
    ensure!(
        is_supported || !asks_for_tls(addr),
        "it asks for a secure channel other than TLS 1.3 over TCP. Choose other ports with --port, \
         or remove its tsas and treq to serve in the clear"
    );
    Ok(asks_for_tls(addr))
}

fn address(transport: &str, addr: &saved::Group) -> Result<Address> {
    let host = addr.text("traddr").context("it has no traddr. Add its IP address")?;
    let service = addr.text("trsvcid").context("it has no trsvcid. Add one, usually 4420")?;
    let host = match addr.text("adrfam") {
        Some("ipv4") => host.to_owned(),
        Some("ipv6") => format!("[{host}]"),
        other => bail!("its adrfam is {}. Give ipv4 or ipv6", other.unwrap_or("not set")),
    };
    Ok(format!("{transport}://{host}:{service}").parse()?)
}

impl Port<'_> {
    pub fn serves(&self, nqn: &str) -> bool {
        self.saved.subsystems.iter().any(|own| own == nqn)
    }

    pub fn write(&self, served: &[&Subsystem], writer: &mut ConfigWriter) -> Result<()> {
        let Self { id, address, tls, saved } = self;
        writer.table("listener");
        writer.string("address", address);
        if *tls {
            writer.key("tls", true);
            writer.note(format!(
                "{address} has TLS, and the kernel's keyring does not give up the hosts' TLS keys. \
                 Save each host's key in a file, and name that as tls_key_file in a [[host]]. \
                 Until then, only hosts with a DH-HMAC-CHAP key can connect there, by secure \
                 concatenation"
            ));
        }
        if *tls && saved.addr.text("treq") == Some("not required") {
            writer.note(format!(
                "{address} now requires TLS, which the kernel only offered. For hosts that use \
                 none, add a listener at another port"
            ));
        }

        // A group that a port doesn't name is inaccessible there, except for the first.
        let mut states = BTreeMap::from([(1, "optimized")]);
        let used = served.iter().flat_map(|subsystem| &subsystem.namespaces);
        for group in used.filter_map(|namespace| namespace.ana_group().ok()) {
            states.entry(group).or_insert("inaccessible");
        }
        for group in &saved.ana_groups {
            let number = group.grpid.number("grpid", 1..=NamespaceExport::MAX_ANA_GROUP)?;
            let state = match group.ana.text("state").unwrap_or("optimized") {
                state @ ("optimized" | "non-optimized" | "inaccessible") => state,
                state @ ("change" | "persistent-loss") => {
                    writer
                        .note(format!("group {number} is inaccessible at {address}, not {state}"));
                    "inaccessible"
                }
                state => bail!(
                    "group {number} is {state:?}. Give optimized, non-optimized or inaccessible"
                ),
            };
            states.insert(number, state);
        }
        for state in ["non-optimized", "inaccessible"] {
            let groups = Vec::from_iter(states.iter().filter(|it| *it.1 == state).map(|it| it.0));
            if !groups.is_empty() {
                writer.key(&state.replace('-', "_"), format!("{groups:?}"));
            }
        }

        if address.host() == "::" {
            let (transport, port) = (address.transport(), address.port());
            writer.note(format!(
                "{address} takes IPv6 only. For IPv4 hosts, add {transport}://0.0.0.0:{port}"
            ));
        }
        let addr = ["adrfam", "traddr", "treq", "trsvcid", "trtype", "tsas"];
        let param = ["inline_data_size", "max_queue_size", "pi_enable"];
        let unknown = [saved.addr.names_other_than(&addr), saved.param.names_other_than(&param)];
        for name in unknown.concat() {
            writer.note(format!("the setting {name} of port {id} is left out"));
        }
        Ok(())
    }
}
