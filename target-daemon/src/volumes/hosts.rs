//! Who may use a volume, and moving one from its writer to the next.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use farblock_nvme::Nqn;
use farblock_target_api::volume::{Name, Permission};
use farblock_target_api::{Error, Flags, Outcome};

use super::catalog::{Image, State};
use super::device::open_store;
use super::{Settings, Volumes, invalid};
use crate::config::{self, Config};
use crate::pool::Record;
use crate::sys::durable;

const MAX_HOSTS: usize = 1024;

impl Volumes {
    pub(super) fn allow(
        &self,
        name: &Name,
        host: &Nqn,
        asked: Permission,
        flags: Flags,
    ) -> Result<Outcome> {
        let (image, host) = (self.get(name)?, host.as_str().to_owned());
        let permission = Permission { read_only: asked.read_only || image.record.is_snapshot() };
        if image.record.hosts.get(&host) == Some(&permission) {
            self.confirm(image, flags)?;
            return Ok(self.outcome(Vec::new(), [name]));
        }
        let is_move = !permission.read_only && !image.record.shared;
        let (mut fenced, mut changes) = (Record::clone(&image.record), Vec::new());
        for writer in image.record.writers().filter(|_| is_move) {
            fenced.hosts.remove(writer);
            changes.push(describe_removal(name, writer));
        }
        let mut new = fenced.clone();
        new.hosts.insert(host.clone(), permission);
        check_hosts(&new)?;
        if let State::Closed = image.state {
            self.check_room()?;
        }
        changes.push(describe_grant(name, &host, permission));
        if flags.dry_run {
            return Ok(self.outcome(changes, [name]));
        } else if !is_move {
            self.save(image, new)?;
            return Ok(self.outcome(changes, [name]));
        }
        // The old writer's writes have ended, and its reservation is gone, before the new one can
        // connect. A crash in between leaves the volume with no writer.
        let has_writer = fenced != *image.record;
        let fencing = if has_writer { self.save(image, fenced) } else { self.await_writes(&image) };
        fencing.with_context(|| format!("{host} is not let in yet"))?;
        let image = self.get(name)?;
        match self.clear_reservations(&image).and_then(|()| self.save(image, new)) {
            Err(error) if has_writer => {
                Err(Error::unfinished(format!("only the old host is out: {error:#}")).into())
            }
            moved => moved.map(|()| self.outcome(changes, [name])),
        }
    }

    pub(super) fn revoke(&self, name: &Name, host: &Nqn, flags: Flags) -> Result<Outcome> {
        let image = self.get(name)?;
        let mut record = Record::clone(&image.record);
        if record.hosts.remove(host.as_str()).is_none() {
            // A wildcard or a list must fail, or the operator would think those hosts shut out.
            check_host(host.as_str())?;
            self.confirm(image.clone(), flags)?;
            self.await_writes(&image)?;
            let warnings = vec![format!("host {host} was not allowed to use {name}")];
            return Ok(Outcome { warnings, ..self.outcome(Vec::new(), [name]) });
        } else if !flags.dry_run {
            self.save(image, record)?;
        }
        Ok(self.outcome(vec![describe_removal(name, host.as_str())], [name]))
    }

    /// Saves an image's record as it is. A call that has failed may have left another in the pool.
    fn confirm(&self, image: Image, flags: Flags) -> Result<()> {
        let record = Record::clone(&image.record);
        if flags.dry_run { Ok(()) } else { self.save(image, record) }
    }

    /// A call that has failed may have shut a host out while its writes were still running.
    fn await_writes(&self, Image { record, state, .. }: &Image) -> Result<()> {
        if !matches!(state, State::Closed) {
            self.target.with_writes_paused(&[(record.nqn(), record.nsid())], || ())?;
        }
        Ok(())
    }

    /// No host that could change the reservations may be let in.
    fn clear_reservations(&self, Image { record, pool, .. }: &Image) -> Result<()> {
        let (store, nqn, nsid) = (self.store(pool, record), record.nqn(), record.nsid());
        if !store.try_exists()? {
            return Ok(());
        }
        durable::remove(&store).with_context(|| format!("cannot delete {}", store.display()))?;
        let blank = open_store(&store, record.uuid)?;
        if let Some(mut storage) = self.target.take_offline(&nqn, nsid)? {
            storage.reservations = Some(blank);
            self.target.activate(&nqn, nsid, storage)?;
        }
        Ok(())
    }

    /// Refuses to let a volume's host in without its key, unless `config` says so of that host.
    pub fn check_keys(&self, new: &Settings, config: &Config) -> Result<()> {
        let grants = config.subsystems.iter().flat_map(|it| &it.grants);
        let keyless = BTreeSet::from_iter(grants.filter(|it| it.1.allow_no_key).map(|it| it.0));
        let old = self.settings.load();
        let lost =
            old.keys.keys().filter(|&host| !new.keys.contains_key(host) && !keyless.contains(host));
        let lost = BTreeSet::from_iter(lost.map(Nqn::as_str));
        for Image { record, .. } in self.catalog().images.values() {
            if let Some(host) = record.hosts.keys().find(|it| lost.contains(it.as_str())) {
                let name = &record.name;
                bail!(
                    "this drops the last key of host {host}, so anyone who gives that name could use \
                     {name}. Run `farblockd volume revoke {name} {host}` first. Or give the host \
                     allow_no_key = true, as `farblockd host add` does with --dhchap-key-file none"
                );
            }
        }
        Ok(())
    }

    /// Takes up a new configuration, and gives the volumes' hosts their new keys.
    pub fn configure(&self, settings: Settings) -> Result<()> {
        // This must not wait for a slow change of volumes unless it has to.
        if self.settings.load().keys == settings.keys {
            self.settings.store(Arc::new(settings));
            return Ok(());
        }
        let _guard = self.change_lock.lock();
        self.settings.store(Arc::new(settings));
        let with_hosts = |image: &&Image| !image.record.hosts.is_empty();
        let images = self.catalog().images.values().filter(with_hosts).cloned().collect();
        self.serve(images)
    }
}

pub fn check_hosts(record: &Record) -> Result<()> {
    ensure!(
        record.hosts.len() <= MAX_HOSTS,
        invalid(format!("a volume takes at most {MAX_HOSTS} hosts"))
    );
    record.hosts.keys().try_for_each(|host| check_host(host))?;
    ensure!(
        record.shared || record.writers().count() <= 1,
        invalid(
            "only one host may write to a volume. For a cluster file system, give --shared. For \
             hosts that only read, give --allow-reader"
        )
    );
    Ok(())
}

fn check_host(host: &str) -> Result<()> {
    let checked =
        config::host_nqn(host).map_err(|fault| invalid(format!("host {host}: {fault}")))?;
    ensure!(checked.as_str() == host, invalid(format!("host {host:?} has an invisible character")));
    Ok(())
}

pub fn describe_grant(name: &Name, host: &str, permission: Permission) -> String {
    format!("allow host {host} to {} {name}", if permission.read_only { "read" } else { "use" })
}

fn describe_removal(name: &Name, host: &str) -> String {
    format!("stop allowing host {host} to use {name}")
}
