//! A record as tags of its logical volume, which LVM changes all at once.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use farblock_target_api::volume::Name;

use crate::pool::Record;

/// Marks a logical volume that has no record yet.
pub const DRAFT: &str = "farblock.draft";

const NAME: &str = "farblock.name=";

/// In base64 and with its prefix, a part stays within LVM's 1,024 characters for a tag.
const PART_BYTES: usize = 720;

pub type Tags = BTreeSet<String>;

/// Farblock's tags among those that LVM lists.
pub fn parse(list: &str) -> Tags {
    list.split(',').filter(|tag| tag.starts_with("farblock.")).map(str::to_owned).collect()
}

/// The name is for people who read `lvs`, and in case the rest is damaged. A tag cannot hold an `@`.
pub fn encode(record: &Record) -> Tags {
    let name = format!("{NAME}{}", record.name.to_string().replace('@', "/"));
    let part = |(index, part)| format!("farblock.{index}={}", STANDARD.encode(part));
    record.encode().chunks(PART_BYTES).enumerate().map(part).chain([name]).collect()
}

pub fn name(tags: &Tags) -> Option<Name> {
    tags.iter().find_map(|tag| tag.strip_prefix(NAME))?.replace('/', "@").parse().ok()
}

pub fn decode(tags: &Tags) -> Result<Record> {
    let mut parts = BTreeMap::new();
    for (key, value) in tags.iter().filter_map(|tag| tag.strip_prefix("farblock.")?.split_once('='))
    {
        if let Ok(index) = key.parse::<usize>() {
            parts.insert(index, STANDARD.decode(value).ok().context("a tag is not base64")?);
        }
    }
    Record::decode(&Vec::from_iter(parts.into_values().flatten()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn any_record_fits_the_rules_of_lvm_and_comes_back_whole(
            labels in prop::collection::btree_map(".{1,60}", ".{0,250}", 0..40),
        ) {
            let mut record = Record::new("db@a".parse().unwrap(), 512, 512);
            record.labels = labels;
            let tags = encode(&record);
            let is_allowed = |it: char| it.is_ascii_alphanumeric() || "_+.-/=!:&#".contains(it);
            prop_assert!(tags.iter().all(|tag| tag.len() <= 1024 && tag.chars().all(is_allowed)));
            prop_assert_eq!(name(&tags), Some(record.name.clone()));
            let listed = Vec::from_iter(tags).join(",") + ",another";
            prop_assert_eq!(decode(&parse(&listed)).unwrap(), record);
        }
    }
}
