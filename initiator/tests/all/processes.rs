//! Writes from several processes of one host.
