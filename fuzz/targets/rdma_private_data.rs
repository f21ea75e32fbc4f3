//! See [`farblock_fuzz::rdma`].

#![no_main]

farblock_fuzz::scripted_target!(rdma);
