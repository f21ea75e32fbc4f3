//! `farblockd` as an operator meets it, with no host connected.

mod changes;
mod daemon;
mod devices;
mod life;
