//! Executing a call: working out the configuration that it asks for, and applying that.

use std::path::Path;

use anyhow::{Result, bail};
use farblock_nvme::Nqn;
use farblock_target_api::ErrorCode::{
    AlreadyExists, ConfigEdited, InvalidConfig, InvalidRequest, NoConfigFile, NotFound,
};
use farblock_target_api::{Action, Change, Error, Flags, Item, Keys, Outcome};
use farblock_target_core::export::{Access, SubsystemExport};
use tracing::{info, warn};

use super::edits::{edits, typo_warning, with_ana};
use super::load::{Outage, leads_to};
use super::options::{ChangeOptions, Recheck};
use super::served::Served;
use super::{Reconciler, by_subsystem, has_changed_nothing};
use crate::config::{Config, File};
use crate::state::State;

const NO_FILE: &str = "this daemon was started without --config, so a change would be lost at its \
    next start. Put its settings in a file, and start it with `farblockd serve --config FILE`";

impl Reconciler {
    pub(super) fn execute(&self, change: &Change) -> Result<Outcome> {
        let mut outcome = match &change.action {
            Action::Put(Item::DefinedHost(host), keys)
            | Action::Patch(Item::DefinedHost(host), keys) => {
                self.change_host(change, host, Some(keys))
            }
            Action::Remove(Item::DefinedHost(host)) => self.change_host(change, host, None),
            _ => self.dispatch(change),
        };
        let is_made = !outcome.as_ref().is_err_and(has_changed_nothing);
        // A change of role must not wait for the volumes of another subsystem.
        let can_admit = !matches!(change.action, Action::Promote(_) | Action::Demote(_));
        if is_made && can_admit && !change.flags.dry_run {
            let warnings = self.update_admission_records()?;
            outcome.iter_mut().for_each(|it| it.warnings.extend_from_slice(&warnings));
        }
        outcome
    }

    /// Sets some `keys` of a host's definition, or with `None` deletes the host. Pools in Ceph may
    /// know a host that the file lacks.
    fn change_host(&self, change: &Change, host: &Nqn, keys: Option<&Keys>) -> Result<Outcome> {
        let (shared, flags) = (self.volumes.shared_host(host), change.flags);
        let nqn =
            shared.clone().unwrap_or_else(|| self.served().config.hosts.resolve(host).clone());
        self.volumes.check_definition(&nqn, keys.unwrap_or(&Keys::new()))?;
        let action = shared.map(Item::DefinedHost).map(|item| match keys {
            Some(keys) => Action::Put(item, keys.clone()),
            None => Action::Remove(item),
        });
        let renamed = action.map(|action| Change { action, flags });
        let mut outcome = self.dispatch(renamed.as_ref().unwrap_or(change))?;
        if let Some(keys) = keys {
            let mut shared = self.volumes.share_definition(&nqn, keys, flags.dry_run)?;
            shared.retain(|line| !outcome.changes.contains(line));
            shared.iter().filter(|_| !flags.dry_run).for_each(|change| info!("changed: {change}"));
            outcome.changes.extend(shared);
        }
        Ok(outcome)
    }

