//! See [`farblock_fuzz::commands`].

#![no_main]

farblock_fuzz::scripted_target!(commands);
