//! Holding a request to what its host may do now, which may be less than when it came.

use farblock_nvme::Status;

use super::request::Task;
use crate::commands::connect::Binding;
use crate::gate::Need;

impl Task {
    #[inline]
    pub(super) fn is_granted(&self, binding: &Binding) -> Result<(), Status> {
        if binding.is_limited {
            self.check_grant(binding).map_err(Status::permanent)
        } else {
            Ok(())
        }
    }

    fn check_grant(&self, binding: &Binding) -> Result<(), Status> {
        // A flush of all namespaces changes nothing, and shows nothing.
        let Some(claim) = self.claim().filter(|it| it.need != Need::Storage) else { return Ok(()) };
        binding.subsystem.position(claim.namespace.export.id)?;
        match self {
            Self::Media(job) if binding.read_only && job.is_write() => Err(Status::WRITE_PROTECTED),
            Self::Reserve(_) if binding.read_only => Err(Status::WRITE_PROTECTED),
            _ => Ok(()),
        }
    }
}
