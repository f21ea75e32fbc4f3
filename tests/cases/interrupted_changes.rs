//! Starts and changes that run out of room, or are killed halfway.
