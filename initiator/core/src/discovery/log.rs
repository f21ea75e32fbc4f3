//! Reading a discovery service's log.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use farblock_fabric::interface_with;
use farblock_fabric::io::Io;
use farblock_nvme::discovery::{self, Entry, Header, Requirements, TransportType};
use farblock_nvme::log::LogId;
use farblock_nvme::vendor::MAX_PATHS;
use futures_lite::FutureExt;
use zerocopy::IntoBytes;

use super::addresses;
use crate::admin::{AdminRuntime, Controller, ControllerError, Executor, MAX_SMALL_DATA_BYTES};
use crate::types::{Address, ConnectParams, DiscoveryEntry, EntryKind, Error, Nqn};

/// The longest that reading one log takes, and a first look at a cluster, however slow its chains
/// of referrals are.
pub const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) const MAX_ENTRIES: u64 = 1 << 16;

/// How much of a log one command reads.
pub(super) const READ_BYTES: usize = MAX_SMALL_DATA_BYTES;

/// How often to start again when the log changes while it is being read.
const MAX_ATTEMPTS: usize = 10;

/// The task that connects to the discovery service at `address`, and reads its log.
pub fn read_discovery_log<'a, I: Io + 'a>(
    io: I,
    address: Address,
    params: ConnectParams,
) -> Executor<'a, I, Result<Vec<DiscoveryEntry>, Error>> {
    let runtime = AdminRuntime::new(io);
    Executor::new(runtime.clone(), async move {
        let entries = async {
            let controller = Controller::connect(&runtime, &address, &params).await?;
            // A log can take thousands of commands, so their own timeouts are no bound.
            let too_slow = async {
                runtime.sleep(DISCOVERY_TIMEOUT).await;
                Err(ControllerError::SlowDiscoveryLog(DISCOVERY_TIMEOUT.as_secs()))
            };
            read(&controller, &address, MAX_ENTRIES).or(too_slow).await
        };
        entries.await.map_err(|error| error.into_error(&address, &params))
    })
}

/// The log of the service at `address` as it was at one moment, unless it has more than
/// `max_entries` entries.
pub(super) async fn read<I: Io>(
    controller: &Controller<I>,
    address: &Address,
    max_entries: u64,
) -> Result<Vec<DiscoveryEntry>, ControllerError> {
    let header = async || {
        let mut header = Header::default();
        controller.read_log(LogId::DISCOVERY, 0, 0, header.as_mut_bytes()).await.map(|()| header)
    };
    for _ in 0..MAX_ATTEMPTS {
        let before = header().await?;
        if before.format != 0 || before.entries > max_entries {
            let what = "its discovery log has an unknown format, or no end";
            return Err(ControllerError::protocol(what));
        }
        let read = read_entries(controller, before.entries.get() as usize).await;
        let after = header().await?;
        if (before.generation, before.entries) == (after.generation, after.entries) {
            return Ok(as_reached(read?, controller, address));
        }
    }
    Err(ControllerError::Other("its discovery log keeps changing. Try again".into()))
}

/// A gateway's Paths log page, with its generation counter.
pub(crate) async fn read_paths<I: Io>(
    controller: &Controller<I>,
    address: &Address,
) -> Result<(u64, Vec<DiscoveryEntry>), ControllerError> {
    let mut header = Header::default();
    let mut page = vec![Entry::default(); 1 + MAX_PATHS];
    controller.read_log(LogId::PATHS, 0, 0, page.as_mut_bytes()).await?;
    header.as_mut_bytes().copy_from_slice(page[0].as_bytes());
    let entries = page[1..].iter().take(header.entries.get() as usize).filter_map(parse_entry);
    Ok((header.generation.get(), as_reached(entries.collect(), controller, address)))
}

/// The entries of a log that was read at `address`, with the addresses that this host must use.
fn as_reached<I: Io>(
    entries: Vec<DiscoveryEntry>,
    controller: &Controller<I>,
    address: &Address,
) -> Vec<DiscoveryEntry> {
    let zone = match controller.endpoint.socket {
        SocketAddr::V6(reached) if reached.scope_id() != 0 => Some(reached.scope_id()),
        _ => controller.source.and_then(interface_with),
    };
    let entries = addresses::as_seen_from_here(entries, controller.endpoint).into_iter();
    Vec::from_iter(entries.map(|it| DiscoveryEntry {
        address: addresses::by_the_same_way(it.address, zone, address.source()),
        ..it
    }))
}

async fn read_entries<I: Io>(
    controller: &Controller<I>,
    count: usize,
) -> Result<Vec<DiscoveryEntry>, ControllerError> {
    let (mut found, step) = (Vec::new(), READ_BYTES / size_of::<Entry>());
    for first in (0..count).step_by(step) {
        let mut page = vec![Entry::default(); step.min(count - first)];
        let offset = size_of::<Header>() + first * size_of::<Entry>();
        controller.read_log(LogId::DISCOVERY, 0, offset as u64, page.as_mut_bytes()).await?;
        found.extend(page.iter().filter_map(parse_entry));
    }
    Ok(found)
}

/// `None` for an entry that is malformed, or on a transport that Farblock lacks.
fn parse_entry(entry: &Entry) -> Option<DiscoveryEntry> {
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
    let requires_tls = entry.transport == TransportType::TCP
        && entry.requirements.secure_channel() == Requirements::REQUIRED;
    Some(DiscoveryEntry {
        address,
        nqn: Nqn::from_wire(&entry.subsystem).ok()?,
        kind,
        requires_tls,
    })
}
