//! See [`farblock_fuzz::replies`].

#![no_main]

farblock_fuzz::scripted_target!(replies);
