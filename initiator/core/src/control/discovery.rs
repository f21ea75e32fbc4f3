//! Reading a discovery service's log.

use std::net::IpAddr;
use std::rc::Rc;

use farblock_fabric::io::Io;
use farblock_nvme::discovery::{self, Entry, Header, TransportType};
use farblock_nvme::log::LogId;
use zerocopy::IntoBytes;

use super::controller::{Controller, Trouble};
use super::hub::{Hub, SMALL_BYTES};
use super::listed;
use crate::session::ConnectParams;
use crate::{Address, DiscoveryEntry, EntryKind, Nqn};

pub(super) const MOST_ENTRIES: u64 = 1 << 16;

/// How much of a log one command reads.
pub(crate) const PAGE_BYTES: usize = SMALL_BYTES;

/// How often to start again when the log changes while it is being read.
const ATTEMPTS: usize = 10;

pub(super) async fn discover<I: Io>(
    hub: &Rc<Hub<I>>,
    address: &Address,
    terms: &ConnectParams,
) -> Result<Vec<DiscoveryEntry>, Trouble> {
    read(&Controller::connect(hub, address, terms).await?, MOST_ENTRIES).await
}

/// The log as it was at one moment, unless it has more than `most` entries.
pub(super) async fn read<I: Io>(
    controller: &Controller<I>,
    most: u64,
) -> Result<Vec<DiscoveryEntry>, Trouble> {
    let header = async || {
        let mut header = Header::default();
        controller.read_log(LogId::DISCOVERY, 0, 0, header.as_mut_bytes()).await.map(|()| header)
    };
    for _ in 0..ATTEMPTS {
        let before = header().await?;
        if before.format != 0 || before.entries > most {
            return Err(Trouble::misbehaved("its discovery log has an unknown format, or no end"));
        }
        let read = read_entries(controller, before.entries.get() as usize).await;
        let after = header().await?;
        if (before.generation, before.entries) == (after.generation, after.entries) {
            return Ok(listed::as_seen_from_here(read?, controller.endpoint));
        }
    }
    Err(Trouble::Other("its discovery log keeps changing. Try again".into()))
}

async fn read_entries<I: Io>(
    controller: &Controller<I>,
    count: usize,
) -> Result<Vec<DiscoveryEntry>, Trouble> {
    let (mut found, step) = (Vec::new(), PAGE_BYTES / size_of::<Entry>());
    for first in (0..count).step_by(step) {
        let mut page = vec![Entry::default(); step.min(count - first)];
        let offset = size_of::<Header>() + first * size_of::<Entry>();
        controller.read_log(LogId::DISCOVERY, 0, offset as u64, page.as_mut_bytes()).await?;
        found.extend(page.iter().filter_map(translate));
    }
    Ok(found)
}

/// `None` for an entry that is malformed, or on a transport that Farblock lacks.
fn translate(entry: &Entry) -> Option<DiscoveryEntry> {
    let scheme = match entry.transport {
        TransportType::RDMA => "rdma",
        TransportType::TCP => "tcp",
        _ => return None,
    };
    let kind = match entry.kind {
        discovery::EntryKind::STORAGE => EntryKind::Storage,
        discovery::EntryKind::REFERRAL => EntryKind::Referral,
        discovery::EntryKind::CURRENT => EntryKind::Discovery,
        _ => return None,
    };
    let (host, port) = (entry.address.to_string(), entry.service);
    // One IPv6 address has many spellings.
    let host = host.parse::<IpAddr>().map_or(host, |ip| ip.to_string());
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let address = format!("{scheme}://{host}:{port}").parse().ok()?;
    Some(DiscoveryEntry { address, nqn: Nqn::from_wire(&entry.subsystem).ok()?, kind })
}
