//! The application's own memory, as requests take it.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use bytes::{Bytes, BytesMut};
use farblock_fabric::{Registration, UserSlice};
use smallvec::SmallVec;

use super::thread::{lock, spawn};

/// A piece of the application's own memory, which can be registered, and split among requests.
///
/// It works in any request as it is. Once it is [registered](crate::Namespace::register), RDMA
/// moves its data with no copy. It is a `[u8]` to the program, unless it
/// [stands for a dma-buf](crate::Namespace::register_dma_buf): then looking at its bytes panics.
///
/// Dropping the last piece unregisters the whole in the background, and then frees it.
///
/// ```
/// let mut arena = farblock::Memory::new(vec![0; 8192]);
/// let mut page = arena.split_to(4096);
/// page.fill(7);
/// page.unsplit(arena).unwrap();
/// assert_eq!((page.len(), page[4095], page[4096]), (8192, 7, 0));
/// ```
pub struct Memory {
    /// No other piece overlaps it.
    slice: UserSlice,
    whole: Arc<Allocation>,
}

struct Allocation {
    slice: UserSlice,
    registrations: Mutex<Vec<Registration>>,
    /// `None` only while it is dropped.
    owner: Option<Owner>,
}

/// A box that no reference points into, since pieces point to what it owns.
struct Owner(NonNull<dyn Send>);

// SAFETY: what it owns is `Send`, and is only ever dropped.
unsafe impl Send for Owner {}
// SAFETY: as above.
unsafe impl Sync for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Drop for Allocation {
    /// Unregistering blocks, and this may be a thread that polls.
    fn drop(&mut self) {
        let in_order = (mem::take(&mut *lock(&self.registrations)), self.owner.take());
        if !in_order.0.is_empty() {
            _ = spawn("farblock-unpin", move || drop(in_order));
        }
    }
}

impl Memory {
    /// Takes over anything that owns bytes, such as a `Vec<u8>` or a mapping.
    pub fn new(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: nothing else uses the owner until it is dropped, after the last piece.
        let slice = unsafe { UserSlice::writable(owner.as_mut().as_mut().into()) };
        let (registrations, owner) = (Mutex::default(), Some(Owner(owner)));
        Self { slice, whole: Arc::new(Allocation { slice, registrations, owner }) }
    }

    pub(crate) fn of_dma_buf(registration: Registration) -> Self {
        let owner = Some(Owner(NonNull::from(Box::leak(Box::new(registration.addresses())))));
        let (slice, registrations) = (registration.memory(), vec![registration].into());
        Self { slice, whole: Arc::new(Allocation { slice, registrations, owner }) }
    }

    /// Has `register` register all of the memory that this is a piece of.
    pub(crate) fn register<E>(
        &self,
        register: impl FnOnce(UserSlice) -> Result<Registration, E>,
    ) -> Result<(), E> {
        register(self.whole.slice).map(|it| lock(&self.whole.registrations).push(it))
    }

    /// Closes all of the memory that this is a piece of to every target, and unpins it. This
    /// blocks. A transfer that is under way on another piece loses its connection, and is repeated.
    pub fn unregister(&self) {
        let registrations = mem::take(&mut *lock(&self.whole.registrations));
        drop(registrations);
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.slice.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.slice.is_empty()
    }

    /// Makes its first `bytes` bytes a piece of their own, and keeps the rest. It panics if there
    /// are fewer.
    #[must_use]
    pub fn split_to(&mut self, bytes: usize) -> Self {
        let front;
        (front, self.slice) = self.slice.split_at(bytes);
        Self { slice: front, whole: self.whole.clone() }
    }

    /// Takes in the piece that follows this one. Any other piece is given back.
    pub fn unsplit(&mut self, next: Self) -> Result<(), Self> {
        if !Arc::ptr_eq(&self.whole, &next.whole) {
            return Err(next);
        }
        // SAFETY: both are pieces of one allocation.
        self.slice = unsafe { self.slice.join(next.slice) }.ok_or(next)?;
        Ok(())
    }

    /// For a request that keeps this piece until it has ended.
    pub(crate) fn slice(&self) -> UserSlice {
        self.slice
    }

    fn bytes(&self) -> NonNull<[u8]> {
        assert!(!self.slice.is_dma_buf(), "the processor cannot reach a dma-buf");
        self.slice.pointer()
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it is the only piece with these bytes, and no request has it.
        unsafe { self.bytes().as_ref() }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: it is the only piece with these bytes, and no request has it.
        unsafe { self.bytes().as_mut() }
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.len())
    }
}

/// A buffer that a request can fill or send where it is: a [`Memory`], a `Vec<u8>`, a `Box<[u8]>`
/// or a `BytesMut`. A `Vec` of any of those is vectored: its buffers follow each other on the disk.
pub trait IoBuffer: Slices + Send + 'static {}

impl<T: Slices + Send + 'static> IoBuffer for T {}

/// No other crate can name this, so none can implement [`IoBuffer`].
pub trait Slices {
    /// Adds where its bytes are, which does not change when it is moved.
    ///
    /// # Safety
    /// It must be kept, and not be used, for as long as those slices are.
    unsafe fn lend(&mut self, loan: &mut Loan);
}

impl Slices for Memory {
    unsafe fn lend(&mut self, loan: &mut Loan) {
        loan.push(self.slice);
    }
}

macro_rules! heap_slices {
    ($($buffer:ty),*) => {$(
        impl Slices for $buffer {
            unsafe fn lend(&mut self, loan: &mut Loan) {
                // SAFETY: the caller keeps it.
                loan.push(unsafe { UserSlice::writable(self[..].as_mut().into()) });
            }
        }
    )*};
}

