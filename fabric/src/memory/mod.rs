//! Memory for data in transit. A pool and its buffers belong to one thread.

#[expect(unsafe_code)]
pub(crate) mod buffer;
#[expect(unsafe_code)]
pub(crate) mod mapping;
pub(crate) mod pool;
#[expect(unsafe_code)]
pub(crate) mod user;
