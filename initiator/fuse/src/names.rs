//! The prefix of each subsystem's file names.

use std::collections::{HashMap, HashSet};

use farblock_core::{Nqn, Uuid};

/// A prefix is assigned for the life of the mount, so it neither changes nor passes to another NQN.
#[derive(Default)]
pub struct Prefixes {
    prefixes: HashMap<Nqn, String>,
    /// How many of those NQNs sanitise to each string.
    collisions: HashMap<String, usize>,
}

impl Prefixes {
    /// Assigns prefixes to the NQNs that are new. One that collides with any other gets a hash of
    /// its NQN, so the prefixes assigned in one call do not depend on their order.
    pub fn assign<'a>(&mut self, nqns: impl Iterator<Item = &'a Nqn>) {
        let sanitise = |nqn: &Nqn| {
            nqn.as_str().replace(|c: char| !c.is_alphanumeric() && !".-".contains(c), "_")
        };
        let new = HashSet::<_>::from_iter(nqns.filter(|nqn| !self.prefixes.contains_key(nqn)));
        new.iter().for_each(|nqn| *self.collisions.entry(sanitise(nqn)).or_default() += 1);
        for nqn in new {
            let mut prefix = sanitise(nqn);
            if self.collisions[&prefix] > 1 {
                let (hash, _) =
                    Uuid::new_v5(&Uuid::NAMESPACE_URL, nqn.as_str().as_bytes()).as_u64_pair();
                // No sanitised NQN contains a `+`.
                prefix = format!("{prefix}+{hash:016x}");
            }
            self.prefixes.insert(nqn.clone(), prefix);
        }
    }

    pub fn of(&self, nqn: &Nqn) -> &str {
        &self.prefixes[nqn]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefixes_of<const N: usize>(nqns: [&str; N]) -> Vec<String> {
        assign(&mut Prefixes::default(), nqns)
    }

    fn assign<const N: usize>(prefixes: &mut Prefixes, nqns: [&str; N]) -> Vec<String> {
        let nqns = nqns.map(|nqn| nqn.parse().unwrap());
        prefixes.assign(nqns.iter());
        nqns.iter().map(|nqn| prefixes.of(nqn).to_owned()).collect()
    }

    #[test]
    fn a_latecomer_neither_changes_a_name_nor_inherits_one() {
        let (mut prefixes, hashed) = (Prefixes::default(), prefixes_of(["a:b", "a_b"]).remove(1));
        assert_eq!(assign(&mut prefixes, ["a:b"]), ["a_b"]);
        assert_eq!(assign(&mut prefixes, ["a_b"]), [&*hashed]);
        assert_eq!(assign(&mut prefixes, ["a:b", "a_b"]), ["a_b", &hashed]);
    }

    #[test]
    fn a_name_keeps_letters_digits_dots_and_dashes() {
        assert_eq!(prefixes_of(["nqn.2026-12.org:é/ 1", "b"]), ["nqn.2026-12.org_é__1", "b"]);
    }

    #[test]
    fn names_that_collide_differ_whatever_their_order() {
        let (forward, backward) =
            (prefixes_of(["a:b", "a_b", "c"]), prefixes_of(["c", "a_b", "a:b"]));
        assert_ne!(forward[0], forward[1]);
        assert_eq!(forward[2], "c");
        assert!(forward.iter().eq(backward.iter().rev()));
    }

    #[test]
    fn the_longest_name_fits_a_directory_entry() {
        let [a, b] = [':', '/'].map(|last| format!("{}{last}", "x".repeat(Nqn::MAX_BYTES - 1)));
        assert!(format!("{}-n{}", prefixes_of([&a, &b])[0], u32::MAX).len() <= 255);
    }
}
