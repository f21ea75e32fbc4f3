//! The memory through which a target's data passes on iWARP.
//!
//! There the destination of an RDMA READ must be open to the host's writes. Opening the pool would
//! let one host damage another's data, and registering each buffer costs two firmware commands for
//! every I/O. So a connection has a little memory of its own, which is registered once, and data is
//! copied through it in pieces. All that a host can reach there is its own data.

use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use farblock_nvme::PAGE_BYTES;

use super::send_queue::SendQueue;
use crate::memory::buffer::WORD_BYTES;
use crate::transport::io::{QpEvent, RemoteBuffer, WorkRequest};
use crate::{Account, Buf, Mapping, Pool, PoolSize, Purpose};

/// Each direction has half of this, so that neither can starve the other.
pub(super) const STAGING_BYTES: usize = 192 << 10;

pub(super) const PIECE_BYTES: usize = 32 << 10;

/// An RDMA READ that is made in pieces, which arrive in order.
struct Read {
    tag: u16,
    into: Buf,
    from: RemoteBuffer,
    arrived_bytes: usize,
}

/// How far one direction has got.
struct Direction {
    /// The pieces that the device has.
    account: Rc<Account>,
    /// How much has been posted of the first request that has not been posted whole.
    posted_bytes: usize,
}

impl Direction {
    fn new() -> Self {
        Self { account: Account::new(&[]), posted_bytes: 0 }
    }

    /// A buffer for the next piece of a request of `length` bytes, and that piece's offset.
    fn next_piece(&mut self, pool: &mut Pool, length: usize) -> Option<(Buf, usize)> {
        let (offset, room) = (self.posted_bytes, STAGING_BYTES / 2 - self.account.bytes());
        let bytes = (length - offset).min(PIECE_BYTES).min(Some(room).filter(|&room| room > 0)?);
        // The free pages need not be next to each other.
        let piece = pool.take(Purpose::Capsule, bytes);
        let piece = piece.or_else(|| pool.take(Purpose::Capsule, bytes.min(PAGE_BYTES)))?;
        self.posted_bytes = Some(offset + piece.len()).filter(|&end| end < length).unwrap_or(0);
        Some((piece.charged_to(&self.account), offset))
    }
}

pub(super) struct Staging {
    /// Writes and sends, which keep their order.
    outgoing: VecDeque<WorkRequest>,
    reads: VecDeque<Read>,
    /// How many of `reads` have been posted whole.
    posted_reads: usize,
    writing: Direction,
    reading: Direction,
    /// The end of the smallest pool that there is. It is neither registered nor touched.
    _unused: Buf,
    pool: Pool,
}

impl Staging {
    pub(super) fn new() -> io::Result<Self> {
        let mut pool = Pool::new(PoolSize { transfer_bytes: 0, capsule_bytes: WORD_BYTES })?;
        pool.use_huge_pages(false);
        pool.grow(Purpose::Capsule);
        let mut take = |bytes| pool.take(Purpose::Capsule, bytes).expect("the pool is new");
        let (_used, unused) = (take(STAGING_BYTES), take(WORD_BYTES - STAGING_BYTES));
        let (outgoing, reads) = Default::default();
        let (writing, reading) = (Direction::new(), Direction::new());
        Ok(Self { outgoing, reads, posted_reads: 0, writing, reading, _unused: unused, pool })
    }

    pub(super) fn memory(&self) -> Arc<Mapping> {
        self.pool.mapping().clone()
    }

    #[inline(never)]
    pub(super) fn push(&mut self, work: WorkRequest) {
        match work {
            WorkRequest::Read { tag, into, from } => {
                self.reads.push_back(Read { tag, into, from, arrived_bytes: 0 });
            }
            WorkRequest::Send { data: Some(_), .. } => unreachable!("a response has no data"),
            other => self.outgoing.push_back(other),
        }
    }

    pub(super) fn backlog(&self) -> usize {
        self.outgoing.len() + self.reads.len() - self.posted_reads
    }

    /// Gives the send queue as much as there is room for, in it and here.
    #[inline(never)]
    pub(super) fn feed(&mut self, sends: &mut SendQueue) {
        while sends.has_room(true)
            && let Some(Read { tag, into, from, .. }) = self.reads.get(self.posted_reads)
            && let Some((piece, offset)) = self.reading.next_piece(&mut self.pool, into.len())
        {
            sends.push(WorkRequest::Read { tag: *tag, into: piece, from: from.after(offset) });
            self.posted_reads += usize::from(self.reading.posted_bytes == 0);
        }
        while sends.has_room(false)
            && let Some(work) = self.outgoing.front()
        {
            let WorkRequest::Write { from, to } = work else {
                sends.push(self.outgoing.pop_front().expect("it has just been seen"));
                continue;
            };
            let next = self.writing.next_piece(&mut self.pool, from.len());
            let Some((mut piece, offset)) = next else { return };
            let bytes = piece.len();
            piece.copy_from_slice(&from[offset..][..bytes]);
            sends.push(WorkRequest::Write { from: piece, to: to.after(offset) });
            self.outgoing.pop_front_if(|_| self.writing.posted_bytes == 0);
        }
    }

    /// Takes the next piece of the oldest RDMA READ. Gives that READ's event if this was its last.
    #[inline(never)]
    pub(super) fn arrived(&mut self, piece: &[u8]) -> Option<QpEvent> {
        let Read { into, arrived_bytes, .. } = self.reads.front_mut()?;
        into[*arrived_bytes..][..piece.len()].copy_from_slice(piece);
        *arrived_bytes += piece.len();
        let Read { tag, into, .. } =
            self.reads.pop_front_if(|it| it.arrived_bytes == it.into.len())?;
        self.posted_reads -= 1;
        Some(QpEvent::Done(tag, into))
    }

    /// The RDMA READs that were never done.
    pub(super) fn cancel(self) -> Vec<(u16, Buf)> {
        self.reads.into_iter().map(|read| (read.tag, read.into)).collect()
    }
}

impl RemoteBuffer {
    /// A host chooses the address, so it may wrap. Its card then refuses the request.
    fn after(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn pieces_cover_each_request_in_order_and_a_direction_with_none_out_always_gets_one(
        steps in proptest::collection::vec((0..2usize, 1..300_000usize, 0..30usize), 200),
    ) {
        let Staging { writing, reading, mut pool, _unused, .. } = Staging::new().unwrap();
        let start = pool.mapping().pointer(0..0).as_ptr() as usize;
        let mut sides = [writing, reading].map(|it| (it, VecDeque::<Buf>::new(), 0, 0));
        for (side, new_length, returned) in steps {
            let (direction, out, length, expected) = &mut sides[side];
            out.drain(..returned.saturating_sub(25).min(out.len()));
            if expected == length {
                (*length, *expected) = (new_length >> (returned % 8) | 1, 0);
            }
            let Some((piece, offset)) = direction.next_piece(&mut pool, *length) else {
                assert!(!out.is_empty());
                continue;
            };
            assert!(offset == *expected && piece.as_ptr_range().end as usize <= start + STAGING_BYTES);
            *expected += piece.len();
            assert_eq!(direction.posted_bytes == 0, expected == length);
            out.push_back(piece);
        }
    }
}
