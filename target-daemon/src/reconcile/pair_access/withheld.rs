//! What a promoted target's own file allows, and the record of the last active target did not.
//!
//! Only the differences are kept. So any other change on the active target holds at once, and a
//! difference ends when the file comes to agree, or when the operator repeats an `add`.
//!
//! Each export here has its hosts' definitions folded in, by [`apply_definitions`].

use std::collections::{BTreeMap, BTreeSet};

use farblock_nvme::Nqn;
use farblock_target_api::Keys;
use farblock_target_core::export::{Access, Grant, Hosts, SubsystemExport};

use super::record::{AdmissionRecord, Rights};
use crate::config::{self, Namespace};
use crate::display;
use crate::sys::quoted;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Withheld {
    /// The file lets any host in, and the record only those of `hosts`.
    any_host: bool,
    /// The most that each host may do, or `None` if it may not connect.
    hosts: BTreeMap<Nqn, Option<Rights>>,
    pub(super) namespaces: BTreeSet<u32>,
}

/// Makes `export` say by itself who gets in, and with which keys.
pub fn apply_definitions(export: &mut SubsystemExport, hosts: &Hosts) {
    for (host, defined) in hosts.by_nqn.iter().filter(|it| export.access.allows(it.0)) {
        let grant = export.grants.entry(host.clone()).or_default();
        if !grant.allow_no_key {
            grant.keys.dhchap = grant.keys.dhchap.take().or_else(|| defined.keys.dhchap.clone());
            grant.keys.tls = grant.keys.tls.take().or_else(|| defined.keys.tls.clone());
        }
        grant.suspended = grant.suspended.take().or_else(|| defined.suspended.clone());
    }
    if hosts.require_keys {
        let keyed =
            export.grants.iter().filter(|it| !it.1.keys.is_empty() || it.1.suspended.is_some());
        export.access = Access::Hosts(keyed.map(|it| it.0.clone()).collect());
    }
}

fn grant_of(export: &SubsystemExport, host: &Nqn) -> Grant {
    export.grants.get(host).cloned().unwrap_or_default()
}

impl Withheld {
    /// With `are_new`, the namespaces that the record lacks are new to both targets.
    pub fn new(export: &SubsystemExport, record: &AdmissionRecord, are_new: bool) -> Self {
        let unknown = (export.namespaces.iter())
            .filter(|it| !are_new && record.namespaces.get(&it.id) != Some(&it.uuid));
        let mut own = Self { namespaces: unknown.map(|it| it.id).collect(), ..Self::default() };
        match (&export.access, &record.hosts) {
            (_, None) => {}
            (Access::AnyHost, Some(recorded)) => {
                own.any_host = true;
                for (host, rights) in recorded {
                    own.hosts.extend(host.parse().ok().map(|host| (host, Some(rights.clone()))));
                }
            }
            (Access::Hosts(hosts), Some(recorded)) => {
                let limit = |host: &Nqn| (host.clone(), recorded.get(host.as_str()).cloned());
                own.hosts = hosts.iter().map(limit).collect();
            }
        }
        own.forget_agreed(export);
        own
    }

    /// Forgets what `export` no longer asks for.
    pub fn forget_agreed(&mut self, export: &SubsystemExport) {
        self.namespaces.retain(|&id| export.namespaces.iter().any(|it| it.id == id));
        self.any_host &= export.access == Access::AnyHost;
        if self.any_host {
            return;
        }
        self.hosts.retain(|host, limit| {
            let is_listed = export.access.allows(host);
            let Some(limit) = limit else { return is_listed };
            let own = grant_of(export, host);
            let both = limit.narrow(host, &own);
            // Once the keys agree, the host's keys may change like any other's.
            if !own.keys.is_empty() && both.keys == own.keys {
                limit.forget_keys();
            }
            is_listed && (limit.key_digest.is_some() || both != own)
        });
    }

    pub fn has_namespace(&self, id: u32) -> bool {
        self.namespaces.contains(&id)
    }

    pub fn allow_any_host(&mut self) {
        self.any_host = false;
        self.hosts.clear();
    }

