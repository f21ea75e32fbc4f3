//! The `[[host]]` tables, and what the name of a host or a group stands for.

use std::collections::HashMap;

use farblock_nvme::Nqn;
use farblock_target_api::volume::check_word;

use super::indexed::{Indexed, Keyed};
use super::key_files::{KeyFiles, key_files};
use super::table::{Field, Result, Section, Table, Unique};

/// What comes before the name of a group, wherever a call takes a host.
pub const GROUP_PREFIX: char = '@';

pub const HOST: Section = Section {
    name: "[[host]]",
    keys: &[
        "nqn",
        "name",
        "groups",
        "dhchap_key_file",
        "dhchap_controller_key_file",
        "tls_key_file",
    ],
};

/// A host's definition. It grants nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub nqn: Nqn,
    pub name: Option<String>,
    /// Where several of them are granted something, the first counts.
    pub groups: Vec<String>,
    pub key_files: KeyFiles,
}

#[derive(Clone, Debug, Default, PartialEq, derive_more::Deref)]
pub struct Hosts {
    #[deref]
    all: Indexed<Host>,
    by_name: HashMap<String, Nqn>,
}

impl Keyed for Host {
    type Key = Nqn;

    fn key(&self) -> Nqn {
        self.nqn.clone()
    }
}

impl Hosts {
    pub fn named(&self, name: &str) -> Option<&Nqn> {
        self.by_name.get(name)
    }

    /// The NQN of a host that a call gives by its NQN or its short name.
    pub fn resolve<'a>(&'a self, host: &'a Nqn) -> &'a Nqn {
        self.named(host.as_str()).unwrap_or(host)
    }

    /// What messages call a host.
    pub fn name_of<'a>(&'a self, host: &'a Nqn) -> &'a str {
        self.get(host).and_then(|it| it.name.as_deref()).unwrap_or(host.as_str())
    }

    pub fn has_keys(&self, host: &Nqn) -> bool {
        self.get(host).is_some_and(|it| !it.key_files.is_empty())
    }

    pub fn groups_of(&self, host: &Nqn) -> &[String] {
        self.get(host).map_or(&[], |it| &it.groups)
    }

    /// Refuses to grant anything to a mistyped short name, which would pass for the NQN of a host
    /// that has no key.
    pub fn check_known(&self, host: &Nqn) -> std::result::Result<(), String> {
        if self.by_name.is_empty() || self.get(host).is_some() || host.as_str().starts_with("nqn.")
        {
            return Ok(());
        }
        if self.empty_group(host.as_str()).is_none() {
            return Err(format!("no host has the name {host}. For that group, write @{host}"));
        }
        Err(format!(
            "no host has the name {host}. See `farblockd host list`. If that is its NQN, define it \
             first with `farblockd host define NQN --name NAME`"
        ))
    }

    /// A warning if `group` has no hosts.
    pub fn empty_group(&self, group: &str) -> Option<String> {
        let advice = "Put one in it with `farblockd host define HOST --groups`";
        let is_empty = self.iter().flat_map(|it| &it.groups).all(|it| it != group);
        is_empty.then(|| format!("no host is in group {group}. {advice}"))
    }
}

pub(super) fn hosts(top: &Table<'_>) -> Result<Hosts> {
    // NQNs and short names share one list, since a call takes either.
    let mut seen = Unique::new();
    let host = |table: &Table<'_>| {
        let field = table.require("nqn")?;
        let nqn = field.parse(super::host_nqn)?;
        if nqn.as_str().starts_with(GROUP_PREFIX) {
            return Err(field.error("a host's NQN cannot start with @, which marks a group"));
        }
        field.unique(&mut seen, nqn.to_string())?;
        let name =
            table.optional("name", |field| field.unique(&mut seen, field.parse(host_name)?))?;
        let groups = table.optional("groups", groups)?.unwrap_or_default();
        Ok(Host { nqn, name, groups, key_files: key_files(table)? })
    };
    top.tables("host", &HOST)?.iter().map(host).collect()
}

impl FromIterator<Host> for Hosts {
    fn from_iter<T: IntoIterator<Item = Host>>(hosts: T) -> Self {
        let all = Indexed::from_iter(hosts);
        let by_name =
            all.iter().filter_map(|it| Some((it.name.clone()?, it.nqn.clone()))).collect();
        Self { all, by_name }
    }
}

fn groups(field: Field<'_>) -> Result<Vec<String>> {
    let mut seen = Unique::new();
    field.list()?.map(|group| group.unique(&mut seen, group.parse(check_word)?)).collect()
}

/// Reads a host's short name.
pub fn host_name(text: &str) -> std::result::Result<String, String> {
    let name = check_word(text).map_err(|error| error.to_string())?;
    let is_reserved = ["all", "any", "none"].iter().any(|it| name.eq_ignore_ascii_case(it));
    if is_reserved || name.starts_with("nqn.") {
        return Err("a short name cannot be all, any or none, or start as an NQN does".to_owned());
    }
    Ok(name)
}
