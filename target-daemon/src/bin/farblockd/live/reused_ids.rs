//! Refusing to let a grant that was made for one volume pass to the next one that has its ID.

use anyhow::{Result, bail};
use farblock_nvme::Nqn;
use uuid::Uuid;

use super::Served;
use crate::config::Config;
use crate::shell::quoted;
use crate::state::State;

/// A new namespace whose ID was used before, and is still granted to a host.
pub struct ReusedId {
    nqn: Nqn,
    id: u32,
    host: Nqn,
    /// The other IDs that the host is granted.
    others: Vec<String>,
    /// The drives that had the ID.
    former: Vec<Uuid>,
}

impl ReusedId {
    /// Those of `new`. `state` must not have taken up its drives yet.
    pub fn find(old: &Served, new: &Config, state: &State) -> Vec<Self> {
        let mut found = Vec::new();
        for (before, export) in old.config.subsystems.iter().zip(&old.exports) {
            let nqn = &export.nqn;
            let Some(after) = new.subsystem(nqn) else { continue };
            for (host, id) in after.granted_ids() {
                if before.namespace(id).is_none()
                    && after.namespace(id).is_some()
                    && before.granted_ids().any(|it| it == (host, id))
                    && old.used_ids[nqn].iter().any(|it| it == id)
                {
                    let others = after.granted_ids().filter(|it| it.0 == host && it.1 != id);
                    found.push(Self {
                        nqn: nqn.clone(),
                        id,
                        host: host.clone(),
                        others: others.map(|it| it.1.to_string()).collect(),
                        former: state.former_uuids(nqn, id),
                    });
                }
            }
        }
        found
    }

    /// Refuses `new`, unless the ID goes back to the one drive that had it.
    pub fn check(&self, new: &Served) -> Result<()> {
        let Self { nqn, id, host, others, former } = self;
        if new.namespace(nqn, *id).and_then(|it| it.1).is_some_and(|it| *former == [it.uuid]) {
            return Ok(());
        }
        bail!(
            "host {host} is still granted namespace {id} of {nqn}, which was another volume, and \
             would get this one. Choose another ID, or first run `farblockd host add {} {} \
             --namespaces {}`. If the host is meant to have it, give --force",
            quoted(nqn.as_str()),
            quoted(host.as_str()),
            if others.is_empty() { "none".to_owned() } else { others.join(",") }
        )
    }
}
