//! Get Features and Set Features. No setting of a controller outlives it.

use std::sync::atomic::Ordering::Relaxed;

use farblock_nvme::admin::{EventMask, FeatureId, Features, QueueCounts};
use farblock_nvme::{Command, Status};

use super::admin::{Admin, Outcome, Scene};
use super::connect::Binding;
use crate::catalog::Held;
use crate::roster::MAX_IO_QUEUES;

/// The value of a mandatory setting that means nothing here, and so is fixed.
fn fixed(feature: FeatureId) -> Option<u32> {
    match feature {
        // No limit on a burst.
        FeatureId::ARBITRATION => Some(7),
        FeatureId::POWER_MANAGEMENT
        | FeatureId::TEMPERATURE_THRESHOLD
        | FeatureId::ERROR_RECOVERY
        | FeatureId::WRITE_ATOMICITY => Some(0),
        _ => None,
    }
}

fn check_offered(feature: FeatureId, binding: &Binding) -> Result<(), Status> {
    let offered = match feature {
        FeatureId::EVENT_MASK | FeatureId::KEEP_ALIVE_TIMER => true,
        FeatureId::VOLATILE_WRITE_CACHE => binding.has_write_cache,
        _ => !binding.subsystem.nqn.is_discovery(),
    };
    offered.then_some(()).ok_or(Status::INVALID_FIELD)
}

pub(super) fn get(admin: &Admin, command: &Command, scene: Scene<'_>) -> Result<Outcome, Status> {
    let Binding { subsystem, controller, .. } = scene.binding;
    let (arguments, nsid): (Features, _) = (command.arguments(), command.nsid.get());
    check_offered(arguments.feature, scene.binding)?;
    if arguments.flags.select() != 0 {
        return Err(Status::INVALID_FIELD);
    }
    let value = match arguments.feature {
        FeatureId::VOLATILE_WRITE_CACHE => (!controller.write_through.load(Relaxed)).into(),
        FeatureId::QUEUE_COUNT => QueueCounts::pairs(admin.io_queues).value(),
        FeatureId::EVENT_MASK => admin.events.value(),
        FeatureId::KEEP_ALIVE_TIMER => controller.keep_alive_ms(),
        // Bit 0 asks for the 128-bit form, which is the only one on fabrics.
        FeatureId::HOST_ID if arguments.value % 2 == 1 => {
            return Ok(Outcome::Data(controller.host.id.into()));
        }
        FeatureId::RESERVATION_MASK => {
            subsystem.position(nsid)?;
            controller.notices.lock().unwrap().masks.get(&nsid).map_or(0, |&mask| mask.into())
        }
        FeatureId::RESERVATION_PERSISTENCE => {
            subsystem.namespace(nsid)?.gate.rules().reservations.persistent.into()
        }
        other => fixed(other).ok_or(Status::INVALID_FIELD)?,
    };
    Ok(Outcome::Done(value.into()))
}

pub(super) fn set(
    admin: &mut Admin,
    command: &Command,
    scene: Scene<'_>,
) -> Result<Outcome, Status> {
    let (arguments, nsid): (Features, _) = (command.arguments(), command.nsid.get());
    let (Binding { subsystem, controller, .. }, value) = (scene.binding, arguments.value.get());
    check_offered(arguments.feature, scene.binding)?;
    if arguments.persistence.save() {
        return Err(Status::FEATURE_NOT_SAVEABLE);
    }
    match arguments.feature {
        FeatureId::VOLATILE_WRITE_CACHE => {
            controller.write_through.store(value % 2 == 0, Relaxed);
            return Ok(Outcome::Flush);
        }
        FeatureId::QUEUE_COUNT => {
            let asked = QueueCounts::from_value(value);
            if asked.submission_less_one().max(asked.completion_less_one()) == u16::MAX {
                return Err(Status::INVALID_FIELD);
            }
            let granted = asked.pair_count().min(MAX_IO_QUEUES);
            if admin.status.shutdown() != 0
                || !subsystem.roster.allow_io(controller, granted, scene.now)
            {
                return Err(Status::SEQUENCE_ERROR);
            }
            admin.io_queues = granted;
            return Ok(Outcome::Done(QueueCounts::pairs(granted).value().into()));
        }
        FeatureId::EVENT_MASK => admin.events = EventMask::from_value(value),
        FeatureId::KEEP_ALIVE_TIMER => {
            subsystem.roster.set_keep_alive_ms(controller, value, scene.now)
        }
        FeatureId::RESERVATION_MASK => {
            let ids = subsystem.namespaces_named(nsid)?.iter().map(|it| it.export.id);
            controller
                .notices
                .lock()
                .unwrap()
                .masks
                .extend(ids.map(|id| (id, value as u8 & 0b1110)));
        }
        FeatureId::RESERVATION_PERSISTENCE => {
            return Ok(Outcome::Persist(Held::find(subsystem, nsid)?, value % 2 == 1));
        }
        FeatureId::HOST_ID => return Err(Status::SEQUENCE_ERROR),
        other if fixed(other).ok_or(Status::INVALID_FIELD)? == value => {}
        _ => return Err(Status::FEATURE_NOT_CHANGEABLE),
    }
    Ok(Outcome::Done(0))
}
