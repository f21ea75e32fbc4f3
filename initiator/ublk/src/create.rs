//! Adds a device to the driver, with the limits of its namespace.

use anyhow::{Context, Result, ensure};
use farblock_core::{NamespaceInfo, frontend};
use farblock_fabric::CHUNK_BYTES;

use crate::abi::{DeviceInfo, Parameters, SECTOR_BYTES, attribute, feature};
use crate::control::Control;
use crate::registry::DeviceLock;
use crate::spec::DeviceSpec;

const MAX_DEPTH: u16 = 1024;

/// The largest discard or write of zeroes. The initiator splits it as each path needs.
const MAX_RANGE_SECTORS: u32 = ((1 << 30) / SECTOR_BYTES) as u32;

/// Adds a device with the namespace's limits, and records it.
pub fn add(
    control: &Control,
    lock: &DeviceLock,
    spec: &DeviceSpec,
    namespace: &NamespaceInfo,
    is_claimed: bool,
) -> Result<DeviceInfo> {
    let needed = feature::USER_RECOVERY | feature::USER_RECOVERY_REISSUE | feature::NEED_GET_DATA;
    let read_only = spec.settings.read_only || namespace.read_only;
    let page = rustix::param::page_size() as u32;
    let max_transfer_bytes = namespace.max_transfer_bytes.min(CHUNK_BYTES as u32).max(page);
    ensure!(
        namespace.block_size <= page,
        "the namespace has blocks of {} bytes, and ublk takes at most {page} here. Use `farblock mount`",
        namespace.block_size
    );
    let info = control.add(DeviceInfo {
        queues: frontend::queues(&spec.options) as u16,
        depth: frontend::depth(&spec.options).min(MAX_DEPTH),
        max_transfer_bytes,
        features: needed | feature::UPDATE_SIZE,
        cookie: lock.record().cookie,
        ..DeviceInfo::default()
    });
    let info =
        info.context("cannot add a ublk device. That needs root outside any user namespace")?;
    lock.update(|record| {
        (record.number, record.read_only) = (Some(info.number), read_only);
        record.claimed = is_claimed;
        record.lets_others_read = !spec.settings.sharing.claim;
        (record.block_size, record.size_bytes) = (namespace.block_size, namespace.size_bytes);
    })?;
    let has_features = info.features & needed == needed;
    ensure!(has_features, "this kernel's ublk is too old. Use Linux 6.1 or later");
    let limits = parameters(namespace, info.max_transfer_bytes, read_only);
    control.configure(info.number, limits).context("the kernel refuses the namespace's limits")?;
    Ok(info)
}

fn parameters(namespace: &NamespaceInfo, max_transfer_bytes: u32, read_only: bool) -> Parameters {
    // The driver takes only powers of two.
    let shift = |bytes: u32, least: u8| match bytes.is_power_of_two() {
        true => least.max(bytes.ilog2() as u8),
        false => least,
    };
    let logical_shift = shift(namespace.block_size, 0);
    let physical_shift = shift(namespace.physical_block_size, logical_shift);
    let range = |is_supported: bool| if is_supported && !read_only { MAX_RANGE_SECTORS } else { 0 };
    // The attributes are fixed for the device's life, and a target may restart with a cache that it
    // lacked. So every device reports a cache, and every flush goes to the target.
    let cache = attribute::VOLATILE_CACHE | attribute::FUA;
    Parameters {
        length: size_of::<Parameters>() as u32,
        parts: Parameters::BASIC_AND_DISCARD,
        attributes: if read_only { cache | attribute::READ_ONLY } else { cache },
        logical_shift,
        physical_shift,
        minimum_shift: physical_shift,
        optimal_shift: shift(namespace.optimal_io_bytes, physical_shift),
        max_sectors: max_transfer_bytes / SECTOR_BYTES as u32,
        sectors: namespace.size_bytes / SECTOR_BYTES,
        discard_granularity: namespace.discard_granularity.max(namespace.block_size),
        max_discard_sectors: range(namespace.can_discard),
        max_zeroes_sectors: range(namespace.can_write_zeroes),
        max_discard_segments: 1,
        ..Parameters::default()
    }
}
