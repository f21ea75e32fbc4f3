//! Giving a namespace the drive that the operator vouches for.

use anyhow::anyhow;
use farblock_nvme::Nqn;
use tracing::warn;

use super::Running;
use super::plan::{Review, Wish, leads_to};
use crate::config::{Config, File};
use crate::control::calls::{Flags, Outcome, Refusal};
use crate::load::Outage;

impl Running {
    /// If the namespace still has another drive, that must go first, since the new one may inherit
    /// its reservations. It goes only once the new one looks fit, and comes back if that then fails.
    pub(super) fn adopt(
        &self,
        config: Config,
        files: (&File, &File),
        (nqn, id): (&Nqn, u32),
        wish: &Wish,
    ) -> Result<Outcome, Refusal> {
        self.needs_root("adopt a drive")?;
        let (served, medium) = (self.served(), self.target.medium(nqn, id));
        let wanted =
            config.subsystem(nqn).and_then(|it| it.namespace(id)).expect("it has been located");
        let (before, export) = served.namespace(nqn, id).expect("it has been located");
        if wanted.is_promotable {
            return Err(anyhow!(
                "{nqn} is promotable, so its identifiers are all configured, and nothing is adopted"
            )
            .into());
        }
        // `size` would make a mistyped path an empty file.
        if let Some(path) = wanted.path().filter(|&it| Some(it) != before.path() && !it.exists()) {
            return Err(anyhow!("{} does not exist. Check the path", path.display()).into());
        }
        let Some(medium) = medium.filter(|it| !leads_to(wanted, it)) else {
            return self.apply(&served, config, Some(files), wish);
        };
        let has_failed = !leads_to(before, &medium)
            || self.target.counters(nqn, id).is_some_and(|it| it.media_errors > 0);
        drop(medium);
        if !has_failed && self.target.controllers().iter().any(|it| it.subsystem == *nqn) {
            let label = before.label();
            return Err(anyhow!(
                "{label} has not failed, and hosts may be using it. Disconnect them first"
            )
            .into());
        }

        let outage = Outage::new("its drive is being replaced".to_owned(), export.cloned());
        let without = served.without(nqn, id, outage);
        let trial =
            Wish { flags: Flags { dry_run: true, ..wish.flags }, review: wish.review.clone() };
        let foreseen = self.apply(&without, config.clone(), None, &trial)?;
        if wish.flags.dry_run {
            return Ok(foreseen);
        }
        self.take_offline(nqn, id, without.clone());
        let adopted = self.apply(&without, config, Some(files), wish);
        if adopted.as_ref().is_err_and(Refusal::has_changed_nothing) {
            let back = Wish { flags: Flags::default(), review: Review::Offline };
            _ = self
                .apply(&without, without.config.clone(), None, &back)
                .inspect_err(|error| warn!("{error}"));
        }
        adopted
    }
}
