//! From a call to the configuration that it asks for.

mod in_use;

use std::path::Path;

use anyhow::anyhow;
use farblock_nvme::Nqn;
use farblock_target_core::export::{Access, SubsystemExport};
use tracing::{info, warn};

use super::edits::{doubt, edits, with_ana};
use super::plan::{Review, Wish};
use super::{Running, Served};
use crate::config::{Config, File};
use crate::control::calls::{Action, Change, Flags, Item, Outcome, Refusal};
use crate::state::State;

const NO_FILE: &str = "this daemon was started without --config, so a change would be lost at its \
    next start. Put its settings in a file, and start it with `farblockd serve --config FILE`";

impl Running {
    pub(super) fn carry_out(&self, change: &Change) -> Result<Outcome, Refusal> {
        let mut outcome = self.dispatch(change);
        let is_made = outcome.as_ref().map_or_else(|it| !it.has_changed_nothing(), |_| true);
        // A change of role must not wait for the volumes of another subsystem.
        let can_admit = !matches!(change.action, Action::Promote(_) | Action::Demote(_));
        if is_made && can_admit && !change.flags.dry_run {
            let warnings = self.follow_admission()?;
            outcome.iter_mut().for_each(|it| it.warnings.extend_from_slice(&warnings));
        }
        outcome
    }

    fn dispatch(&self, change: &Change) -> Result<Outcome, Refusal> {
        let served = self.served();
        let review = match (&change.action, change.flags.forget) {
            (_, false) => Review::Nothing,
            (Action::Remove(Item::Subsystem(nqn)), _) => Review::Remains(nqn.clone(), None),
            (Action::Remove(Item::Namespace(nqn, id)), _) => {
                Review::Remains(nqn.clone(), Some(*id))
            }
            _ => return Err(Refusal::Invalid("only the removal of namespaces can forget".into())),
        };
        let dry_run = change.flags.dry_run;
        match &change.action {
            Action::Disconnect(nqn, host) => {
                return self.disconnect(&served, (nqn.as_ref(), host), dry_run);
            }
            Action::Promote(nqn) => return self.promote(nqn, change.flags),
            Action::Demote(nqn) => return self.demote(nqn, dry_run),
            _ => {}
        }
        let mut wish = Wish { flags: change.flags, review };
        let Some(path) = &served.config.file else {
            // Only what makes no promise to last.
            let Action::Ana(ana) = &change.action else { return Err(anyhow!(NO_FILE).into()) };
            wish.review = Review::Group(ana.group);
            return self.apply(&served, with_ana(&served, ana)?, None, &wish);
        };
        if let Action::Reload = change.action {
            return self.reload(&served, path, Wish { review: Review::Everything, ..wish });
        }
        let file = File::read(path)?;
        if !file.parse().is_ok_and(|config| config.means(&served.config)) {
            return Err(anyhow!(
                "{} has been edited since it was loaded. Run `farblockd reload` first, or undo \
                 the edit",
                path.display()
            )
            .into());
        }
        self.check_subsystem(&served, change)?;
        let (edits, namespace) = edits(&served, &change.action, &mut wish.review)?;
        let new = file.edited(&edits).map_err(|error| Refusal::Invalid(error.to_string()))?;
        let config = new.parse().map_err(|error| Refusal::Invalid(error.message))?;
        let losses = self.check_change(&served, &config, change.flags)?;
        let mut outcome = match &wish.review {
            Review::Drive { nqn, id, .. } => {
                self.adopt(config, (&file, &new), (nqn, *id), &wish)?
            }
            _ => self.apply(&served, config, Some((&file, &new)), &wish)?,
        };
        outcome.warnings.extend(
            doubt(&served, &change.action)
                .filter(|_| edits.is_empty() == outcome.changes.is_empty()),
        );
        report_losses(losses, change.flags, &mut outcome);
        self.admit((&change.action, change.flags), namespace.as_ref(), &mut outcome)?;
        if let Some((nqn, id)) = namespace.filter(|_| !change.flags.dry_run) {
            let now = self.served();
            outcome.namespace =
                now.namespace(&nqn, id).map(|it| self.report_namespace(&now, &nqn, it));
        }
        Ok(outcome)
    }

