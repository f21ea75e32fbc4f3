//! Why a queue is closed, in words for the log. The log line adds the host, controller and queue.

use std::fmt;
use std::time::Duration;

use farblock_fabric::ConnectionError;
use farblock_nvme::fabrics::FabricsType;
use farblock_nvme::{Cid, Command, Nsid};

#[derive(Debug, thiserror::Error)]
pub(crate) enum QueueError {
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error(
        "the peer broke the protocol: it sent more commands than its queue holds, which is {0}. \
         The last was {1}"
    )]
    Overflow(u16, CommandName),
    #[error("too many of its commands are at stalled drives. The last was {0}")]
    TooManyOverdue(CommandName),
    #[error("it did not connect to a subsystem within {} s", .0.as_secs_f64())]
    ConnectTimeout(Duration),
    #[error("it did not deliver a command's data within {} s. That was {}", .0.as_secs_f64(), .1)]
    DataTimeout(Duration, CommandName),
    #[error("it stalled for {} s in the middle of a transfer", .0.as_secs_f64())]
    Stalled(Duration),
    #[error("it stalled for {} s while others waited for buffers", .0.as_secs_f64())]
    StalledUnderPressure(Duration),
}

/// The fields of an SQE by which a person finds it in a trace or in the host's log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CommandName {
    cid: Cid,
    opcode: u8,
    /// FCTYPE, which a Fabrics command has in place of an NSID.
    fabrics_type: Option<FabricsType>,
    nsid: Nsid,
}

impl CommandName {
    pub(crate) fn of(command: &Command) -> Self {
        Self {
            cid: command.id.into(),
            opcode: command.opcode,
            fabrics_type: command.fabrics_type(),
            nsid: Nsid::from(command.nsid),
        }
    }
}

impl fmt::Display for CommandName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cid, opcode, nsid, .. } = self;
        match self.fabrics_type {
            Some(kind) => write!(f, "CID {cid} (Fabrics command, FCTYPE {:#04x})", kind.0),
            None => write!(f, "CID {cid} (opcode {opcode:#04x}, NSID {nsid})"),
        }
    }
}
