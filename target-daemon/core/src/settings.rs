//! The settings that are fixed when a target starts.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

/// How a target uses the machine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// The cores to run a worker on. Empty for all that the process may use.
    pub cores: Vec<usize>,
    /// The most memory for data in transit, over all workers. By default 256 MiB for each.
    pub buffer_memory: Option<u64>,
    /// The most connections of all hosts together. Each queue is one. By default 262,144.
    pub max_connections: Option<usize>,
    /// The most connections of one host, over all subsystems. By default 16,384.
    pub max_host_connections: Option<usize>,
    /// A target that starts with the identity of an earlier one promises hosts that all of that
    /// one's writes are over, so that they resend at once. All zeroes promises nothing.
    pub identity: [u8; 16],
    /// A file, open for reading and writing and empty at first, in which the target keeps what each
    /// namespace ID has stood for. Without one, a host that resends I/O after a restart reaches
    /// whichever namespace has that ID by then.
    pub id_history: Option<Arc<File>>,
    /// How long a host has to connect, to deliver data that it was asked for, or to take any of the
    /// responses that wait for it. By default 30 s.
    pub host_timeout: Option<Duration>,
    /// How long after its arrival a command fails with a path error, and how long a change waits
    /// for the drives. By default 25 s: after 30 s a host would reset the whole controller, and
    /// with it the I/O of every other namespace.
    pub drive_timeout: Option<Duration>,
}

impl Settings {
    pub(crate) fn timeouts(&self) -> Timeouts {
        Timeouts {
            host: self.host_timeout.unwrap_or(Duration::from_secs(30)),
            drive: self.drive_timeout.unwrap_or(Duration::from_secs(25)),
        }
    }
}

/// [`Settings::host_timeout`] and [`Settings::drive_timeout`], with the defaults filled in.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    pub host: Duration,
    pub drive: Duration,
}
