//! Farblock's programs, end to end. One binary, so that all cases share the cores and link once.

mod admin;
mod block_device;
mod claims;
mod commands;
mod controllers;
mod discovery;
mod durability;
mod fuse;
mod harness;
mod identity;
mod initiator;
mod install;
mod kernel_host;
mod kernel_target;
mod listeners;
mod malformed;
mod mount;
mod multipath;
mod numa;
mod page_cache;
mod passthrough;
mod refusals;
mod sharing;
mod tcp;
