//! An NVMe over Fabrics target.

pub mod export;
