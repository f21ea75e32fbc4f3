//! Targets that share identifiers or addresses by accident.
