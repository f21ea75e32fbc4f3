//! The wire formats, against the bytes that Linux and SPDK use and against seeded random input.

mod auth;
mod names;
mod offsets;
mod parsers;
mod tcp;
mod tls;
