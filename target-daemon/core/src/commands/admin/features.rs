//! Get Features and Set Features. No feature of a controller is saved beyond the controller's life.

use std::sync::atomic::Ordering::Relaxed;

use farblock_nvme::admin::{EventMask, FeatureId, Features, QueueCounts};
use farblock_nvme::{Command, Nsid, Status};

use super::{AdminContext, AdminState, Outcome};
use crate::commands::QueueContext;
use crate::subsystem::controller_table::MAX_IO_QUEUES;
use crate::subsystem::view::NamespaceView;

/// The fixed value of a mandatory feature that has no effect on this target.
fn fixed(feature: FeatureId) -> Option<u32> {
    match feature {
        // An Arbitration Burst (AB) of 7 means no limit.
        FeatureId::ARBITRATION => Some(7),
        FeatureId::POWER_MANAGEMENT
        | FeatureId::TEMPERATURE_THRESHOLD
        | FeatureId::ERROR_RECOVERY
        | FeatureId::WRITE_ATOMICITY => Some(0),
        _ => None,
    }
}

fn check_offered(feature: FeatureId, context: &QueueContext) -> Result<(), Status> {
    let offered = match feature {
        FeatureId::EVENT_MASK | FeatureId::KEEP_ALIVE_TIMER => true,
        FeatureId::VOLATILE_WRITE_CACHE => context.has_write_cache,
        _ => !context.subsystem.nqn.is_discovery(),
    };
    offered.then_some(()).ok_or(Status::INVALID_FIELD)
}

pub(super) fn get(
    admin: &AdminState,
    command: &Command,
    cx: AdminContext<'_>,
) -> Result<Outcome, Status> {
    let QueueContext { subsystem, controller, .. } = cx.context;
    let (arguments, nsid): (Features, _) = (command.arguments(), Nsid::from(command.nsid));
    check_offered(arguments.feature, cx.context)?;
    if arguments.flags.select() != 0 {
        return Err(Status::INVALID_FIELD);
    }
    let value = match arguments.feature {
        FeatureId::VOLATILE_WRITE_CACHE => (!controller.write_through.load(Relaxed)).into(),
        FeatureId::QUEUE_COUNT => {
            QueueCounts::pairs(admin.io_queues.unwrap_or(MAX_IO_QUEUES)).value()
        }
        FeatureId::EVENT_MASK => admin.events.value(),
        FeatureId::KEEP_ALIVE_TIMER => controller.kato_ms(),
        // EXHID (bit 0) asks for the 128-bit Host Identifier, which is the only form on fabrics.
        FeatureId::HOST_ID if arguments.value % 2 == 1 => {
            return Ok(Outcome::Data(controller.host.id.into()));
        }
        FeatureId::RESERVATION_MASK => {
            subsystem.position(nsid)?;
            controller.notices.lock().unwrap().masks.get(&nsid).map_or(0, |&mask| mask.into())
        }
        FeatureId::RESERVATION_PERSISTENCE => {
            subsystem.namespace(nsid)?.state.access().reservations.persistent.into()
        }
        other => fixed(other).ok_or(Status::INVALID_FIELD)?,
    };
    Ok(Outcome::Done(value.into()))
}

pub(super) fn set(
    admin: &mut AdminState,
    command: &Command,
    cx: AdminContext<'_>,
) -> Result<Outcome, Status> {
    let (arguments, nsid): (Features, _) = (command.arguments(), Nsid::from(command.nsid));
    let (QueueContext { subsystem, controller, .. }, value) = (cx.context, arguments.value.get());
    check_offered(arguments.feature, cx.context)?;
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
            if admin.csts.shutdown() != 0
                || !subsystem.controllers.allow_io(controller, granted, cx.now)
            {
                return Err(Status::SEQUENCE_ERROR);
            }
            admin.io_queues = Some(granted);
            return Ok(Outcome::Done(QueueCounts::pairs(granted).value().into()));
        }
        FeatureId::EVENT_MASK => admin.events = EventMask::from_value(value),
        FeatureId::KEEP_ALIVE_TIMER => subsystem.controllers.set_kato_ms(controller, value, cx.now),
        FeatureId::RESERVATION_MASK => {
            let ids = subsystem.namespaces_named(nsid)?.iter().map(|it| it.nsid());
            let masks = ids.map(|id| (id, value as u8 & 0b1110));
            controller.notices.lock().unwrap().masks.extend(masks);
        }
        FeatureId::RESERVATION_PERSISTENCE => {
            return Ok(Outcome::Persist(NamespaceView::find(subsystem, nsid)?, value % 2 == 1));
        }
        FeatureId::HOST_ID => return Err(Status::SEQUENCE_ERROR),
        other if fixed(other).ok_or(Status::INVALID_FIELD)? == value => {}
        _ => return Err(Status::FEATURE_NOT_CHANGEABLE),
    }
    Ok(Outcome::Done(0))
}
