//! Property Get and Property Set: enabling, resetting and shutting down a controller.

use std::sync::atomic::Ordering::SeqCst;

use farblock_fabric::target::MAX_DEPTH;
use farblock_nvme::Status;
use farblock_nvme::fabrics::{Capabilities, Configuration, ControllerStatus, Property};

use super::admin::{Admin, Outcome, Scene};
use super::connect::Binding;

/// NVMe 1.4.
pub(super) const VERSION: u32 = 0x0001_0400;

const CAPABILITIES: Capabilities = Capabilities::new()
    .with_max_depth_less_one(MAX_DEPTH - 1)
    .with_contiguous_queues(true)
    .with_timeout_half_seconds(30)
    .with_nvm_command_set(true);

pub(super) fn get(admin: &Admin, property: Property) -> Result<Outcome, Status> {
    Ok(Outcome::Done(match (property.offset.get(), property.width) {
        (Property::CAPABILITIES, 1) => CAPABILITIES.value(),
        (Property::VERSION, 0) => VERSION.into(),
        (Property::CONFIGURATION, 0) => admin.configuration.value().into(),
        (Property::STATUS, 0) => admin.status.value().into(),
        _ => return Err(Status::INVALID_FIELD),
    }))
}

pub(super) fn set(
    admin: &mut Admin,
    property: Property,
    scene: Scene<'_>,
) -> Result<Outcome, Status> {
    if (property.offset.get(), property.width) != (Property::CONFIGURATION, 0) {
        return Err(Status::INVALID_FIELD);
    }
    let Binding { subsystem, controller, .. } = scene.binding;
    let new = Configuration::from_value(property.value.get() as u32);
    let old = std::mem::replace(&mut admin.configuration, new);
    if new.shutdown() != 0 && old.shutdown() == 0 {
        subsystem.roster.stop_io(controller, scene.now);
        subsystem.note_shutdown(controller, scene.now);
        controller.scan.note_shutdown(&subsystem.id_history);
        // The host can see this only once this command has ended, which is after the flush.
        admin.status.set_shutdown(ControllerStatus::SHUT_DOWN);
        return Ok(Outcome::Flush);
    }
    if old.enable() && !new.enable() {
        subsystem.roster.stop_io(controller, scene.now);
        *admin = Admin::default();
        *controller.notices.lock().unwrap() = Default::default();
        admin.configuration = new;
        return Ok(Outcome::Reset);
    }
    if new.enable() && !old.enable() {
        controller.is_shut_down.store(false, SeqCst);
        let is_discovery = subsystem.nqn.is_discovery();
        let usable = is_discovery || new.with_enable(false) == Configuration::STANDARD;
        admin.status = ControllerStatus::new().with_ready(usable).with_fatal(!usable);
        if usable && !is_discovery {
            subsystem.roster.allow_io(controller, admin.io_queues, scene.now);
        }
    }
    Ok(Outcome::Done(0))
}
