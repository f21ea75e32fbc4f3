//! Hosts that must not get in by accident.
