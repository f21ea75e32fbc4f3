//! The `[[pool]]` tables.

use std::path::PathBuf;

use farblock_target_api::volume::check_word;

use super::indexed::{Indexed, Keyed};
use super::table::{Result, Section, Table, Unique};

/// How the NQN of every volume and snapshot starts.
pub const VOLUME_PREFIX: &str = "nqn.2026-12.org.farblock.volume:";

pub const POOL: Section = Section { name: "[[pool]]", keys: &["name", "lvm", "directory"] };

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
}

impl Keyed for Pool {
    type Key = String;

    fn key(&self) -> String {
        self.name.clone()
    }
}

pub(super) fn pools(top: &Table<'_>) -> Result<Pools> {
    let (mut names, mut sources) = (Unique::new(), Unique::new());
    let pool = |table: &Table<'_>| {
        let name = table.require("name")?;
        let name = name.unique(&mut names, name.parse(check_word)?)?;
        let source = match (table.get("lvm"), table.get("directory")) {
            (Some(lvm), None) => lvm.unique(&mut sources, lvm.parse(thin_pool)?)?,
            (None, Some(folder)) => {
                folder.unique(&mut sources, PoolSource::Directory(folder.path()?))?
            }
            (Some(_), Some(folder)) => {
                return Err(folder.error("give `lvm` or `directory`, not both"));
            }
            (None, None) => return Err(table.error("has neither `lvm` nor `directory`. Add one")),
        };
        if top.get("user").is_some() {
            return Err(
                table.error("could not be managed once the daemon has dropped root. Remove `user`")
            );
        }
        Ok(Pool { name, source })
    };
    top.tables("pool", &POOL)?.iter().map(pool).collect()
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
