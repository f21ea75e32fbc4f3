//! A pool's own copy of the hosts' definitions, which all of its gateways go by.
//!
//! Each gateway may have a `[[host]]` table for a host, and those may differ. So the copy remembers
//! what each gateway's table last said, and takes from it only the fields that have changed since.
//! An old table then never undoes what was done at another gateway.

use std::collections::BTreeMap;

use farblock_nvme::{KeyKind, KeySet};
use farblock_target_core::export::{Grant, HostKeys, Key, KeyError, Keys, TlsKey};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Field {
    Name,
    Groups,
    Dhchap,
    Controller,
    Tls,
}

impl Field {
    pub const ALL: [Self; 5] =
        [Self::Name, Self::Groups, Self::Dhchap, Self::Controller, Self::Tls];

    /// The key of a `[[host]]` table that gives it.
    pub fn setting(self) -> &'static str {
        match self {
            Self::Name => "name",
            Self::Groups => "groups",
            Self::Dhchap => "dhchap_key_file",
            Self::Controller => "dhchap_controller_key_file",
            Self::Tls => "tls_key_file",
        }
    }
}

/// The fields that a host has. Groups and keys are lines.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, derive_more::Debug)]
#[debug("{:?}", _0.keys())]
pub struct Definition(BTreeMap<Field, String>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SharedHost {
    /// `None` once the host has been deleted. The entry stays, so that a table that some gateway
    /// still has does not pass for a new one.
    pub definition: Option<Definition>,
    /// For each gateway that has a table, a digest of each field that it has.
    seen: BTreeMap<Uuid, BTreeMap<Field, u64>>,
}

impl Definition {
    pub fn new(name: Option<&str>, groups: &[String], keys: &HostKeys) -> Self {
        fn lines<K: KeyKind>(keys: Option<&KeySet<K>>, reveal: fn(&K) -> String) -> String {
            Vec::from_iter(keys.into_iter().flat_map(KeySet::iter).map(reveal)).join("\n")
        }
        let dhchap = keys.dhchap.as_ref();
        let values = [
            name.unwrap_or_default().to_owned(),
            groups.join("\n"),
            lines(dhchap.map(|it| &it.host), Key::reveal),
            lines(dhchap.and_then(|it| it.controller.as_ref()), Key::reveal),
            lines(keys.tls.as_ref(), TlsKey::reveal),
        ];
        Self(Field::ALL.into_iter().zip(values).filter(|it| !it.1.is_empty()).collect())
    }

    pub fn name(&self) -> Option<&str> {
        self.0.get(&Field::Name).map(String::as_str)
    }

    pub fn groups(&self) -> Vec<String> {
        self.0
            .get(&Field::Groups)
            .into_iter()
            .flat_map(|it| it.lines())
            .map(str::to_owned)
            .collect()
    }

    /// What the host must prove, whatever this gateway's own tables say.
    pub fn grant(&self) -> Grant {
        let keys = self.keys();
        let suspended =
            keys.as_ref().err().map(|it| format!("its keys in Ceph cannot be read: {it}"));
        Grant { keys: keys.unwrap_or_default(), allow_no_key: true, suspended, ..Grant::default() }
    }

    fn keys(&self) -> Result<HostKeys, KeyError> {
        let parse = |field| self.0.get(&field).map(|it| it.parse()).transpose();
        let (host, controller) = (parse(Field::Dhchap)?, parse(Field::Controller)?);
        let tls = self.0.get(&Field::Tls).map(|it| it.parse()).transpose()?;
        Ok(HostKeys { dhchap: host.map(|host| Keys { host, controller }), tls })
    }

    fn digests(&self) -> BTreeMap<Field, u64> {
        let digest = |text| {
            u64::from_le_bytes(*Sha256::digest(text).first_chunk().expect("it has 32 bytes"))
        };
        self.0.iter().map(|(&field, text)| (field, digest(text))).collect()
    }

    fn set(&mut self, field: Field, value: Option<&String>) {
        self.0.remove(&field);
        self.0.extend(value.map(|it| (field, it.clone())));
    }
}

impl SharedHost {
    /// A host that is locked out.
    pub fn unreadable() -> Self {
        let definition = Definition([(Field::Dhchap, "unreadable".to_owned())].into());
        Self { definition: Some(definition), ..Self::default() }
    }

    /// A host that the pool has never known.
    pub fn new(gateway: Uuid, table: &Definition) -> Self {
        Self { definition: Some(table.clone()), seen: [(gateway, table.digests())].into() }
    }

    pub fn has_table_at(&self, gateway: Uuid) -> bool {
        self.seen.contains_key(&gateway)
    }

    /// Takes in a gateway's table. The `given` fields count even if they have not changed.
    pub fn merge(&mut self, gateway: Uuid, table: &Definition, given: &[Field]) {
        let digests = table.digests();
        let before = self.seen.insert(gateway, digests.clone());
        let has_changed =
            |field| before.as_ref().is_some_and(|it| it.get(field) != digests.get(field));
        let fields =
            Vec::from_iter(Field::ALL.iter().filter(|it| given.contains(it) || has_changed(it)));
        match &mut self.definition {
            Some(shared) => fields.into_iter().for_each(|it| shared.set(*it, table.0.get(it))),
            None if !fields.is_empty() => self.definition = Some(table.clone()),
            None => {}
        }
    }

    /// A table that is taken out of a gateway's file takes its groups with it, but never a key.
    pub fn lose_table(&mut self, gateway: Uuid) {
        let had_groups =
            self.seen.remove(&gateway).is_some_and(|it| it.contains_key(&Field::Groups));
        if let Some(shared) = self.definition.as_mut().filter(|_| had_groups) {
            shared.set(Field::Groups, None);
        }
    }

    pub fn drop_name(&mut self) {
        self.definition.iter_mut().for_each(|it| it.set(Field::Name, None));
    }
}