    /// Refuses a removal in a subsystem that is not served, since its name may be mistyped. One
    /// that was served once can be removed again, and its remains forgotten.
    fn check_subsystem(&self, served: &Served, change: &Change) -> Result<(), Refusal> {
        let (nqn, may_be_gone) = match &change.action {
            Action::Remove(Item::Subsystem(nqn)) => (nqn, true),
            Action::Remove(Item::Host(nqn, _) | Item::Namespace(nqn, _)) => {
                (nqn, change.flags.forget)
            }
            _ => return Ok(()),
        };
        let was_served = || match &self.last_state {
            Some(state) => state.has_served(nqn),
            None => State::read(self.folder.path()).is_ok_and(|state| state.has_served(nqn)),
        };
        match served.named(nqn) {
            Err(missing) if !(may_be_gone && was_served()) => Err(missing),
            _ => Ok(()),
        }
    }

    /// Refuses what a start would accept, but a change may not bring about. Gives what hosts lose.
    fn check_change(
        &self,
        old: &Served,
        new: &Config,
        flags: Flags,
    ) -> Result<Vec<String>, Refusal> {
        for nqn in
            new.subsystems.iter().flat_map(|it| &it.nqn).filter(|it| old.export(it).is_none())
        {
            nqn.check_input()
                .map_err(|error| Refusal::Invalid(format!("subsystem {nqn}: {error}")))?;
        }
        Ok(self.check_unused(old, new, flags.force)?)
    }

    /// It changes no configuration, and so needs no file.
    fn disconnect(
        &self,
        served: &Served,
        (only, host): (Option<&Nqn>, &Nqn),
        dry_run: bool,
    ) -> Result<Outcome, Refusal> {
        let allowing = served.exports.iter().filter(|it| it.access.allows(host)).map(|it| &it.nqn);
        let meant = Vec::from_iter(allowing.filter(|&nqn| only.is_none_or(|only| only == nqn)));
        let controllers = self.target.controllers();
        // A subsystem that lets any host in would let a mistyped name pass.
        let is_listed = |it: &SubsystemExport| {
            matches!(&it.access, Access::Hosts(hosts) if hosts.contains(host))
                || it.grants.contains_key(host)
        };
        let is_known =
            served.exports.iter().any(is_listed) || controllers.iter().any(|it| it.host == *host);
        if meant.is_empty() || only.is_none() && !is_known {
            return Err(match only {
                Some(nqn) => Refusal::missing(&Item::Host(nqn.clone(), host.clone())),
                None => Refusal::Missing(format!(
                    "there is no host {host} in any subsystem. See `farblockd status`"
                )),
            });
        }
        let (mut changes, mut fault) = (Vec::new(), None);
        for nqn in meant {
            let own = controllers.iter().filter(|it| (&it.subsystem, &it.host) == (nqn, host));
            // A failure must not spare its connections to the other subsystems.
            match if dry_run { Ok(own.count()) } else { self.target.disconnect(nqn, host) } {
                Ok(0) => {}
                Ok(_) => changes.push(format!("disconnect host {host} from {nqn}")),
                Err(error) => fault = Some(Refusal::Unfinished(error.to_string())),
            }
        }
        changes.iter().filter(|_| !dry_run).for_each(|change| info!("changed: {change}"));
        fault.map_or(Ok(Outcome { changes, ..Outcome::default() }), Err)
    }

    fn reload(&self, served: &Served, path: &Path, wish: Wish) -> Result<Outcome, Refusal> {
        let outcome = File::read(path).map_err(Refusal::from).and_then(|file| {
            // As it is while an editor saves it.
            if file.is_blank() && !served.exports.is_empty() {
                return Err(anyhow!(
                    "{} is empty. To remove everything, leave a comment in it",
                    path.display()
                )
                .into());
            }
            let config = file.parse().map_err(|error| Refusal::Invalid(error.to_string()))?;
            let losses = self.check_change(served, &config, wish.flags)?;
            let mut outcome = self.apply(served, config, None, &wish)?;
            report_losses(losses, wish.flags, &mut outcome);
            Ok(outcome)
        });
        if !wish.flags.dry_run {
            let refusal = outcome.as_ref().err().filter(|it| it.has_changed_nothing());
            refusal.inspect(
                |reason| warn!(%reason, "the reload is refused, and nothing has changed: {reason}"),
            );
            *self.reload_error.lock().unwrap() = refusal.map(ToString::to_string);
        }
        outcome
    }
}

fn report_losses(losses: Vec<String>, flags: Flags, outcome: &mut Outcome) {
    losses.iter().filter(|_| !flags.dry_run).for_each(|loss| warn!("{loss}"));
    outcome.warnings.extend(losses);
}
