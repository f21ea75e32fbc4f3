//! Reading a discovery service's log.

use std::rc::Rc;

use farblock_fabric::io::Io;
use farblock_nvme::discovery::{self, Entry, Header, TransportType};
use farblock_nvme::log::LogId;
use zerocopy::IntoBytes;

use super::controller::{Controller, Trouble};
use super::hub::Hub;
use crate::session::Terms;
use crate::{Address, DiscoveryEntry, EntryKind, Nqn};

const MOST_ENTRIES: u64 = 1 << 16;

/// How often to start again when the log changes while it is being read.
const ATTEMPTS: usize = 10;

pub(super) async fn discover<I: Io>(
    hub: &Rc<Hub<I>>,
    address: &Address,
    terms: &Terms,
) -> Result<Vec<DiscoveryEntry>, Trouble> {
    let controller = Controller::connect(hub, address, terms).await?;
    let header = async || {
        let mut header = Header::default();
        controller.read_log(LogId::DISCOVERY, 0, 0, header.as_mut_bytes()).await.map(|()| header)
    };
    for _ in 0..ATTEMPTS {
        let before = header().await?;
        if before.format != 0 || before.entries > MOST_ENTRIES {
            return Err(Trouble::misbehaved("its discovery log has an unknown format, or no end"));
        }
        let mut entries = vec![Entry::default(); before.entries.get() as usize];
        let read = controller
            .read_log(LogId::DISCOVERY, 0, size_of::<Header>() as u64, entries.as_mut_bytes())
            .await;
        let after = header().await?;
        if (before.generation, before.entries) == (after.generation, after.entries) {
            return read.map(|()| entries.iter().filter_map(translate).collect());
        }
    }
    Err(Trouble::Other("its discovery log keeps changing. Try again".into()))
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
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let address = format!("{scheme}://{host}:{port}").parse().ok()?;
    Some(DiscoveryEntry { address, nqn: Nqn::from_wire(&entry.subsystem).ok()?, kind })
}
