//! What the names of each subsystem's files start with.

use std::collections::{HashMap, HashSet};

use farblock_core::{Nqn, Uuid};

/// A name is given for the life of the mount, so it neither changes nor passes to another NQN.
#[derive(Default)]
pub(super) struct Names {
    stems: HashMap<Nqn, String>,
    /// How many of those NQNs have each plain form.
    lookalikes: HashMap<String, usize>,
}

impl Names {
    /// Names those that are new. One that looks like any other gets a hash of its NQN, so among
    /// those that come together no name depends on their order.
    pub fn give<'a>(&mut self, nqns: impl Iterator<Item = &'a Nqn>) {
        let plain = |nqn: &Nqn| {
            nqn.as_str().replace(|c: char| !c.is_alphanumeric() && !".-".contains(c), "_")
        };
        let new = HashSet::<_>::from_iter(nqns.filter(|nqn| !self.stems.contains_key(nqn)));
        new.iter().for_each(|nqn| *self.lookalikes.entry(plain(nqn)).or_default() += 1);
        for nqn in new {
            let mut stem = plain(nqn);
            if self.lookalikes[&stem] > 1 {
                let (hash, _) =
                    Uuid::new_v5(&Uuid::NAMESPACE_URL, nqn.as_str().as_bytes()).as_u64_pair();
                // No plain stem holds a `+`.
                stem = format!("{stem}+{hash:016x}");
            }
            self.stems.insert(nqn.clone(), stem);
        }
    }

    pub fn of(&self, nqn: &Nqn) -> &str {
        &self.stems[nqn]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stems_of<const N: usize>(nqns: [&str; N]) -> Vec<String> {
        give(&mut Names::default(), nqns)
    }

    fn give<const N: usize>(names: &mut Names, nqns: [&str; N]) -> Vec<String> {
        let nqns = nqns.map(|nqn| nqn.parse().unwrap());
        names.give(nqns.iter());
        nqns.iter().map(|nqn| names.of(nqn).to_owned()).collect()
    }

    #[test]
    fn a_latecomer_neither_changes_a_name_nor_inherits_one() {
        let (mut names, hashed) = (Names::default(), stems_of(["a:b", "a_b"]).remove(1));
        assert_eq!(give(&mut names, ["a:b"]), ["a_b"]);
        assert_eq!(give(&mut names, ["a_b"]), [&*hashed]);
        assert_eq!(give(&mut names, ["a:b", "a_b"]), ["a_b", &hashed]);
    }

    #[test]
    fn a_name_keeps_letters_digits_dots_and_dashes() {
        assert_eq!(stems_of(["nqn.2026-12.org:é/ 1", "b"]), ["nqn.2026-12.org_é__1", "b"]);
    }

    #[test]
    fn names_that_collide_differ_whatever_their_order() {
        let (forward, backward) = (stems_of(["a:b", "a_b", "c"]), stems_of(["c", "a_b", "a:b"]));
        assert_ne!(forward[0], forward[1]);
        assert_eq!(forward[2], "c");
        assert!(forward.iter().eq(backward.iter().rev()));
    }

    #[test]
    fn the_longest_name_fits_a_directory_entry() {
        let [a, b] = [':', '/'].map(|last| format!("{}{last}", "x".repeat(Nqn::MAX_BYTES - 1)));
        assert!(format!("{}-n{}", stems_of([&a, &b])[0], u32::MAX).len() <= 255);
    }
}
