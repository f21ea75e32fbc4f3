//! Discards and zeroing on slow and thin drives.