    fn dispatch(&self, change: &Change) -> Result<Outcome> {
        let served = self.served();
        let recheck = match (&change.action, change.flags.forget) {
            (_, false) => Recheck::Nothing,
            (Action::Remove(Item::Subsystem(nqn)), _) => Recheck::Forget(nqn.clone(), None),
            (Action::Remove(Item::Namespace(nqn, id)), _) => {
                Recheck::Forget(nqn.clone(), Some(id.0))
            }
            _ => bail!(InvalidRequest.with("only the removal of namespaces can forget")),
        };
        let dry_run = change.flags.dry_run;
        match &change.action {
            Action::Disconnect(nqn, host) => return self.disconnect(nqn.as_ref(), host, dry_run),
            Action::Promote(nqn) => return self.promote(nqn, change.flags),
            Action::Demote(nqn) => return self.demote(nqn, dry_run),
            _ => {}
        }
        let mut options = ChangeOptions { flags: change.flags, recheck };
        let Some(path) = &served.config.file else {
            // Without a file, only an ANA state can change, since nobody expects that to last.
            let Action::Ana(ana) = &change.action else { bail!(NoConfigFile.with(NO_FILE)) };
            options.recheck = Recheck::Group(ana.group);
            return self.apply(&served, with_ana(&served, ana)?, None, &options);
        };
        if let Action::Reload = change.action {
            options.recheck = Recheck::Everything;
            return self.reload(&served, path, options);
        }
        let file = File::read(path)?;
        if !file.parse().is_ok_and(|config| config.is_equivalent(&served.config)) {
            bail!(ConfigEdited.with(format!(
                "{} has been edited since it was loaded. Run `farblockd reload` first, or undo \
                 the edit",
                path.display()
            )));
        }
        self.check_subsystem(&served, change)?;
        let (edits, namespace) = edits(&served, &change.action, &mut options.recheck)?;
        let new = file.edited(&edits).map_err(|error| InvalidConfig.with(error))?;
        let config = new.parse().map_err(|error| InvalidConfig.with(error.message))?;
        if let Action::Put(Item::Pool(name), _) = &change.action
            && let Some(old) =
                served.config.pools.get(name).filter(|&old| config.pools.get(name) != Some(old))
        {
            bail!(
                AlreadyExists
                    .with(format!("pool {name} is {} already. Choose another name", old.source))
            );
        }
        let losses = self.check_change(&served, &config, change.flags)?;
        let mut outcome = match &options.recheck {
            Recheck::Drive(nqn, id, _) => {
                self.adopt(config, (&file, &new), (nqn, *id), &options)?
            }
            _ => self.apply(&served, config, Some((&file, &new)), &options)?,
        };
        if edits.is_empty() == outcome.changes.is_empty() {
            outcome.warnings.extend(typo_warning(&served, &change.action));
        }
        report_losses(losses, change.flags, &mut outcome);
        if let Some(host) = options.recheck.deleted_host().filter(|_| !dry_run) {
            // A subsystem that allows any host has no reason of its own to close its connections.
            for it in self.target.controllers().iter().filter(|it| it.host == *host) {
                self.target.disconnect(&it.subsystem, host).map_err(Error::unfinished)?;
            }
        }
        self.stop_withholding((&change.action, change.flags), namespace.as_ref(), &mut outcome)?;
        if let Some((nqn, id)) = namespace.filter(|_| !change.flags.dry_run) {
            let now = self.served();
            outcome.namespace =
                now.namespace(&nqn, id).map(|it| self.report_namespace(&now, &nqn, it));
        }
        Ok(outcome)
    }

    /// Refuses a removal from a subsystem that is not served, since the name may be mistyped. A
    /// subsystem that was served once can be removed again, to forget its retired drives.
    fn check_subsystem(&self, served: &Served, change: &Change) -> Result<()> {
        let (nqn, may_be_gone) = match &change.action {
            Action::Remove(Item::Subsystem(nqn)) => (nqn, true),
            Action::Remove(Item::Host(nqn, _) | Item::Namespace(nqn, _)) => {
                (nqn, change.flags.forget)
            }
            _ => return Ok(()),
        };
        let was_served = || match &self.cached_state {
            Some(state) => state.has_served(nqn),
            None => State::read(&self.folder.path).is_ok_and(|state| state.has_served(nqn)),
        };
        match served.named(nqn) {
            Err(missing) if !(may_be_gone && was_served()) => Err(missing),
            _ => Ok(()),
        }
    }

    /// Refuses what a start would accept, but a live change must not bring about. Gives a warning
    /// for each thing that `force` takes from a host.
    fn check_change(&self, old: &Served, new: &Config, flags: Flags) -> Result<Vec<String>> {
        let names = new.subsystems.iter().flat_map(|it| &it.nqn);
        for nqn in names.filter(|it| old.export(it).is_none()) {
            let invalid = |error| InvalidConfig.with(format!("subsystem {nqn}: {error}"));
            nqn.check_input().map_err(invalid)?;
        }
        self.check_unused(old, new, flags.force)
    }

    /// Gives a namespace another drive, or a changed one.
    ///
    /// If the namespace still has its old drive, that is released first, since the new drive may
    /// inherit its reservations. A dry run must accept the new drive before that, and if the change
    /// then fails, the old drive is brought back.
    fn adopt(
        &self,
        config: Config,
        files: (&File, &File),
        (nqn, id): (&Nqn, u32),
        options: &ChangeOptions,
    ) -> Result<Outcome> {
        let (served, backend) = (self.served(), self.target.backend(nqn, id));
        served.require_root("adopt a drive")?;
        let wanted =
            config.subsystem(nqn).and_then(|it| it.namespace(id)).expect("it has been located");
        let (before, export) = served.namespace(nqn, id).expect("it has been located");
        if wanted.is_promotable {
            bail!(
                "{nqn} is promotable, so its identifiers are all configured, and nothing is adopted"
            );
        }
        // With `size`, a mistyped path would be created as an empty file.
        if let Some(path) = wanted.path().filter(|&it| Some(it) != before.path() && !it.exists()) {
            bail!("{} does not exist. Check the path", path.display());
        }
        let Some(backend) = backend.filter(|it| !leads_to(wanted, it)) else {
            return self.apply(&served, config, Some(files), options);
        };
        let has_failed = !leads_to(before, &backend)
            || self.target.counters(nqn, id).is_some_and(|it| it.media_errors > 0);
        drop(backend);
        if !has_failed && self.target.controllers().iter().any(|it| it.subsystem == *nqn) {
            let label = before.label();
            bail!("{label} has not failed, and hosts may be using it. Disconnect them first");
        }

        let outage = Outage::new("its drive is being replaced".to_owned(), export.cloned());
        let without = served.without(nqn, id, outage);
        let mut trial = options.clone();
        trial.flags.dry_run = true;
        let dry_outcome = self.apply(&without, config.clone(), None, &trial)?;
        if options.flags.dry_run {
            return Ok(dry_outcome);
        }
        self.take_offline(nqn, id, without.clone());
        let adopted = self.apply(&without, config, Some(files), options);
        if adopted.as_ref().is_err_and(has_changed_nothing)
            && let Err(error) =
                self.apply(&without, without.config.clone(), None, &Recheck::Offline.into())
        {
            warn!("{error:#}");
        }
        adopted
    }

