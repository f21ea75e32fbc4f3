//! Farblock's programs, end to end. One binary, so that all cases share the cores and link once.

mod harness;