    /// Stops withholding those of a host's `keys` that a call has set, or everything if it set
    /// none.
    pub fn allow_host(&mut self, host: &Nqn, keys: &Keys) {
        let is_set = |name: &str| keys.iter().any(|(key, _)| key == name);
        let Some(Some(limit)) = self.hosts.get_mut(host).filter(|_| !keys.is_empty()) else {
            self.hosts.remove(host);
            return;
        };
        if is_set("dhchap_key_file") || is_set("tls_key_file") {
            limit.forget_keys();
        }
        limit.namespaces.take_if(|_| is_set("namespaces"));
        limit.read_only &= !is_set("read_only");
    }

    /// The hosts that could connect with a key that the record does not vouch for, or with none.
    pub fn with_other_keys(&self, export: &SubsystemExport) -> Vec<Nqn> {
        let differs = |(host, limit): &(&Nqn, &Option<Rights>)| {
            let Some(limit) = limit.as_ref().filter(|it| it.key_digest.is_some()) else {
                return false;
            };
            let own = grant_of(export, host);
            own.keys.is_empty() || limit.narrow(host, &own).keys != own.keys
        };
        self.hosts.iter().filter(differs).map(|(host, _)| host.clone()).collect()
    }

    /// Takes out of `export` what is withheld.
    pub fn narrow(&self, export: &mut SubsystemExport) {
        export.namespaces.retain(|it| !self.has_namespace(it.id));
        export.access = self.access(export);
        for (host, limit) in self.hosts.iter().filter(|it| export.access.allows(it.0)) {
            let Some(limit) = limit else { continue };
            let grant = export.grants.entry(host.clone()).or_default();
            *grant = limit.narrow(host, grant);
            if limit.key_digest.is_some() {
                // Otherwise the target would take a withheld kind of key from the definition.
                grant.allow_no_key = true;
                // The host is suspended and not removed, so that it waits and keeps its disks.
                if grant.keys.is_empty() {
                    grant.suspended.get_or_insert_with(|| OTHER_KEY.to_owned());
                }
            }
        }
    }

    /// The admission record for `export`, less what is withheld. `namespaces` includes the offline
    /// ones, since the other target may be able to serve those.
    pub fn record(&self, export: &SubsystemExport, namespaces: &[Namespace]) -> AdmissionRecord {
        let rights = |host: &Nqn| {
            let limit = self.hosts.get(host).cloned().flatten().unwrap_or_default();
            let mut rights = Rights::of(host, &limit.narrow(host, &grant_of(export, host)));
            if rights.key_digest.is_none() {
                (rights.key_digest, rights.more_key_digests) =
                    (limit.key_digest, limit.more_key_digests);
            }
            (host.as_str().to_owned(), rights)
        };
        let served = namespaces.iter().filter(|it| !self.has_namespace(it.id));
        AdmissionRecord {
            nqn: export.nqn.as_str().to_owned(),
            hosts: match self.access(export) {
                Access::AnyHost => None,
                Access::Hosts(hosts) => Some(hosts.iter().map(rights).collect()),
            },
            namespaces: served.filter_map(|it| Some((it.id, it.uuid?))).collect(),
        }
    }

    fn access(&self, export: &SubsystemExport) -> Access {
        let listed = match &export.access {
            Access::AnyHost if self.any_host => self.hosts.keys().cloned().collect(),
            Access::AnyHost => return Access::AnyHost,
            Access::Hosts(hosts) => hosts.clone(),
        };
        let is_allowed = |host: &Nqn| self.hosts.get(host) != Some(&None);
        Access::Hosts(listed.into_iter().filter(is_allowed).collect())
    }

