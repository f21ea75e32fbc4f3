//! NVMe/RDMA. `host` and `target` are the protocol, and `verbs` drives the cards.

pub(crate) mod host;
pub(crate) mod target;
pub(crate) mod verbs;
