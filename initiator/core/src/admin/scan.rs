//! Learning which namespaces a controller has, and how well it reaches them.

use std::collections::BTreeMap;

use farblock_fabric::io::Io;
use farblock_nvme::admin::Subject;
use farblock_nvme::identify::{self, Identifiers, Namespace};
use farblock_nvme::log::{AnaGroup, AnaHeader, AnaState, LogId, ana_states};
use farblock_nvme::nvm::BlockRange;
use farblock_nvme::{Nsid, Status};
use zerocopy::little_endian::U32;

use super::controller::Controller;
use super::error::{ControllerError, Result};
use crate::session::Preference;
use crate::types::{CopyLimits, NamespaceInfo, Uuid};

/// More than any target has. They bound what a broken target can cost.
const MAX_NAMESPACES: usize = 1 << 16;
const MAX_ANA_GROUPS: usize = 1 << 14;

/// Both halves of a compare-and-write are one buffer, which even the smallest pool must hold.
const MAX_COMPARED_BYTES: u64 = 128 << 10;

/// The most that one Copy covers, so that it ends well within a command's time.
const MAX_COPIED_BYTES: u64 = 32 << 20;

/// The RGO bit, which reads the ANA log without its lists of namespaces.
const GROUPS_ONLY: u8 = 1;

/// A namespace as one controller shows it.
#[derive(Clone, Debug)]
pub(super) struct NamespaceScan {
    pub info: NamespaceInfo,
    /// The subsystem's serial number, which is all that tells a namespace without identifiers
    /// apart.
    pub serial: String,
    /// `None` while it is inaccessible through this controller.
    pub preference: Option<Preference>,
}

impl NamespaceScan {
    /// Whether both are the same blocks: every identifier that both have agrees, and there is one.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        fn agree<T: PartialEq>(a: Option<T>, b: Option<T>) -> Option<bool> {
            Some(a? == b?)
        }
        let (a, b) = (&self.info, &other.info);
        let matches = [agree(a.uuid, b.uuid), agree(a.nguid, b.nguid), agree(a.eui64, b.eui64)];
        let unnamed = |it: &NamespaceInfo| (it.uuid, it.nguid, it.eui64) == (None, None, None);
        let same = matches.into_iter().flatten().reduce(|a, b| a && b);
        same.unwrap_or(unnamed(a) && unnamed(b) && self.serial == other.serial)
            && a.block_size == b.block_size
    }
}

pub(super) async fn scan<I: Io>(
    controller: &Controller<I>,
) -> Result<BTreeMap<Nsid, NamespaceScan>> {
    let groups = ana_groups(controller).await?;
    let (nqn, serial) = (&controller.id_ctrl.subsystem, &controller.id_ctrl.serial);
    let mut found = BTreeMap::new();
    for nsid in active_nsids(controller).await? {
        let Some((namespace, identifiers)) = identify_namespace(controller, nsid).await? else {
            continue;
        };
        let preference = match groups.as_ref().map(|it| it.get(&namespace.ana_group.get())) {
            None | Some(Some(&AnaState::OPTIMIZED)) => Some(Preference::Optimized),
            Some(Some(&AnaState::NON_OPTIMIZED)) => Some(Preference::NonOptimized),
            _ => None,
        };
        match info(nsid, &namespace, identifiers, controller) {
            Ok(info) => {
                found.insert(nsid, NamespaceScan { info, serial: serial.to_string(), preference });
            }
            Err(why) => tracing::warn!("namespace {nsid} of {nqn} cannot be used: {why}"),
        }
    }
    Ok(found)
}

/// `None` if the controller has no ANA.
async fn ana_groups<I: Io>(controller: &Controller<I>) -> Result<Option<BTreeMap<u32, AnaState>>> {
    if !controller.id_ctrl.sharing.ana() {
        return Ok(None);
    }
    let groups = (controller.id_ctrl.ana_groups.get() as usize).min(MAX_ANA_GROUPS);
    let mut log = vec![0; size_of::<AnaHeader>() + groups * size_of::<AnaGroup>()];
    controller.read_log(LogId::ANA, GROUPS_ONLY, 0, &mut log).await?;
    let states = ana_states(&log).ok_or(ControllerError::protocol("its ANA log is cut short"))?;
    Ok(Some(states.into_iter().collect()))
}

async fn active_nsids<I: Io>(controller: &Controller<I>) -> Result<Vec<Nsid>> {
    let mut nsids = Vec::new();
    loop {
        let last = nsids.last().copied().unwrap_or(Nsid(0));
        let page: [U32; identify::BYTES / 4] =
            controller.identify(Subject::ACTIVE_NAMESPACES, last).await?;
        nsids.extend(page.iter().map(|&nsid| Nsid::from(nsid)).take_while(|&nsid| nsid != Nsid(0)));
        let is_in_order = nsids.is_sorted_by(|a, b| a < b) && !nsids.contains(&Nsid::ALL);
        if !is_in_order || nsids.len() > MAX_NAMESPACES {
            let what = "its list of namespaces is out of order, or endless";
            return Err(ControllerError::protocol(what));
        }
        if page.iter().any(|nsid| nsid.get() == 0) {
            return Ok(nsids);
        }
    }
}

