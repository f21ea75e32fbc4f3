//! Who may use a volume, and moving one from its writer to the next.

use anyhow::{Context, Result, bail, ensure};
use farblock_nvme::Nqn;
use farblock_target_api::volume::{Name, Permission, check_word};
use farblock_target_api::{Error, Flags, Outcome};

use super::catalog::{Image, State};
use super::device::open_store;
use super::{Settings, Volumes, invalid};
use crate::config::{self, GROUP_PREFIX};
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
        let settings = self.settings_of(&self.get(name)?.pool);
        let host = self.grantee(&settings, host.as_str())?;
        let mut outcome = self.grant(name, &host, asked, flags)?;
        outcome.warnings.extend(settings.empty_group(&host));
        Ok(outcome)
    }

    fn grant(&self, name: &Name, host: &str, asked: Permission, flags: Flags) -> Result<Outcome> {
        let image = self.get(name)?;
        let settings = self.settings_of(&image.pool);
        let permission = Permission { read_only: asked.read_only || image.record.is_snapshot() };
        if image.record.hosts.get(host) == Some(&permission) {
            self.confirm(image, flags)?;
            return Ok(self.outcome(Vec::new(), [name]));
        }
        let is_move = !permission.read_only && !image.record.shared;
        let (mut fenced, mut changes) = (Record::clone(&image.record), Vec::new());
        for writer in image.record.writers().filter(|_| is_move) {
            fenced.hosts.remove(writer);
            changes.push(describe_removal(name, &settings.title(writer)));
        }
        let mut new = fenced.clone();
        new.hosts.insert(host.to_owned(), permission);
        check_hosts(&new)?;
        if let State::Closed = image.state {
            self.check_room()?;
        }
        let title = settings.title(host);
        changes.push(describe_grant(name, &title, permission));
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
        fencing.with_context(|| format!("{title} is not let in yet"))?;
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
        let (mut record, settings) = (Record::clone(&image.record), self.settings_of(&image.pool));
        // A host may have been let in by an NQN that has since become another's short name.
        let is_literal = record.hosts.contains_key(host.as_str());
        let host = if is_literal { host } else { settings.hosts.resolve(host) };
        let title = settings.title(host.as_str());
        if let Some((group, _)) = settings.group_grant(&record, host) {
            bail!(
                "{title} could still use {name} through group {group}. First take it out of that \
                 with `farblockd host define`, or run `farblockd volume revoke {name} @{group}`"
            );
        }
        if record.hosts.remove(host.as_str()).is_none() {
            // A wildcard or a list must fail, or the operator would think those hosts shut out.
            check_host(host.as_str())?;
            self.confirm(image.clone(), flags)?;
            self.await_writes(&image)?;
            let warnings = vec![format!("{title} was not allowed to use {name}")];
            return Ok(Outcome { warnings, ..self.outcome(Vec::new(), [name]) });
        } else if !flags.dry_run {
            self.save(image, record)?;
        }
        Ok(self.outcome(vec![describe_removal(name, &title)], [name]))
    }

    /// Saves an image's record as it is. A call that has failed may have left another in the pool.
    fn confirm(&self, image: Image, flags: Flags) -> Result<()> {
        let record = Record::clone(&image.record);
        if flags.dry_run { Ok(()) } else { self.save(image, record) }
    }

    /// A call that has failed may have shut a host out while its writes were still running.
    fn await_writes(&self, Image { record, state, pool }: &Image) -> Result<()> {
        if let Some(shared) = pool.shared() {
            shared.gateway.settle()?;
        } else if !matches!(state, State::Closed) {
            self.target.with_writes_paused(&[(record.nqn(), record.nsid())], || ())?;
        }
        Ok(())
    }

    /// No host that could change the reservations may be let in.
    fn clear_reservations(&self, Image { record, pool, .. }: &Image) -> Result<()> {
        if let Some(shared) = pool.shared() {
            return shared.clear_reservations(record);
        }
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

    /// What a record is to have for the host or group that a call lets in.
    pub(super) fn grantee(&self, settings: &Settings, host: &str) -> Result<String> {
        let (own, name, host) = (self.settings.load(), host, settings.resolve(host));
        check_host(&host)?;
        if !host.starts_with(GROUP_PREFIX) {
            // Some gateways would let it in with no key, and others ask for that of an old table.
            let nqn = own.resolve(&host).parse()?;
            let has_table = own.hosts.get(&nqn).is_some() || own.keys.contains_key(&nqn);
            if let Some(deleted) = &settings.deleted_hosts {
                let advice = "Define it again with `farblockd host define`";
                ensure!(
                    !deleted.contains(&nqn),
                    "host {name} has been deleted from this pool. {advice}"
                );
                ensure!(
                    !has_table || settings.hosts.get(&nqn).is_some(),
                    "the keys of host {name} cannot be read. {advice}"
                );
            }
            settings.hosts.check_known(&host.parse()?).map_err(invalid)?;
        }
        Ok(host)
    }
}

pub fn check_hosts(record: &Record) -> Result<()> {
    ensure!(
        record.hosts.len() <= MAX_HOSTS,
        invalid(format!("a volume takes at most {MAX_HOSTS} hosts"))
    );
    record.hosts.keys().try_for_each(|host| check_host(host))?;
    ensure!(
        record.shared || !record.writers().any(|host| host.starts_with(GROUP_PREFIX)),
        invalid(
            "only one host may write to a volume that is not shared, so a group can only read it. \
             Give --read-only or --allow-reader, or name one host"
        )
    );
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
    if let Some(group) = host.strip_prefix(GROUP_PREFIX) {
        return Ok(check_word(group).map(drop).map_err(invalid)?);
    }
    let checked =
        config::host_nqn(host).map_err(|fault| invalid(format!("host {host}: {fault}")))?;
    ensure!(checked.as_str() == host, invalid(format!("host {host:?} has an invisible character")));
    Ok(())
}

/// `title` is such as `host node1` or `group web`.
pub fn describe_grant(name: &Name, title: &str, permission: Permission) -> String {
    format!("allow {title} to {} {name}", if permission.read_only { "read" } else { "use" })
}

pub fn describe_removal(name: &Name, title: &str) -> String {
    format!("stop allowing {title} to use {name}")
}
