//! Property Get and Property Set: CAP, VS, CC and CSTS. A host enables a controller by setting
//! CC.EN, resets it by clearing CC.EN, and shuts it down with CC.SHN.

use std::sync::atomic::Ordering::SeqCst;

use farblock_fabric::target::MAX_DEPTH;
use farblock_nvme::Status;
use farblock_nvme::fabrics::{Capabilities, Configuration, ControllerStatus, Property};

use super::{AdminContext, AdminState, Outcome};
use crate::commands::QueueContext;
use crate::subsystem::controller_table::MAX_IO_QUEUES;

/// VS: NVMe 1.4.
pub(crate) const VERSION: u32 = 0x0001_0400;

const CAPABILITIES: Capabilities = Capabilities::new()
    .with_max_depth_less_one(MAX_DEPTH - 1)
    .with_contiguous_queues(true)
    .with_timeout_half_seconds(30)
    .with_nvm_command_set(true);

pub(crate) fn get(admin: &AdminState, property: Property) -> Result<Outcome, Status> {
    Ok(Outcome::Done(match (property.offset.get(), property.width) {
        (Property::CAPABILITIES, 1) => CAPABILITIES.value(),
        (Property::VERSION, 0) => VERSION.into(),
        (Property::CONFIGURATION, 0) => admin.cc.value().into(),
        (Property::STATUS, 0) => admin.csts.value().into(),
        _ => return Err(Status::INVALID_FIELD),
    }))
}

pub(crate) fn set(
    admin: &mut AdminState,
    property: Property,
    cx: AdminContext<'_>,
) -> Result<Outcome, Status> {
    if (property.offset.get(), property.width) != (Property::CONFIGURATION, 0) {
        return Err(Status::INVALID_FIELD);
    }
    let QueueContext { subsystem, controller, .. } = cx.context;
    let new = Configuration::from_value(property.value.get() as u32);
    let old = std::mem::replace(&mut admin.cc, new);
    if new.shutdown() != 0 && old.shutdown() == 0 {
        subsystem.controllers.stop_io(controller, cx.now);
        subsystem.note_shutdown(controller, cx.now);
        controller.scan.note_shutdown(&subsystem.id_history);
        // The host can read CSTS.SHST only after this command completes, which is after the flush.
        admin.csts.set_shutdown(ControllerStatus::SHUT_DOWN);
        return Ok(Outcome::Flush);
    }
    if old.enable() && !new.enable() {
        subsystem.controllers.stop_io(controller, cx.now);
        *admin = AdminState { cc: new, ..AdminState::default() };
        *controller.notices.lock().unwrap() = Default::default();
        return Ok(Outcome::Reset);
    }
    if new.enable() && !old.enable() {
        controller.is_shut_down.store(false, SeqCst);
        let is_discovery = subsystem.nqn.is_discovery();
        let usable = is_discovery || new.with_enable(false) == Configuration::STANDARD;
        admin.csts = ControllerStatus::new().with_ready(usable).with_fatal(!usable);
        if usable && !is_discovery {
            let limit = admin.io_queues.unwrap_or(MAX_IO_QUEUES);
            subsystem.controllers.allow_io(controller, limit, cx.now);
        }
    }
    Ok(Outcome::Done(0))
}
