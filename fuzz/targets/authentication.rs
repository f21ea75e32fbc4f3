//! See [`farblock_fuzz::auth`].

#![no_main]

farblock_fuzz::scripted_target!(auth);
