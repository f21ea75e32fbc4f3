//! Attachments, which are mounts and block devices: the processes that serve them, and what the
//! kernel knows about them.

pub mod background;
pub mod disk;
pub mod mount_table;
pub mod report;
pub mod socket;
pub mod update;
