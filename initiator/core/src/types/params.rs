//! What every queue of one connection is connected with.

use std::time::Duration;

use farblock_fabric::host::QueueSpec;
use farblock_nvme::fabrics::{Connect, ConnectAttributes, ConnectData, FabricsType};
use farblock_nvme::tcp::Digests;
use farblock_nvme::{CntlId, Command, Nqn, Qid};

use super::error::Error;
use super::host::Host;
use super::options::Options;

/// How long one queue may take to come up.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a target may take over one command.
pub(crate) const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a closing connection spends on shutting its controllers down.
pub(crate) const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(500);

/// Which host connects to which subsystem, and how.
#[derive(Clone)]
pub struct ConnectParams {
    pub(crate) host: Host,
    pub(crate) nqn: Nqn,
    pub(crate) options: Options,
    /// The controller gets a KATO, and is kept alive. A discovery controller need not be.
    pub(crate) is_persistent: bool,
}

impl ConnectParams {
    /// To connect to `nqn` with these options.
    pub fn new(nqn: &Nqn, options: &Options) -> Result<Self, Error> {
        if options.dhchap_controller_key.is_some() && options.dhchap_key.is_none() {
            return Err(Error::Key("a controller key needs a key for the host. Give both".into()));
        }
        Ok(Self {
            host: options.resolved_host()?,
            nqn: nqn.clone(),
            options: options.clone(),
            is_persistent: !nqn.is_discovery(),
        })
    }

    pub(crate) fn digests(&self) -> Digests {
        Digests::new().with_header(self.options.header_digest).with_data(self.options.data_digest)
    }

    /// The Connect command for a queue, and its data.
    pub(crate) fn connect(&self, spec: &QueueSpec, cntlid: CntlId) -> (Command, ConnectData) {
        let mut connect = Connect::default();
        connect.queue_id = spec.queue_id.into();
        connect.depth_less_one = (spec.depth - 1).into();
        connect.attributes = ConnectAttributes::new().with_no_flow_control(true);
        if Qid(spec.queue_id) == Qid::ADMIN && self.is_persistent {
            connect.keep_alive_ms = (self.options.keep_alive.as_millis() as u32).into();
        }
        let data = ConnectData::new(self.host.nqn(), self.host.id(), &self.nqn, cntlid.0);
        (FabricsType::CONNECT.command(connect), data)
    }
}
