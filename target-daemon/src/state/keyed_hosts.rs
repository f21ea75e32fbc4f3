//! The list of hosts that must not be let in by their NQN alone if their `[[host]]` table goes.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use farblock_nvme::Nqn;
use serde::{Deserialize, Serialize};

use super::State;
use super::folder::{self, Damage, Folder, HOSTS};

/// `hosts.json`
#[derive(Default, Serialize, Deserialize)]
struct HostsRecord {
    keyed: Vec<String>,
}

pub(super) fn read(dir: &Path, damage: &mut Damage) -> Result<BTreeSet<Nqn>> {
    let record: HostsRecord = folder::read(&dir.join(HOSTS), damage)?.unwrap_or_default();
    Ok(record.keyed.iter().flat_map(|nqn| nqn.parse()).collect())
}

impl State {
    /// Replaces the list, if it differs. A damaged one is left for the operator to restore.
    pub fn save_keyed_hosts(&mut self, folder: &Folder, hosts: BTreeSet<Nqn>) -> Result<()> {
        let file = self.dir.join(HOSTS);
        if hosts != self.keyed_hosts && !self.damage.contains_key(&file) {
            let keyed = hosts.iter().map(ToString::to_string).collect();
            folder.write([(file, HostsRecord { keyed })])?;
            self.keyed_hosts = hosts;
        }
        Ok(())
    }
}
