//! The SMART log of a local NVMe drive.

pub use crate::calls::health_log as read;
