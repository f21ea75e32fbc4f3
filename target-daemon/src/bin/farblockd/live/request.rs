//! From a call to the configuration that it asks for.

use std::path::Path;

use anyhow::anyhow;
use farblock_nvme::Nqn;
use tracing::{info, warn};

use super::edits::{doubt, edits, with_ana};
use super::plan::{Review, Wish};
use super::{Running, Served};
use crate::config::File;
use crate::control::calls::{Action, Change, Item, Outcome, Refusal};

const NO_FILE: &str = "this daemon was started without --config, so a change would be lost at its \
    next start. Put its settings in a file, and start it with `farblockd serve --config FILE`";

impl Running {
    pub(super) fn carry_out(&self, change: &Change) -> Result<Outcome, Refusal> {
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
            Action::Disconnect(nqn, host) => return self.disconnect(&served, (nqn, host), dry_run),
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
        let (edits, namespace) = edits(&served, &change.action, &mut wish.review)?;
        let new = file.edited(&edits).map_err(|error| Refusal::Invalid(error.to_string()))?;
        let config = new.parse().map_err(|error| Refusal::Invalid(error.message))?;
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
        if let Some((nqn, id)) = namespace.filter(|_| !change.flags.dry_run) {
            let now = self.served();
            outcome.namespace =
                now.namespace(&nqn, id).map(|it| self.report_namespace(&now, &nqn, it));
        }
        Ok(outcome)
    }

    /// It changes no configuration, and so needs no file.
    fn disconnect(
        &self,
        served: &Served,
        (nqn, host): (&Nqn, &Nqn),
        dry_run: bool,
    ) -> Result<Outcome, Refusal> {
        if !served.export(nqn).is_some_and(|it| it.access.allows(host)) {
            return Err(Refusal::missing(&Item::Host(nqn.clone(), host.clone())));
        }
        let count = match dry_run {
            true => self
                .target
                .controllers()
                .iter()
                .filter(|it| (&it.subsystem, &it.host) == (nqn, host))
                .count(),
            false => self
                .target
                .disconnect(nqn, host)
                .map_err(|it| Refusal::Unfinished(it.to_string()))?,
        };
        let change = (count > 0).then(|| format!("disconnect host {host} from {nqn}"));
        change.iter().filter(|_| !dry_run).for_each(|change| info!("changed: {change}"));
        Ok(Outcome { changes: Vec::from_iter(change), ..Outcome::default() })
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
            self.apply(served, config, None, &wish)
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
