//! Each rule of the card, broken and seen to be caught. The tests call the C functions directly.

#![expect(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "they misuse a C interface")]

mod completions;
mod connections;
mod keys;
mod process;
mod queues;
mod rig;
mod switches;