    /// A sentence for each thing, with the command that allows it.
    pub fn reasons(&self, export: &SubsystemExport, defined: &config::Hosts) -> Vec<String> {
        const LAST: &str = "the last active target";
        let (nqn, mut reasons) = (quoted(export.nqn.as_str()), Vec::new());
        if self.any_host {
            reasons.push(format!(
                "{nqn} lets in only the hosts that {LAST} listed, and none that needs a key \
                 that this one lacks. List them here too. To let in any host, run `farblockd \
                 subsystem add {nqn} --allow-any-host`"
            ));
        }
        let other_keys = self.with_other_keys(export);
        for (host, limit) in self.hosts.iter().filter(|_| !self.any_host) {
            let state = match limit.as_ref().map(|it| it.narrow(host, &grant_of(export, host))) {
                None => format!("is shut out, since {LAST} did not let it in"),
                Some(both) if other_keys.contains(host) && both.keys.is_empty() => {
                    format!("is locked out: {OTHER_KEY}")
                }
                Some(both) => {
                    let rights = display::rights(both.namespaces.as_ref(), both.read_only);
                    match other_keys.contains(host) {
                        true => format!("may {rights}, with only the keys that {LAST} accepted"),
                        false => format!("may {rights} and no more, as on {LAST}"),
                    }
                }
            };
            let name = defined.name_of(host);
            reasons.push(format!(
                "host {name} {state}. If this target's file is right, run `farblockd host add \
                 {nqn} {}`",
                quoted(name)
            ));
        }
        for it in export.namespaces.iter().filter(|it| self.has_namespace(it.id)) {
            reasons.push(format!(
                "namespace {} is not served, since {LAST} did not have it. If this target's file \
                 is right, run `farblockd namespace add {nqn} {}`",
                it.id,
                quoted(&it.label)
            ));
        }
        reasons
    }
}