/// `None` if the namespace has gone since it was listed.
async fn identify_namespace<I: Io>(
    controller: &Controller<I>,
    nsid: Nsid,
) -> Result<Option<(Namespace, Identifiers)>> {
    let is_gone =
        |status: Status| matches!(status.kind(), Status::INVALID_NAMESPACE | Status::INVALID_FIELD);
    let namespace: Namespace = match controller.identify(Subject::NAMESPACE, nsid).await {
        Err(ControllerError::Status { status, .. }) if is_gone(status) => return Ok(None),
        other => other?,
    };
    if namespace.capacity == 0 {
        return Ok(None);
    }
    // Before NVMe 1.3 there is no such list.
    let list: [u8; identify::BYTES] = match controller.identify(Subject::IDENTIFIERS, nsid).await {
        Err(ControllerError::Status { .. }) if controller.id_ctrl.version < 0x1_0300 => [0; _],
        Err(ControllerError::Status { status, .. })
            if is_gone(status) || status.is_path_error() =>
        {
            return Ok(None);
        }
        other => other?,
    };
    let identifiers = Identifiers::decode(&list)
        .ok_or(ControllerError::protocol("a namespace's identifiers are malformed"))?;
    Ok(Some((namespace, identifiers)))
}

fn info<I: Io>(
    nsid: Nsid,
    namespace: &Namespace,
    identifiers: Identifiers,
    controller: &Controller<I>,
) -> Result<NamespaceInfo, &'static str> {
    let (format, max_transfer_bytes) = (namespace.format(), controller.mdts_bytes() as u32);
    if identifiers.command_set != 0 {
        return Err("it is zoned, or not for blocks at all");
    }
    if format.metadata_bytes != 0 {
        return Err("it is formatted with metadata");
    }
    if !(9..=max_transfer_bytes.ilog2()).contains(&format.block_shift.into()) {
        return Err("its block size is out of range");
    }
    let block_size = 1u32 << format.block_shift;
    let size_bytes = namespace.blocks.get().checked_mul(block_size.into());
    let size_bytes = size_bytes.filter(|&size| size <= i64::MAX as u64);
    let preferred = |less_one: u16| {
        let bytes = (u32::from(less_one) + 1).checked_mul(block_size);
        bytes.filter(|_| namespace.features.preferred_sizes()).unwrap_or(block_size)
    };
    fn present<const N: usize>(first: [u8; N], second: [u8; N]) -> Option<[u8; N]> {
        [first, second].into_iter().find(|identifier| *identifier != [0; N])
    }
    let id_ctrl = &controller.id_ctrl;
    let bytes = |blocks: u32| u64::from(blocks) << format.block_shift;
    let fused_less_one = match namespace.compare_and_write_less_one.get() {
        own @ 1.. if namespace.features.atomic_sizes() => own,
        _ => id_ctrl.compare_and_write_less_one.get(),
    };
    let most_at_once = MAX_COMPARED_BYTES.min(max_transfer_bytes.into());
    let max_compared = bytes(u32::from(fused_less_one) + 1).min(most_at_once) as u32;
    let can_fuse = controller.can_fuse() && max_compared >= block_size;
    let limit = |blocks| bytes(if blocks == 0 { BlockRange::MAX_BLOCKS } else { blocks });
    let can_reserve = id_ctrl.commands.reservations() && namespace.reservations != 0;
    let physical = preferred(namespace.preferred_write_less_one[0].get());
    let optimal = preferred(namespace.optimal_write_less_one.get());
    Ok(NamespaceInfo {
        id: nsid.0,
        uuid: present(identifiers.uuid, [0; _]).map(Uuid::from_bytes),
        nguid: present(identifiers.nguid, namespace.nguid),
        eui64: present(identifiers.eui64, namespace.eui64),
        size_bytes: size_bytes.ok_or("its size is out of range")?,
        block_size,
        physical_block_size: if physical.is_power_of_two() { physical } else { block_size },
        optimal_io_bytes: if optimal > block_size { optimal } else { 0 },
        discard_granularity: preferred(namespace.preferred_deallocate_less_one[0].get()),
        max_transfer_bytes,
        read_only: namespace.attributes.write_protected(),
        write_cache: id_ctrl.write_cache.present(),
        can_discard: id_ctrl.commands.dataset_management(),
        can_write_zeroes: id_ctrl.commands.write_zeroes(),
        max_compare_and_write_bytes: if can_fuse { max_compared } else { 0 },
        can_copy: id_ctrl.commands.copy() && id_ctrl.copy_formats.get() & 1 != 0,
        can_verify: id_ctrl.commands.verify(),
        can_reserve,
        can_persist_reservations: can_reserve && namespace.reservations & 1 != 0,
        zeroes_can_deallocate: namespace.deallocation.by_write_zeroes(),
        copy_limits: CopyLimits {
            ranges: usize::from(namespace.copy_ranges_less_one) + 1,
            range_bytes: limit(namespace.max_copy_range_blocks.get().into()),
            total_bytes: limit(namespace.max_copy_blocks.get()).min(MAX_COPIED_BYTES),
        },
    })
}
