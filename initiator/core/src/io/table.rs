//! An engine's requests. Each stays in its slot until it completes, and is known by its index.

use std::mem;
use std::ops::{Index, IndexMut};

use super::request::Request;

#[derive(Default)]
pub(super) struct RequestTable {
    slots: Vec<Request>,
    /// The indices of the slots that are not in use. Each holds no buffer, no parent, no recovery,
    /// no fused pair and no flush.
    free: Vec<usize>,
}

impl RequestTable {
    /// Takes a slot into use, for the caller to fill.
    #[inline(always)]
    pub fn open(&mut self) -> (usize, &mut Request) {
        let index = self.free.pop().unwrap_or_else(|| self.add_slot());
        let request = &mut self.slots[index];
        request.is_in_use = true;
        (index, request)
    }

    #[cold]
    fn add_slot(&mut self) -> usize {
        self.slots.push(Request::default());
        self.slots.len() - 1
    }

    pub fn insert(&mut self, request: Request) -> usize {
        let (index, slot) = self.open();
        *slot = request;
        index
    }

    pub fn remove(&mut self, index: usize) -> Request {
        let request = mem::take(&mut self[index]);
        self.free.push(index);
        request
    }

    /// Frees the slot of a request that holds nothing more than a free one does.
    #[inline(always)]
    pub fn close(&mut self, index: usize) {
        let request = &mut self[index];
        debug_assert!(request.is_plain() && request.buffer.is_none());
        request.is_in_use = false;
        self.free.push(index);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.len() == self.free.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Request> {
        self.slots.iter().filter(|request| request.is_in_use)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Request> {
        self.slots.iter_mut().filter(|request| request.is_in_use)
    }
}

impl Index<usize> for RequestTable {
    type Output = Request;

    #[inline(always)]
    fn index(&self, index: usize) -> &Request {
        debug_assert!(self.slots[index].is_in_use);
        &self.slots[index]
    }
}

impl IndexMut<usize> for RequestTable {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Request {
        debug_assert!(self.slots[index].is_in_use);
        &mut self.slots[index]
    }
}
