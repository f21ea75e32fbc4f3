//! Farblock in clusters of several guests. `make test-cluster` runs these: see `docs/testing.md`.

mod failover;
mod machine;
mod network;
mod ocfs2;
mod pair;
mod recovery;
mod workload;
