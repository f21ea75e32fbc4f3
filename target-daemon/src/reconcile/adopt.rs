//! `farblockd adopt`: giving a namespace another drive, or a changed one.

use anyhow::{Result, bail};
use farblock_nvme::Nqn;
use farblock_target_api::Outcome;
use tracing::warn;

use super::load::{Outage, leads_to};
use super::options::{ChangeOptions, Recheck};
use super::{Reconciler, has_changed_nothing};
use crate::config::{Config, File};

impl Reconciler {
    /// If the namespace still has its old drive, that is released first, since the new drive may
    /// inherit its reservations. A dry run must accept the new drive before that, and if the change
    /// then fails, the old drive is brought back.
    pub(super) fn adopt(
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
}
