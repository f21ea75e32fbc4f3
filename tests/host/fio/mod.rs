//! The real fio: beside `farblock-bench` on a local file, and with Farblock's engine.

mod engine;
mod options;
