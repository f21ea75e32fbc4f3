//! What kind of work a command is, and what it needs of a namespace.

use farblock_nvme::Status;

use super::reservation::ReservationChange;
use crate::commands::nvm::NvmCommand;
use crate::commands::queue_context::QueueContext;
use crate::namespace::access::AccessType;
use crate::namespace::{AccessCheck, Namespace};
use crate::subsystem::NamespaceRef;

pub(super) enum Task {
    Connect,
    /// Authentication Send or Receive.
    Authenticate,
    Admin,
    Nvm(NvmCommand),
    Reservation(Box<ReservationChange>),
    /// Reservation Report.
    Report(NamespaceRef),
    Hold(NamespaceRef),
}

impl Task {
    #[inline]
    pub(super) fn access_check(&self) -> Option<AccessCheck<'_>> {
        match self {
            Self::Nvm(nvm) => nvm.access_check(),
            Self::Reservation(it) => Some(AccessCheck {
                namespace: &it.namespace,
                access_type: AccessType::Path,
                end: 0,
            }),
            Self::Report(namespace) => {
                Some(AccessCheck { namespace, access_type: AccessType::Path, end: 0 })
            }
            Self::Connect | Self::Authenticate | Self::Admin | Self::Hold(_) => None,
        }
    }

    /// The namespace whose blocks the command works on.
    #[inline]
    pub(super) fn nvm_namespace(&self) -> Option<&Namespace> {
        let Self::Nvm(nvm) = self else { return None };
        nvm.access_check().map(|check| check.namespace)
    }

    /// Checks the command against what its host may do now, which may be less than when it arrived.
    #[inline]
    pub(super) fn check_grant(&self, context: &QueueContext) -> Result<(), Status> {
        if !context.is_limited {
            return Ok(());
        }
        // A flush of all namespaces changes nothing, and shows nothing.
        let Some(check) = self.access_check().filter(|it| it.access_type != AccessType::Storage)
        else {
            return Ok(());
        };
        context.subsystem.position(check.namespace.nsid()).map_err(Status::permanent)?;
        let is_change = match self {
            Self::Nvm(nvm) => nvm.is_write(),
            task => matches!(task, Self::Reservation(_)),
        };
        if context.read_only && is_change {
            return Err(Status::WRITE_PROTECTED.permanent());
        }
        Ok(())
    }
}
