//! What a release has stored opens whole.
