//! Replacing the drive of a namespace that is still being served, as when its own has failed.

use std::sync::Arc;

use farblock_nvme::Nqn;

use super::plan::{Wish, leads_to};
use super::{Running, Served};
use crate::config::Config;
use crate::control::calls::{Flags, Refusal};

impl Running {
    /// Takes the namespace offline if `config` leads to another drive, and looking shows that one to
    /// be fit. The old drive must go first, since the new one may inherit its reservations.
    pub(super) fn make_way(
        &self,
        config: &Config,
        (nqn, id): (&Nqn, u32),
        wish: &Wish,
    ) -> Result<Arc<Served>, Refusal> {
        let mut served = self.served();
        let wanted = config.subsystem(nqn).and_then(|it| it.namespace(id));
        if wanted.zip(self.target.medium(nqn, id)).is_none_or(|(it, own)| leads_to(it, &own)) {
            return Ok(served);
        }
        let without = Arc::make_mut(&mut served);
        without.offline.insert((nqn.clone(), id), "its drive is being replaced".to_owned());
        let own = without.exports.iter_mut().filter(|it| it.nqn == *nqn);
        own.for_each(|it| it.namespaces.retain(|it| it.id != id));
        let trial =
            Wish { flags: Flags { dry_run: true, ..wish.flags }, review: wish.review.clone() };
        self.apply(&served, config.clone(), None, &trial)?;
        if !wish.flags.dry_run {
            *self.served.lock().unwrap() = served.clone();
            // A drive that has failed can't be flushed.
            let closed = self.target.reconfigure(served.exports.clone());
            closed.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        Ok(served)
    }
}
