//! The other targets that discovery leads to.

use std::time::{Duration, Instant};

use farblock_fabric::{Address, Endpoint, Lookup};

/// How long all lookups together may take. A promotion or demotion may be waiting behind them.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// The configured addresses, each with the endpoints that its name last resolved to.
#[derive(Clone, Default)]
pub struct Referrals(pub Vec<(Address, Vec<Endpoint>)>);

impl Referrals {
    /// Resolves the addresses that are new, or with `again` all of them. A failure is only a
    /// warning and keeps the old endpoints, since another node's name must not keep this node from
    /// serving.
    pub fn resolve(&self, wanted: &[Address], again: bool, warnings: &mut Vec<String>) -> Self {
        let deadline = Instant::now() + LOOKUP_TIMEOUT;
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
