//! Farblock's own commands and fields, through a raw host.
