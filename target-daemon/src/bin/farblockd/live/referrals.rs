//! The other targets that discovery leads to.

use std::time::{Duration, Instant};

use farblock_fabric::{Address, Endpoint, Lookup};

/// How long all lookups together may take. A promotion or demotion may be waiting behind them.
const PATIENCE: Duration = Duration::from_secs(3);

/// The configured addresses, each with what its name stood for when it was last looked up.
#[derive(Clone, Default)]
pub struct Referrals(pub Vec<(Address, Vec<Endpoint>)>);

impl Referrals {
    /// Looks up the addresses that are new, or with `again` all. Another node's name must not keep
    /// this one from serving, so a failure is only a warning, and leaves what was known.
    pub fn renewed(&self, wanted: &[Address], again: bool, warnings: &mut Vec<String>) -> Self {
        let deadline = Instant::now() + PATIENCE;
        let started = Vec::from_iter(wanted.iter().map(|address| {
            let known = self.0.iter().find(|it| it.0 == *address).map(|it| it.1.clone());
            let lookup = (again || known.is_none()).then(|| Lookup::start(address, || ()));
            (address, known.unwrap_or_default(), lookup)
        }));
        Self(Vec::from_iter(started.into_iter().map(|(address, known, lookup)| {
            let endpoints = match lookup.map(|it| it.finish(deadline)) {
                Some(Ok(found)) => found,
                Some(Err(error)) => {
                    warnings.push(format!("referral {address}: {error}, and reload"));
                    known
                }
                None => known,
            };
            (address.clone(), endpoints)
        })))
    }

    pub fn endpoints(&self) -> Vec<Endpoint> {
        self.0.iter().flat_map(|it| &it.1).copied().collect()
    }
}
