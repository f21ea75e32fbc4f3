//! The limits that all workers enforce together: caps on a rate, and a namespace's `max_depth`.
//!
//! These modules only say when a command may start. It waits in its own worker's `admission`.

mod depth;
mod rate;

pub(crate) use self::depth::{DepthTable, FlowId, REPORT_PERIOD, UNLIMITED};
pub(crate) use self::rate::RateLimiter;
