//! The namespace IDs that a subsystem has ever had. A host may still hold I/O for any of them.

use std::collections::BTreeSet;

use farblock_target_core::export::NamespaceExport;
use serde::{Deserialize, Serialize};

/// Stored as ranges, each its first ID and its last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "Vec<[u32; 2]>", try_from = "Vec<[u32; 2]>")]
pub struct UsedIds(BTreeSet<u32>);

impl UsedIds {
    /// True if any of `ids` is new.
    pub fn add(&mut self, ids: impl IntoIterator<Item = u32>) -> bool {
        let count = self.0.len();
        self.0.extend(ids.into_iter().filter(|id| (1..=NamespaceExport::MAX_ID).contains(id)));
        self.0.len() > count
    }

    pub fn contains(&self, id: u32) -> bool {
        self.0.contains(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().copied()
    }

    /// The NSID after the highest that was used, or else the lowest that never was.
    pub fn unused(&self) -> Option<u32> {
        let above = self.0.last().unwrap_or(&0) + 1;
        (above..=NamespaceExport::MAX_ID).chain(1..above).find(|id| !self.0.contains(id))
    }
}

impl From<UsedIds> for Vec<[u32; 2]> {
    fn from(ids: UsedIds) -> Self {
        let ids = Vec::from_iter(ids.0);
        ids.chunk_by(|a, b| a + 1 == *b).map(|run| [run[0], run[run.len() - 1]]).collect()
    }
}

impl TryFrom<Vec<[u32; 2]>> for UsedIds {
    type Error = &'static str;

    fn try_from(ranges: Vec<[u32; 2]>) -> Result<Self, Self::Error> {
        let mut ids = BTreeSet::new();
        for [first, last] in ranges {
            let previous = ids.last().copied().unwrap_or(0);
            if first <= previous || last < first || last > NamespaceExport::MAX_ID {
                return Err("bad range of namespace IDs");
            }
            ids.extend(first..=last);
        }
        Ok(Self(ids))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_id_is_chosen_twice_through_any_saves(
            named in proptest::collection::vec(prop_oneof![1..40_u32, 65_530..=65_536_u32], 0..20),
        ) {
            let (mut used, mut all) = (UsedIds::default(), BTreeSet::new());
            for id in named {
                prop_assert_eq!(used.add([id]), all.insert(id));
                used = serde_json::from_str(&serde_json::to_string(&used)?)?;
                let chosen = used.unused().unwrap();
                prop_assert!((1..=65_536).contains(&chosen) && all.insert(chosen));
                used.add([chosen]);
            }
        }
    }

    #[test]
    fn none_is_left_once_all_were_used_and_ranges_are_checked() {
        let read = serde_json::from_str::<UsedIds>;
        assert_eq!(read("[[1, 65536]]").unwrap().unused(), None);
        for damaged in ["[[0, 1]]", "[[2, 1]]", "[[1, 65537]]", "[[1, 5], [5, 6]]"] {
            assert!(read(damaged).is_err(), "{damaged}");
        }
    }
}
