//! Taking a namespace away from a host that depends on it.
