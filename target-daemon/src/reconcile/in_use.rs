//! Refusing to take a namespace away from a host that depends on it.
//!
//! This does not protect a host that is removed from a subsystem altogether, since revoking a host
//! must always work.

use anyhow::{Result, ensure};
use farblock_nvme::Nqn;
use farblock_target_api::ErrorCode;
use farblock_target_core::ControllerInfo;
use uuid::Uuid;

use super::served::Served;
use super::{Reconciler, by_subsystem};
use crate::config::{Config, Grant, Namespace, Subsystem};

/// How many losses a refusal names.
const MAX_NAMED: usize = 8;

/// What a host may do with a namespace.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Permission {
    Nothing,
    Read,
    Write,
}

/// A host that has reserved a namespace or is using it.
struct Dependent {
    /// A reservation names its holder by host ID, so the NQN is known only while it is connected.
    host: Option<Nqn>,
    /// Such as `host A, which has reserved it`.
    description: String,
    needs: Permission,
}

impl Reconciler {
    /// Refuses `new` if hosts would lose what they depend on. With `force`, gives a warning for
    /// each loss instead.
    pub(super) fn check_unused(
        &self,
        old: &Served,
        new: &Config,
        force: bool,
    ) -> Result<Vec<String>> {
        let (controllers, mut losses) = (self.target.controllers(), Vec::new());
        let controllers = by_subsystem(&controllers);
        for (before, export) in old.subsystems() {
            let (nqn, after) = (&export.nqn, new.subsystem(&export.nqn));
            let own = controllers.get(nqn).map_or(&[][..], Vec::as_slice);
            let keeps_grants = after.is_some_and(|it| it.grants == before.grants);
            for namespace in &before.namespaces {
                if !keeps_grants || after.is_none_or(|it| it.namespace(namespace.id).is_none()) {
                    losses.extend(self.losses((nqn, namespace), (before, after), own));
                }
            }
        }
        let more = losses.len().saturating_sub(MAX_NAMED);
        ensure!(
            force || losses.is_empty(),
            ErrorCode::NamespaceInUse.with(format!(
                "this would take {}{}. Have those hosts let go first, or give --force \
                 (force=true in the API)",
                losses[..losses.len() - more].join("; and "),
                if more > 0 { format!("; and {more} more") } else { String::new() }
            ))
        );
        Ok(losses.into_iter().map(|loss| format!("this takes {loss}")).collect())
    }

    fn losses(
        &self,
        (nqn, namespace): (&Nqn, &Namespace),
        (before, after): (&Subsystem, Option<&Subsystem>),
        controllers: &[&ControllerInfo],
    ) -> Vec<String> {
        let id = namespace.id;
        let kept = after.filter(|it| it.namespace(id).is_some());
        // The permission that a host is left with, if it stays in the subsystem and gets less than
        // it had and needs.
        let left = |host: &Nqn, needs| {
            let left = kept.map_or(Permission::Nothing, |it| permission(it, host, id));
            let stays = after.is_none_or(|it| it.access.allows(host));
            (stays && left < needs && left < permission(before, host, id)).then_some(left)
        };
        let loss = |Dependent { host, mut description, needs }| {
            let left = match (host, kept) {
                (Some(host), _) => left(&host, needs)?,
                (None, None) => Permission::Nothing,
                (None, Some(kept)) => {
                    let is_absent = |host: &&Nqn| controllers.iter().all(|it| it.host != **host);
                    let mut absent = kept.grants.keys().filter(is_absent);
                    let (host, left) = absent.find_map(|it| Some((it, left(it, needs)?)))?;
                    description += &format!(" and may be {host}");
                    left
                }
            };
            let part = if left == Permission::Read { "the right to write to " } else { "" };
            let label = namespace.label();
            Some(format!("{part}namespace {id} of {nqn} ({label}) away from {description}"))
        };
        self.dependents(nqn, id, controllers).into_iter().filter_map(loss).collect()
    }

    fn dependents(&self, nqn: &Nqn, id: u32, controllers: &[&ControllerInfo]) -> Vec<Dependent> {
        let reservations = self.target.reservations(nqn, id).unwrap_or_default();
        let served = self.served();
        let holders = reservations.keys.keys().filter(|host| reservations.is_holder(host));
        let mut all = Vec::new();
        for holder in holders.copied().map(Uuid::from_bytes) {
            let host = controllers.iter().find(|it| it.host_id == holder).map(|it| it.host.clone());
            let description = match &host {
                Some(host) => {
                    format!("host {}, which has reserved it", served.config.hosts.name_of(host))
                }
                None => format!("the absent host with ID {holder}, which has reserved it"),
            };
            all.push(Dependent { host, description, needs: Permission::Write });
        }
        let writers = self.target.writers(nqn, id);
        for host in self.target.users(nqn, id) {
            let (needs, usage) = match writers.contains(&host) {
                true => (Permission::Write, "is connected and has written to it"),
                false => (Permission::Read, "is reading it"),
            };
            if all.iter().all(|it| it.host.as_ref() != Some(&host)) {
                let description =
                    format!("host {}, which {usage}", served.config.hosts.name_of(&host));
                all.push(Dependent { host: Some(host), description, needs });
            }
        }
        all
    }
}

fn permission(subsystem: &Subsystem, host: &Nqn, id: u32) -> Permission {
    match subsystem.grants.get(host) {
        Some(Grant { namespaces: Some(ids), .. }) if !ids.contains(&id) => Permission::Nothing,
        Some(Grant { read_only: true, .. }) => Permission::Read,
        _ => Permission::Write,
    }
}
