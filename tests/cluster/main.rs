//! Farblock in clusters of several guests: see `docs/internals/testing.md`.

mod failover;
mod machine;
mod network;
mod ocfs2;
mod pair;
mod recovery;
mod volumes;
mod workload;
