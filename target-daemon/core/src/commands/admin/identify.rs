//! The Identify command, for each CNS value that the target supports.

use std::sync::atomic::Ordering::Relaxed;

use farblock_fabric::Transport;
use farblock_fabric::target::{MAX_DEPTH, MAX_TRANSFER_BYTES};
use farblock_nvme::admin::{EventMask, Identify, Subject};
use farblock_nvme::identify::{
    self, Controller, ControllerAttributes, ControllerKind, FirmwareSlots, Identifiers,
    LogAttributes, Namespace, NvmLimits, OptionalCommands, SglSupport, Sharing, WriteCache,
    limit_shift,
};
use farblock_nvme::vendor::Association;
use farblock_nvme::{ALL_NAMESPACES, Command, Nsid, Status, Text};
use zerocopy::IntoBytes;

use super::properties::VERSION;
use super::{AdminContext, MAX_ASYNC_EVENT_REQUESTS};
use crate::commands::QueueContext;
use crate::commands::nvm::parse::{MAX_DISCARD_BYTES, MAX_FUSED_BLOCKS, MAX_UNBUFFERED_BYTES};
use crate::export::NamespaceExport;
use crate::namespace::MAX_REPORTED_GROUP;
use crate::subsystem::controller::ERROR_ENTRIES;

pub(super) const FIRMWARE: &str = env!("CARGO_PKG_VERSION");

pub(super) fn identify(command: &Command, cx: AdminContext<'_>) -> Result<Vec<u8>, Status> {
    let (subsystem, nsid) = (&cx.context.subsystem, Nsid::from(command.nsid));
    let scan = &cx.context.controller.scan;
    let arguments: Identify = command.arguments();
    let valid = (1..=NamespaceExport::MAX_ID).contains(&nsid.0);
    let mut data = match arguments.subject {
        Subject::CONTROLLER => controller(cx).as_bytes().into(),
        _ if subsystem.nqn.is_discovery() => return Err(Status::INVALID_FIELD),
        Subject::NAMESPACE if !valid => return Err(Status::INVALID_NAMESPACE),
        Subject::NAMESPACE => match subsystem.namespace(nsid) {
            Ok(found) => {
                let mut it = namespace(found);
                it.attributes.set_write_protected(found.export.read_only || cx.context.read_only);
                it.as_bytes().into()
            }
            Err(_) => Vec::new(),
        },
        Subject::ACTIVE_NAMESPACES if nsid.0 >= ALL_NAMESPACES - 1 => {
            return Err(Status::INVALID_NAMESPACE);
        }
        Subject::ACTIVE_NAMESPACES => {
            let ids = subsystem.namespaces.iter().map(|namespace| namespace.nsid());
            let ids = ids.filter(|&id| id > nsid).flat_map(|id| id.0.to_le_bytes());
            let page = Vec::from_iter(ids.take(identify::BYTES));
            scan.note_list(subsystem.id_generation, nsid == Nsid(0), page.len() < identify::BYTES);
            page
        }
        Subject::IDENTIFIERS => {
            scan.note_identifiers();
            let NamespaceExport { uuid, nguid, .. } = subsystem.namespace(nsid)?.export;
            Identifiers { uuid: uuid.into_bytes(), nguid, ..Identifiers::default() }.encode()
        }
        _ if arguments.command_set != 0 => return Err(Status::INVALID_FIELD),
        Subject::COMMAND_SET_NAMESPACE if !valid => return Err(Status::INVALID_NAMESPACE),
        Subject::COMMAND_SET_NAMESPACE => Vec::new(),
        Subject::COMMAND_SET_CONTROLLER => {
            let mut limits = NvmLimits::default();
            limits.write_zeroes_shift = limit_shift(MAX_UNBUFFERED_BYTES);
            limits.verify_shift = limit_shift(MAX_UNBUFFERED_BYTES);
            let block_bytes = subsystem.namespaces.iter().map(|it| it.export.geometry.block_bytes);
            let blocks = MAX_DISCARD_BYTES / block_bytes.max().unwrap_or(512);
            (limits.max_range_blocks, limits.max_dataset_blocks) =
                (blocks.into(), u64::from(blocks).into());
            limits.as_bytes().into()
        }
        _ => return Err(Status::INVALID_FIELD),
    };
    data.resize(identify::BYTES, 0);
    Ok(data)
}

