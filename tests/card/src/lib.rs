//! A stand-in RDMA card: librdmacm and libibverbs over shared memory.
//!
//! A program that finds this library under those two names runs its own verbs code at native speed,
//! on a machine with no RDMA device and without root. The card has every loopback address.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `FARBLOCK_CARD_PROFILE` | The kind of card: `roce` (the default), or another in `profile`. |
//! | `FARBLOCK_CARD_DEVICES` | How many devices it has. Device N has the addresses 127.N.0.0/16. |
//! | `FARBLOCK_CARD_POLLERS` | How the names of the threads start that must make no call that can block. |
//! | `FARBLOCK_CARD_JOURNAL` | A file to which registrations and connections are appended. |
//! | `FARBLOCK_CARD_NETWORK` | A short name. Only programs with the same name can connect. |
//! | `FARBLOCK_CARD_LOG` | A file to which breaches and faults are appended. |
//! | `FARBLOCK_CARD_CHECKS` | `off` checks no keys or buffers, and delays nothing. For timing. |
//! | `FARBLOCK_CARD_PAYLOAD` | `off` moves no data on NVMe I/O queues, only capsules. For timing. |
//!
//! A *breach* is a program's misuse of its own card, and aborts the program. A *fault* is a request
//! that the peer's card refuses. It fails the connection as on a real card, since the program that
//! made the request may only have passed on a bad key.
//!
//! # Design
//!
//! Each process has a card of its own, which touches only that process's memory. Two cards set up a
//! connection over an abstract Unix socket (`cm`), and then exchange packets through rings in an
//! anonymous shared file (`wire`). So nothing outlives the processes, and the death of one closes
//! its sockets, which the other reports as a disconnection.
//!
//! A completion queue owns its queue pairs, under one lock. Whoever polls the queue moves their
//! packets. The card's own thread (`thread`) does so when nobody polls, and listens to the sockets.
//! Locks are taken in this order: connection IDs, the list of completion queues, a completion
//! queue, a receive queue, the regions, a queue of events.

// The whole crate implements a C interface.
#![expect(unsafe_code)]

pub mod api;
mod cm;
mod commands;
mod completion_queue;
mod completions;
mod device;
mod dma_buf;
mod events;
mod memory;
mod object;
mod profile;
mod queue_pair;
mod report;
mod settings;
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "../../../fabric/src/rdma/verbs/sys.rs"]
pub mod sys;
mod thread;
mod waker;
mod wire;
