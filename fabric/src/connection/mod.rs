//! One connection or listener, on either transport. Each call goes to `tcp` or to `rdma`.

pub mod host;
pub(crate) mod listener;
pub mod target;