heap_slices!(Vec<u8>, Box<[u8]>, BytesMut);

impl<T: Slices> Slices for Vec<T> {
    unsafe fn lend(&mut self, loan: &mut Loan) {
        // SAFETY: the caller keeps them all.
        self.iter_mut().for_each(|buffer| unsafe { buffer.lend(loan) });
    }
}

/// The memory of one request: slices that stand for one run of bytes, and whatever keeps them valid.
#[derive(Default)]
pub struct Loan {
    /// Each with its place in the run. None is empty.
    slices: SmallVec<[(usize, UserSlice); 1]>,
    lender: Lender,
}

#[derive(Default)]
#[expect(dead_code, reason = "they are only held")]
enum Lender {
    /// The caller waits until the request has ended.
    #[default]
    Caller,
    Bytes(Bytes),
    Buffer(Arc<dyn Send + Sync>),
}

impl FromIterator<UserSlice> for Loan {
    fn from_iter<I: IntoIterator<Item = UserSlice>>(slices: I) -> Self {
        let mut loan = Self::default();
        slices.into_iter().for_each(|slice| loan.push(slice));
        loan
    }
}

impl From<Bytes> for Loan {
    fn from(data: Bytes) -> Self {
        // SAFETY: the loan keeps the data, which does not move with its handle.
        let slice = unsafe { UserSlice::read_only(data[..].into()) };
        Self { lender: Lender::Bytes(data), ..Self::from_iter([slice]) }
    }
}

/// A buffer that is on loan.
pub(crate) struct Lent<B>(Arc<Mutex<Option<B>>>);

impl<B> Lent<B> {
    /// Gives it back. Its request must have ended, or be a parent process's.
    pub fn reclaim(self) -> B {
        lock(&self.0).take().expect("only this takes it")
    }
}

impl Loan {
    /// Lends a buffer, which stays alive even if its lender goes away.
    pub(crate) fn of<B: IoBuffer>(buffer: B) -> (Self, Lent<B>) {
        let (mut loan, buffer) = (Self::default(), Arc::new(Mutex::new(Some(buffer))));
        // SAFETY: the loan keeps the buffer, and `Lent` shows it to nobody meanwhile.
        unsafe { lock(&buffer).as_mut().expect("it is new").lend(&mut loan) };
        (Self { lender: Lender::Buffer(buffer.clone()), ..loan }, Lent(buffer))
    }

    /// # Safety
    /// `buffer` must stay borrowed until the request has ended.
    pub(crate) unsafe fn borrowing(buffer: &mut impl IoBuffer) -> Self {
        let mut loan = Self::default();
        // SAFETY: the caller vouches for that.
        unsafe { buffer.lend(&mut loan) };
        loan
    }

    fn push(&mut self, slice: UserSlice) {
        if !slice.is_empty() {
            self.slices.push((self.len(), slice));
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.slices.last().map_or(0, |(start, slice)| start + slice.len())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.slices.is_empty()
    }

    pub(crate) fn slices(&self) -> impl Iterator<Item = UserSlice> {
        self.slices.iter().map(|&(_, slice)| slice)
    }

    /// Some of the bytes that a caller has lent.
    pub fn part(&self, mut bytes: Range<usize>) -> Self {
        assert!(matches!(self.lender, Lender::Caller));
        let mut part = Self::default();
        while !bytes.is_empty() {
            let slice = self.slice_from(bytes.start);
            let (front, _) = slice.split_at(slice.len().min(bytes.len()));
            part.push(front);
            bytes.start += front.len();
        }
        part
    }

    /// The rest of the slice that has byte `at` of the run.
    #[inline]
    pub(crate) fn slice_from(&self, at: usize) -> UserSlice {
        let (start, slice) = self.slices[self.slices.partition_point(|it| it.0 <= at) - 1];
        slice.split_at(at - start).1
    }

    /// Fills `into` from byte `at` of the run.
    pub(crate) fn copy_to(&self, mut at: usize, mut into: &mut [u8]) {
        while !into.is_empty() {
            let slice = self.slice_from(at);
            let front = into.split_off_mut(..slice.len().min(into.len())).expect("it fits");
            slice.copy_to(front);
            at += front.len();
        }
    }

    /// Puts `from` at byte `at` of the run.
    pub(crate) fn copy_from(&self, mut at: usize, mut from: &[u8]) {
        while !from.is_empty() {
            let slice = self.slice_from(at);
            let front = from.split_off(..slice.len().min(from.len())).expect("it fits");
            slice.copy_from(front);
            at += front.len();
        }
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn a_loan_behaves_as_the_concatenation_of_its_buffers(
        lengths in proptest::collection::vec(0..40_usize, 0..6),
        at: usize,
        length: usize,
    ) {
        let buffers = Vec::from_iter(lengths.iter().map(|&length| vec![0_u8; length]));
        let mut model = buffers.concat();
        let at = at % (model.len() + 1);
        let data = Vec::from_iter((1..=255).take(length % (model.len() - at + 1)));
        let ((loan, lent), mut read) = (Loan::of(buffers), vec![0; data.len()]);
        loan.copy_from(at, &data);
        loan.copy_to(at, &mut read);
        assert_eq!(loan.len(), model.len());
        drop(loan);
        model[at..][..data.len()].copy_from_slice(&data);
        assert_eq!((lent.reclaim().concat(), read), (model, data));
    }
}