fn controller(cx: AdminContext<'_>) -> Controller {
    let (QueueContext { subsystem, controller, .. }, transport) = (cx.context, cx.local.transport);
    let mut it = Controller::default();
    it.serial = Text::spaced(&subsystem.export.serial);
    it.model = Text::spaced(subsystem.export.model.as_deref().unwrap_or("Farblock"));
    it.firmware = Text::spaced(FIRMWARE);
    it.subsystem = subsystem.nqn.to_wire();
    it.id = controller.id.into();
    it.version = VERSION.into();
    // MDTS, MAXCMD, KAS (in units of 100 ms) and AERL.
    it.max_transfer_shift = limit_shift(MAX_TRANSFER_BYTES);
    it.max_commands = MAX_DEPTH.into();
    it.keep_alive_step = 1.into();
    it.event_requests_less_one = MAX_ASYNC_EVENT_REQUESTS as u8 - 1;
    it.logs = LogAttributes::new().with_offsets(true);
    it.sgl = SglSupport::new()
        .with_alignment(1)
        .with_in_capsule(true)
        .with_keyed(transport == Transport::Rdma)
        .with_transport(transport == Transport::Tcp);
    it.max_descriptors = 1;
    if subsystem.nqn.is_discovery() {
        it.kind = ControllerKind::DISCOVERY;
        it.events = EventMask::new().with_discovery_changed(true);
        return it;
    }
    it.kind = ControllerKind::IO;
    it.sharing = Sharing::new().with_many_ports(true).with_many_controllers(true).with_ana(true);
    // ANACAP reports the optimized, non-optimized and inaccessible states. ANATT is 10 s.
    (it.ana_capabilities, it.ana_transition_seconds) = (0b111, 10);
    (it.ana_groups, it.max_ana_group) = (MAX_REPORTED_GROUP.into(), MAX_REPORTED_GROUP.into());
    it.max_namespaces = (cx.context.max_namespaces as u32).into();
    it.attributes =
        ControllerAttributes::new().with_long_host_id(true).with_traffic_keeps_alive(true);
    it.events = EventMask::new().with_namespace_changed(true).with_ana_changed(true);
    it.burst_shift = 6;
    it.aborts_less_one = 3;
    it.firmware_slots = FirmwareSlots::new().with_first_is_read_only(true).with_count(1);
    it.logs = it.logs.with_health_per_namespace(true).with_effects(true);
    it.error_entries_less_one = ERROR_ENTRIES as u8 - 1;
    // SQES and CQES: an SQE has 64 bytes, and a CQE 16.
    it.entry_sizes = [0x66, 0x44];
    it.max_namespace_id = NamespaceExport::MAX_ID.into();
    it.commands = OptionalCommands::new()
        .with_compare(true)
        .with_dataset_management(true)
        .with_write_zeroes(true)
        .with_reservations(true)
        .with_verify(true)
        .with_copy(true);
    (it.fused, it.compare_and_write_less_one) = (1.into(), (MAX_FUSED_BLOCKS - 1).into());
    it.copy_formats = 1.into();
    it.write_cache = WriteCache::new().with_present(cx.context.has_write_cache).with_flush_all(3);
    // IOCCSZ and IORCSZ.
    it.set_in_capsule_bytes(cx.in_capsule_bytes);
    it.response_capsule_units = 1.into();
    // A host takes two instances that serve one namespace for copies. Gateways never are.
    let shared = subsystem.export.gateways.as_ref().map(|it| it.identity());
    it.association = Association::new(shared.unwrap_or(cx.shared.identity), controller.token);
    (it.instance, it.is_gateway) = (shared.unwrap_or(cx.shared.instance), shared.is_some().into());
    it
}

fn namespace(found: &crate::namespace::Namespace) -> Namespace {
    let (export, access) = (&found.export, found.state.access());
    let geometry = export.geometry;
    let less_one = |bytes: u32| {
        u16::try_from((bytes / geometry.block_bytes).saturating_sub(1)).unwrap_or(0).into()
    };
    let mut it = Namespace::default();
    let used = access.storage.as_ref().and_then(|it| Some(it.used_bytes.as_ref()?.load(Relaxed)));
    it.features.set_thin(used.is_some());
    let used = used.unwrap_or(u64::MAX).div_ceil(geometry.block_bytes.into()).min(geometry.blocks);
    (it.blocks, it.capacity, it.used) =
        (geometry.blocks.into(), geometry.blocks.into(), used.into());
    it.bytes = u128::from(geometry.bytes()).into();
    it.formats[0].block_shift = geometry.block_bytes.ilog2() as u8;
    it.shared = 1;
    it.ana_group = found.reported_group(&access).into();
    // RESCAP: every reservation type, IEKEY as in NVMe 1.3, and PTPL if there is a store.
    it.reservations = 0xfe | u8::from(access.can_persist());
    let copy_blocks = MAX_UNBUFFERED_BYTES as u32 / geometry.block_bytes;
    (it.max_copy_blocks, it.copy_ranges_less_one) = (copy_blocks.into(), u8::MAX);
    it.max_copy_range_blocks = u16::try_from(copy_blocks).unwrap_or(u16::MAX).into();
    it.nguid = export.nguid;
    let reads_zeroes = access.storage.is_some_and(|it| it.backend.abilities().discards_to_zeroes);
    it.deallocation.set_reads_as(reads_zeroes.into());
    it.deallocation.set_by_write_zeroes(true);
    it.features.set_preferred_sizes(true);
    // NPWG and NPWA, NPDG and NPDA, and NOWS.
    it.preferred_write_less_one = [less_one(geometry.physical_block_bytes); 2];
    it.preferred_deallocate_less_one = [less_one(geometry.discard_bytes); 2];
    it.optimal_write_less_one =
        less_one(geometry.optimal_write_bytes.max(geometry.physical_block_bytes));
    it
}
