//! A list in the order of the file, whose items can be found by name without a search.

use std::collections::HashMap;
use std::hash::Hash;
use std::slice;
use std::sync::Arc;

pub trait Keyed {
    type Key: Eq + Hash;

    fn key(&self) -> Self::Key;
}

/// An item's key must not be changed in place.
#[derive(derive_more::Debug, derive_more::Deref, derive_more::DerefMut)]
#[debug("{items:?}")]
#[debug(bound(T: std::fmt::Debug))]
pub struct Indexed<T: Keyed> {
    #[deref(forward)]
    #[deref_mut(forward)]
    items: Vec<T>,
    positions: Arc<HashMap<T::Key, usize>>,
}

impl<T: Keyed> Indexed<T> {
    pub fn position(&self, key: &T::Key) -> Option<usize> {
        self.positions.get(key).copied()
    }

    pub fn get(&self, key: &T::Key) -> Option<&T> {
        Some(&self.items[self.position(key)?])
    }
}

impl<T: Keyed> FromIterator<T> for Indexed<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let items = Vec::from_iter(items);
        Self { positions: Arc::new(items.iter().map(T::key).zip(0..).collect()), items }
    }
}

impl<'a, T: Keyed> IntoIterator for &'a Indexed<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.items.iter()
    }
}

impl<T: Keyed> Default for Indexed<T> {
    fn default() -> Self {
        Self::from_iter([])
    }
}

impl<T: Keyed + Clone> Clone for Indexed<T> {
    fn clone(&self) -> Self {
        Self { items: self.items.clone(), positions: self.positions.clone() }
    }
}

impl<T: Keyed + PartialEq> PartialEq for Indexed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.items == other.items
    }
}
