//! Keeping a grant that was made for one volume from passing to the next volume with that NSID.
//!
//! A grant names only an NSID, and outlasts its namespace. So each subsystem's record binds every
//! grant to the volume that it has stood for, which lets a start make the same check as a change.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use farblock_nvme::Nqn;
use farblock_target_api::ErrorCode;
use farblock_target_core::export::SubsystemExport;
use uuid::Uuid;

use super::drive_records::Key;
use super::record::GrantRecord;
use super::{LoadRequest, State};
use crate::config::{Config, Subsystem};
use crate::sys::quoted;

/// Stands for a namespace in memory, whose UUID may be new at each start.
const MEMORY: Uuid = Uuid::nil();
/// Stands for a volume that cannot come back, or is not known.
const GONE: Uuid = Uuid::max();

impl State {
    /// Forgets the grants that `wanted` no longer has, and binds those whose namespace has left.
    pub fn update_grants(&mut self, nqn: &Nqn, wanted: &Subsystem) {
        let idle = wanted.granted_ids().filter(|&(_, id)| wanted.namespace(id).is_none());
        let (idle, used) = (BTreeSet::from_iter(idle.map(|(_, id)| id)), self.used_ids(nqn));
        let once_used = idle.iter().filter(|&&id| used.contains(id));
        let last_volumes =
            BTreeMap::from_iter(once_used.map(|&id| (id, self.last_volume(nqn, id))));
        self.rebind_grants(nqn, wanted, |id, bound| match bound {
            None | Some(MEMORY) if idle.contains(&id) => last_volumes.get(&id).copied(),
            bound => bound,
        });
    }

    /// The volume that an NSID last stood for, if the records show just one.
    fn last_volume(&self, nqn: &Nqn, id: u32) -> Uuid {
        let left = Some((nqn.to_string(), id));
        let former = self.drives.find(&Key::Left(nqn.to_string())).map(|(_, it)| it);
        let former = Vec::from_iter(former.filter(|it| it.left == left));
        self.last_uuid(nqn, id).unwrap_or(if let [only] = former[..] { only.uuid } else { GONE })
    }

    /// Binds each grant of `wanted` to the volume that `export` serves under its NSID, if any.
    pub fn bind_grants(&mut self, wanted: &Subsystem, export: &SubsystemExport) {
        let uuids = BTreeMap::from_iter(export.namespaces.iter().map(|it| (it.id, it.uuid)));
        self.rebind_grants(&export.nqn, wanted, |id, bound| match uuids.get(&id) {
            Some(_) if wanted.namespace(id).is_some_and(|it| it.path().is_none()) => Some(MEMORY),
            served => served.copied().or(bound),
        });
    }

    /// Refuses a namespace whose NSID is granted to a host for another volume. `uuid` is that of
    /// its drive, or `None` if it is to get a new one.
    pub fn check_grants(
        &self,
        request: LoadRequest<'_>,
        config: &Config,
        uuid: Option<Uuid>,
    ) -> Result<()> {
        let (nqn, id) = (request.nqn, request.wanted.id);
        let Some(subsystem) = config.subsystem(nqn) else { return Ok(()) };
        // `farblockd adopt` says that the new drive is meant for the namespace's hosts.
        if request.overrides_grants || request.adoption.is_some_and(|it| !it.keep_identifiers) {
            return Ok(());
        }
        let volume = if request.wanted.path().is_some() { uuid } else { Some(MEMORY) };
        let mut grants = self.subsystems.get(nqn).into_iter().flat_map(|record| &record.grants);
        let Some(GrantRecord { host, .. }) =
            grants.find(|grant| grant.id == id && Some(grant.volume) != volume)
        else {
            return Ok(());
        };
        let others = subsystem.granted_ids().filter(|it| it.0.as_str() == host && it.1 != id);
        let others = Vec::from_iter(others.map(|(_, id)| id.to_string()));
        let message = format!(
            "host {host} is still granted namespace {id} of {nqn}, which was another volume, and \
             would get this one. Choose another ID, or first run `farblockd host add {} {} \
             --namespaces {}`. If the host is meant to have it, give --force to `farblockd \
             namespace add` or `farblockd reload` (force=true in the API)",
            quoted(nqn.as_str()),
            quoted(host),
            if others.is_empty() { "none".to_owned() } else { others.join(",") }
        );
        Err(ErrorCode::StaleGrant.with(message).into())
    }

    /// Records the grants of `wanted`. `volume` maps an NSID and its old binding to the new one.
    fn rebind_grants(
        &mut self,
        nqn: &Nqn,
        wanted: &Subsystem,
        volume: impl Fn(u32, Option<Uuid>) -> Option<Uuid>,
    ) {
        let Some(record) = self.subsystems.get_mut(nqn) else { return };
        let old =
            BTreeMap::from_iter(record.grants.iter().map(|it| ((&*it.host, it.id), it.volume)));
        let grants = wanted.granted_ids().filter_map(|(host, id)| {
            let volume = volume(id, old.get(&(host.as_str(), id)).copied())?;
            Some(GrantRecord { host: host.as_str().to_owned(), id, volume })
        });
        record.grants = grants.collect();
    }
}
