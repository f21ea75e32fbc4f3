//! The `[[pool]]` tables.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use farblock_backend::rbd::Login;
use farblock_target_api::volume::check_word;

use super::Listener;
use super::indexed::{Indexed, Keyed};
use super::table::{Field, Result, Section, Table, Unique};

/// How the NQN of every volume and snapshot starts.
pub const VOLUME_PREFIX: &str = "nqn.2026-12.org.farblock.volume:";

pub const POOL: Section = Section {
    name: "[[pool]]",
    keys: &["name", "lvm", "directory", "rbd", "ceph_conf", "ceph_user", "lease"],
};

const DEFAULT_LEASE: Duration = Duration::from_secs(2);

pub type Pools = Indexed<Pool>;

#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub name: String,
    pub source: PoolSource,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
pub enum PoolSource {
    #[display("{group}/{pool}")]
    Lvm { group: String, pool: String },
    #[display("{}", _0.display())]
    Directory(PathBuf),
    #[display("{}", login.pool)]
    Rbd { login: Login, lease: Duration },
}

impl Keyed for Pool {
    type Key = String;

    fn key(&self) -> String {
        self.name.clone()
    }
}

pub(super) fn pools(top: &Table<'_>, listeners: &[Listener]) -> Result<Pools> {
    let (mut names, mut sources) = (Unique::new(), Unique::new());
    let pool = |table: &Table<'_>| {
        let name = table.require("name")?;
        let name = name.unique(&mut names, name.parse(check_word)?)?;
        let source = match [table.get("lvm"), table.get("directory"), table.get("rbd")] {
            [Some(lvm), None, None] => lvm.unique(&mut sources, lvm.parse(thin_pool)?)?,
            [None, Some(folder), None] => {
                folder.unique(&mut sources, PoolSource::Directory(folder.path()?))?
            }
            [None, None, Some(pool)] => pool.unique(&mut sources, rbd(table, listeners)?)?,
            [None, None, None] => {
                return Err(table.error("has none of `lvm`, `directory` and `rbd`. Add one"));
            }
            _ => return Err(table.error("has more than one of `lvm`, `directory` and `rbd`")),
        };
        let stray = ["ceph_conf", "ceph_user", "lease"].into_iter().find_map(|key| table.get(key));
        if let Some(field) = stray.filter(|_| table.get("rbd").is_none()) {
            return Err(field.error("only a pool with `rbd` takes this"));
        }
        if top.get("user").is_some() {
            return Err(
                table.error("could not be managed once the daemon has dropped root. Remove `user`")
            );
        }
        Ok(Pool { name, source })
    };
    top.tables("pool", &POOL)?.iter().map(pool).collect()
}

fn rbd(table: &Table<'_>, listeners: &[Listener]) -> Result<PoolSource> {
    let is_wildcard =
        |it: &&Listener| it.address.host().parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
    if let Some(it) = listeners.iter().filter(|it| !it.is_discovery_only).find(is_wildcard) {
        return Err(table.error(format!(
            "makes this daemon a gateway, whose listeners the others tell hosts of. Give {} an \
             address of this machine",
            it.address
        )));
    }
    let login = Login {
        pool: table.require("rbd")?.parse(ceph_name)?,
        conf: table.optional("ceph_conf", Field::path)?,
        user: table.optional("ceph_user", |field| field.parse(ceph_user))?,
    };
    let lease = table.optional("lease", |field| field.time(1..=60))?.unwrap_or(DEFAULT_LEASE);
    Ok(PoolSource::Rbd { login, lease })
}

/// Reads the name of one of Ceph's pools or images.
pub fn ceph_name(text: &str) -> std::result::Result<String, &'static str> {
    let is_plain =
        !text.is_empty() && !text.contains(|it: char| it.is_control() || "/@".contains(it));
    is_plain.then(|| text.to_owned()).ok_or("give one name as Ceph lists it, without / or @")
}

/// Ceph's programs take a user with or without its type.
fn ceph_user(text: &str) -> std::result::Result<String, &'static str> {
    ceph_name(text.strip_prefix("client.").unwrap_or(text))
}

/// Reads `GROUP/POOL`. LVM's rule for names also keeps either from passing for an option.
pub fn thin_pool(text: &str) -> std::result::Result<PoolSource, &'static str> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "+_.-".contains(it);
    let is_name = |it: &str| {
        it.chars().all(is_allowed) && !it.starts_with('-') && !it.trim_matches('.').is_empty()
    };
    match text.strip_prefix("/dev/").unwrap_or(text).split_once('/') {
        Some((group, pool)) if is_name(group) && is_name(pool) => {
            Ok(PoolSource::Lvm { group: group.to_owned(), pool: pool.to_owned() })
        }
        _ => Err("give a volume group and its thin pool as `lvs` lists them, as in vg/thin"),
    }
}