    /// Closes a host's connections. This changes no configuration, and so needs no file.
    fn disconnect(&self, only: Option<&Nqn>, host: &Nqn, dry_run: bool) -> Result<Outcome> {
        let served = self.served();
        let (defined, volumes) = (&served.config.hosts, self.volumes.served());
        let shared = self.volumes.shared_host(host);
        let host = shared.as_ref().unwrap_or_else(|| defined.resolve(host));
        let name = defined.name_of(host);
        let mut exports = served.exports.iter().chain(volumes.iter().map(|it| &it.export));
        let allowing = exports.clone().filter(|it| it.access.allows(host)).map(|it| &it.nqn);
        let meant = Vec::from_iter(allowing.filter(|&nqn| only.is_none_or(|only| only == nqn)));
        let controllers = self.target.controllers();
        // A subsystem that allows any host does not count, or a mistyped name would pass.
        let is_listed = |it: &SubsystemExport| {
            matches!(&it.access, Access::Hosts(hosts) if hosts.contains(host))
                || it.grants.contains_key(host)
        };
        let is_known = exports.any(is_listed)
            || defined.get(host).is_some()
            || controllers.iter().any(|it| it.host == *host);
        if meant.is_empty() || only.is_none() && !is_known {
            bail!(match only {
                Some(nqn) => Error::not_found(&Item::Host(nqn.clone(), host.clone())),
                None => NotFound.with(format!(
                    "there is no host {name} in any subsystem. See `farblockd status`"
                )),
            });
        }
        let (mut changes, mut fault, controllers) = (Vec::new(), None, by_subsystem(&controllers));
        for nqn in meant {
            let own = controllers.get(nqn).into_iter().flatten().filter(|it| it.host == *host);
            // After a failure, the host is still disconnected from the other subsystems.
            match if dry_run { Ok(own.count()) } else { self.target.disconnect(nqn, host) } {
                Ok(0) => {}
                Ok(_) => changes.push(format!("disconnect host {name} from {nqn}")),
                Err(error) => fault = Some(Error::unfinished(error)),
            }
        }
        match self.volumes.disconnect_shared(host, only, dry_run) {
            Ok(lines) => changes.extend(lines),
            Err(error) => {
                fault = Some(Error::unfinished(format!("only at this gateway: {error:#}")))
            }
        }
        changes.iter().filter(|_| !dry_run).for_each(|change| info!("changed: {change}"));
        fault.map_or(Ok(Outcome { changes, ..Outcome::default() }), |fault| Err(fault.into()))
    }

    fn reload(&self, served: &Served, path: &Path, options: ChangeOptions) -> Result<Outcome> {
        let outcome = File::read(path).and_then(|file| {
            // A file is empty for a moment while some editors save it.
            if file.is_blank() && !(served.exports.is_empty() && served.config.pools.is_empty()) {
                bail!("{} is empty. To remove everything, leave a comment in it", path.display());
            }
            let config = file.parse().map_err(|error| InvalidConfig.with(error))?;
            let losses = self.check_change(served, &config, options.flags)?;
            let mut outcome = self.apply(served, config, None, &options)?;
            report_losses(losses, options.flags, &mut outcome);
            Ok(outcome)
        });
        if !options.flags.dry_run {
            let refusal = outcome.as_ref().err().filter(|error| has_changed_nothing(error));
            let reason = refusal.map(|error| format!("{error:#}"));
            if let Some(reason) = &reason {
                warn!(reason, "the reload is refused, and nothing has changed: {reason}");
            }
            *self.reload_error.lock().unwrap() = reason;
        }
        outcome
    }
}

fn report_losses(losses: Vec<String>, flags: Flags, outcome: &mut Outcome) {
    losses.iter().filter(|_| !flags.dry_run).for_each(|loss| warn!("{loss}"));
    outcome.warnings.extend(losses);
}
