//! Listeners whose name or IPv6 zone did not resolve at the start. Each is offline until it does.
//!
//! A change that brings such a listener is refused instead, since somebody is there to correct it.

use std::collections::HashMap;
use std::slice;
use std::sync::Arc;

use anyhow::Result;
use farblock_fabric::Address;
use tracing::{info, warn};

use super::Reconciler;
use super::served::Served;
use crate::config::{Config, Listener};

/// Why each of them is offline.
#[derive(Clone, Default)]
pub struct Unresolved(HashMap<Address, String>);

impl Unresolved {
    /// Looks every listener up. On a command line, a failure is far more often a mistake than a
    /// name service that is late, so there it is an error.
    pub fn among(config: &Config) -> Result<Self> {
        let mut reasons = HashMap::new();
        for address in config.listeners.iter().map(|listener| &listener.address) {
            match address.resolve() {
                Ok(_) => {}
                Err(error) if config.file.is_none() => return Err(error.into()),
                Err(error) => _ = reasons.insert(address.clone(), error.to_string()),
            }
        }
        Ok(Self(reasons))
    }

    pub fn reason(&self, address: &Address) -> Option<&String> {
        self.0.get(address)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0
            .iter()
            .map(|(address, reason)| format!("the listener {address} is offline: {reason}"))
    }
}

/// The positions of the listeners that have no endpoint yet.
fn unbound(served: &Served) -> impl Iterator<Item = usize> {
    (0..served.endpoints.len()).filter(|&position| served.endpoints[position].is_empty())
}

/// The positions of those that resolve by now. This blocks.
pub(super) fn resolvable(served: &Served) -> impl Iterator<Item = usize> {
    unbound(served).filter(|&position| served.config.listeners[position].address.resolve().is_ok())
}

impl Reconciler {
    /// Opens the listeners that have come to resolve.
    pub(super) fn open_resolved(&self) {
        let before = self.served();
        let positions = Vec::from_iter(resolvable(&before));
        let _guard = self.change_lock.lock();
        if !Arc::ptr_eq(&before, &self.served()) {
            return;
        }
        let mut served = Served::clone(&before);
        for position in positions {
            let listener @ Listener { address, .. } = &before.config.listeners[position];
            let opened = self.target.bind(slice::from_ref(listener), &[]).and_then(|bound| {
                let endpoints = bound.endpoints().concat();
                bound.open().map(|()| served.endpoints[position] = endpoints)
            });
            match opened.map_err(|error| error.to_string()) {
                Ok(()) => info!("the listener {address} has been found"),
                Err(reason) if served.unresolved.reason(address) == Some(&reason) => {}
                Err(reason) => {
                    warn!("the listener {address} is still offline: {reason}");
                    served.unresolved.0.insert(address.clone(), reason);
                }
            }
        }
        self.served.store(Arc::new(served));
    }
}
