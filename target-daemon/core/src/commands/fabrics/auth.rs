//! One DH-HMAC-CHAP exchange, as its queue sees it. The authentication threads do the arithmetic.

use std::sync::Arc;
use std::time::Duration;

use farblock_fabric::Timestamp;
use farblock_nvme::auth::{ControllerExchange, Failure, MESSAGE_BYTES};
use farblock_nvme::fabrics::Authentication;
use farblock_nvme::{Command, Status};

use crate::listen::auth_workers::AuthParams;

/// How long a host has to finish an exchange, or to fetch the failure message.
pub(crate) const AUTH_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the queue stays open after a failure, so that its last response can reach the host.
const CLOSE_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct AuthSession {
    pub params: Arc<AuthParams>,
    pub stage: AuthStage,
    /// The message for the host's next Authentication Receive.
    pub response: Option<Vec<u8>>,
    pub deadline: Timestamp,
}

pub(crate) enum AuthStage {
    /// The host must send its next message.
    Awaiting(ControllerExchange),
    AtAuthWorker,
    Passed,
    Failed,
}

impl AuthSession {
    /// Takes the exchange for an authentication thread. `None` unless it is the host's turn to
    /// send.
    pub(crate) fn take_exchange(&mut self) -> Option<ControllerExchange> {
        let AuthStage::Awaiting(exchange) = &mut self.stage else { return None };
        let exchange = std::mem::take(exchange);
        (self.stage, self.response) = (AuthStage::AtAuthWorker, None);
        Some(exchange)
    }

    pub(crate) fn fail(&mut self, response: Option<Vec<u8>>, now: Timestamp) {
        self.deadline = now + if response.is_some() { AUTH_TIMEOUT } else { CLOSE_DELAY };
        (self.stage, self.response) = (AuthStage::Failed, response);
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(self.stage, AuthStage::Passed) && self.response.is_none()
    }
}

/// Checks an Authentication Send or Receive before any data moves.
pub(crate) fn check(command: &Command) -> Result<(), Status> {
    let (arguments, length) = (command.arguments::<Authentication>(), command.sgl.length());
    if arguments.protocol != Authentication::PROTOCOL {
        Err(Status::INVALID_FIELD)
    } else if arguments.bytes != length || !(1..=2 * MESSAGE_BYTES).contains(&(length as usize)) {
        Err(Status::SGL_LENGTH_INVALID)
    } else {
        Ok(())
    }
}

pub(crate) fn explain(failure: Failure) -> String {
    let remedy = match failure {
        Failure::WrongKey => "Give it the key in its dhchap_key_file",
        Failure::NoControllerKey => "Add a dhchap_controller_key_file for it",
        Failure::Hash | Failure::Group => {
            "Compare its settings with dhchap_hashes and dhchap_groups. Secure concatenation takes \
             neither sha512 nor the null group"
        }
        Failure::SecureChannel => {
            "A host needs --concat or a TLS key at a listener that has `tls = true`, and neither at \
             any other"
        }
        Failure::Refused(_) => {
            return "it does not accept this target's answer. Give it the key in its \
                    dhchap_controller_key_file, and see its own log"
                .into();
        }
        _ => return failure.to_string(),
    };
    format!("{failure}. {remedy}")
}