const OTHER_KEY: &str = "the last active target demanded a key of it that this one lacks. Copy \
    its key file here, and reload";

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use farblock_target_core::export::{self, HostExport, HostKeys, Key, KeySet, TlsKey};
    use proptest::option::of;
    use proptest::prelude::*;

    use super::*;

    static KEYS: LazyLock<[Key; 2]> = LazyLock::new(|| [(); 2].map(|()| Key::generate(None)));
    const HOSTS: [&str; 3] = ["a", "b", "never-listed"];

    fn dhchap(host: KeySet<Key>) -> HostKeys {
        HostKeys { dhchap: Some(export::Keys { host, controller: None }), tls: None }
    }

    fn export() -> impl Strategy<Value = SubsystemExport> {
        let ids = proptest::collection::btree_set(1..=2_u32, 0..=2);
        let grant = (of(0..2_usize), of(ids), any::<bool>()).prop_map(|(key, ids, read_only)| {
            let keys = key.map(|it| dhchap(KEYS[it].clone().into())).unwrap_or_default();
            Grant { keys, namespaces: ids, read_only, ..Grant::default() }
        });
        proptest::option::weighted(0.8, [of(grant.clone()), of(grant)]).prop_map(|listed| {
            let (nqn, serial) = ("pair".parse().unwrap(), "serial".to_owned());
            let mut export = SubsystemExport::new(nqn, serial, Access::AnyHost, Vec::new());
            if let Some(grants) = listed {
                for (host, grant) in HOSTS.into_iter().zip(grants) {
                    export.grants.extend(grant.map(|grant| (host.parse().unwrap(), grant)));
                }
                export.access = Access::Hosts(export.grants.keys().cloned().collect());
            }
            export
        })
    }

    /// Whether a host that has this key, if any, gets to read or write a namespace.
    fn permits(
        export: &SubsystemExport,
        host: &str,
        key: Option<&Key>,
        id: u32,
        writes: bool,
    ) -> bool {
        let host = host.parse().unwrap();
        let grant = export.grants.get(&host).cloned().unwrap_or_default();
        export.access.allows(&host)
            && grant.suspended.is_none()
            && grant.keys.dhchap.is_none_or(|keys| Some(&keys.host.current) == key)
            && grant.namespaces.is_none_or(|ids| ids.contains(&id))
            && !(writes && grant.read_only)
    }

    /// A subsystem that lists one host, which has these keys in its definition.
    fn defined(keys: HostKeys, require_keys: bool) -> SubsystemExport {
        let (nqn, host): (Nqn, Nqn) = ("pair".parse().unwrap(), "a".parse().unwrap());
        let access = Access::Hosts(vec![host.clone()]);
        let mut export = SubsystemExport::new(nqn, "serial".to_owned(), access, Vec::new());
        let by_nqn = [(host, HostExport { keys, ..HostExport::default() })].into();
        apply_definitions(&mut export, &Hosts { by_nqn, require_keys });
        export
    }

    /// What a target with the keys `own` accepts after one with `last`. `None` if it locks out.
    fn after_failover(last: HostKeys, own: HostKeys) -> Option<HostKeys> {
        let (record, mut own) =
            (Withheld::default().record(&defined(last, false), &[]), defined(own, false));
        Withheld::new(&own, &record, false).narrow(&mut own);
        let grant = own.grants.into_values().next().unwrap();
        grant.suspended.is_none().then_some(grant.keys)
    }

    #[test]
    fn a_rotation_locks_nobody_out_in_either_order_and_a_retired_key_stays_retired() {
        let [old, new] = KEYS.clone();
        let both = dhchap(KeySet { current: new.clone(), old: Some(old.clone()) });
        let [old, new] = [old, new].map(|key| dhchap(key.into()));
        for (last, own, accepted) in [
            (&old, &both, Some(&both)),
            (&both, &old, Some(&old)),
            (&both, &both, Some(&both)),
            (&both, &new, Some(&new)),
            (&new, &both, Some(&new)),
            (&new, &old, None),
        ] {
            assert_eq!(after_failover(last.clone(), own.clone()).as_ref(), accepted);
        }
    }

    #[test]
    fn a_tls_key_counts_only_if_the_last_active_target_accepted_it() {
        let tls =
            || HostKeys { dhchap: None, tls: Some(TlsKey::generate(export::Hash::Sha256).into()) };
        let (first, second, plain) = (tls(), tls(), dhchap(KEYS[0].clone().into()));
        let both = HostKeys { tls: first.tls.clone(), ..plain.clone() };
        for (last, own, accepted) in [
            (&first, &first, Some(&first)),
            (&first, &second, None),
            (&first, &HostKeys::default(), None),
            (&both, &first, Some(&first)),
            (&first, &both, Some(&first)),
            (&plain, &both, Some(&plain)),
        ] {
            assert_eq!(after_failover(last.clone(), own.clone()).as_ref(), accepted);
        }
    }

    #[test]
    fn a_host_that_require_keys_refused_stays_out() {
        let record = Withheld::default().record(&defined(HostKeys::default(), true), &[]);
        let mut own = defined(HostKeys::default(), false);
        Withheld::new(&own, &record, false).narrow(&mut own);
        assert_eq!(own.access, Access::Hosts(Vec::new()));
    }

    proptest! {
        #[test]
        fn no_chain_of_promotions_permits_what_one_of_the_files_forbade(
            files in [export(), export(), export()],
            host in proptest::sample::select(&HOSTS[..]),
            key in of(0..2_usize), id in 1..=2_u32, writes: bool,
        ) {
            let permits = |export| permits(export, host, key.map(|it| &KEYS[it]), id, writes);
            let key_of = |export: &SubsystemExport| {
                export.grants.get(&host.parse().unwrap()).and_then(|it| it.keys.dhchap.clone())
            };
            let (mut record, mut served) = (Withheld::default().record(&files[0], &[]), files.clone());
            for (file, served) in files.iter().zip(&mut served) {
                let withheld = Withheld::new(file, &record, false);
                withheld.narrow(served);
                let reasons = withheld.reasons(file, &Default::default());
                prop_assert_eq!(reasons.is_empty(), withheld == Withheld::default());
                record = withheld.record(file, &[]);
            }
            let [first, second, third] = files.each_ref().map(permits);
            // A target cannot check a key of which it has only the digest.
            let can_check = key_of(&files[0]).is_none() || key_of(&files[1]).is_some();
            prop_assert_eq!(permits(&served[0]), first);
            prop_assert_eq!(permits(&served[1]), first && second && can_check);
            // The second target's key counts only where the first had none.
            let is_overruled = key_of(&files[0]).is_some() && key_of(&files[0]) != key_of(&files[1]);
            prop_assert!(!permits(&served[2]) || first && third && (second || is_overruled));
        }
    }
}
