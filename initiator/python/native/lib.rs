//! `farblock._native`, on which the Python package in `src/` is built. `_native.pyi` has its types.
//!
//! A call that needs the target gives a [`Pending`](pending::Pending), which blocking code and
//! asyncio each wait for in their own way. No thread of Farblock's ever takes the GIL.

mod connection;
mod error;
#[expect(unsafe_code)]
mod memory;
mod notifier;
mod pending;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::connection::{Connection, connect};
    #[pymodule_export]
    use super::memory::{DmaBuf, Region};
    #[pymodule_export]
    use super::notifier::Notifier;
    #[pymodule_export]
    use super::pending::Pending;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
