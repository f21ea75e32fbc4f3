//! Acknowledged writes, and caches that may lose them.
