//! Where each field is. The figures are the ones that Linux's host and target go by.

use std::mem::offset_of;

use farblock_nvme::admin::{self, Event, EventMask, GetLogPage};
use farblock_nvme::fabrics::{self, Capabilities, Configuration, ConnectAttributes, Connected};
use farblock_nvme::identify::{self, ControllerAttributes, OptionalCommands, SglSupport, Sharing};
use farblock_nvme::nvm::{self, BlockRange, Control, DatasetManagement};
use farblock_nvme::{Command, Completion, discovery, log, rdma, reservation, tcp};
use zerocopy::IntoBytes;

/// `base` is where the structure starts in whatever the figures count from.
macro_rules! assert_offsets {
    ($type:ty $([$base:literal])?: $($field:ident @ $offset:literal),* $(,)?) => {{
        let base = [0, $($base)?].iter().sum::<usize>();
        $(assert_eq!(base + offset_of!($type, $field), $offset, stringify!($type, $field));)*
    }};
}

/// Each flag, set alone, must give that bit.
macro_rules! assert_bits {
    ($type:ty: $($setter:ident @ $bit:literal),* $(,)?) => {$(
        let flags = <$type>::new().$setter(true);
        let expected = (1u64 << $bit).to_le_bytes();
        assert_eq!(flags.as_bytes(), &expected[..size_of::<$type>()], stringify!($setter));
    )*};
}

#[test]
fn commands_and_completions() {
    assert_offsets!(Command: opcode @ 0, flags @ 1, id @ 2, nsid @ 4, sgl @ 24, dwords @ 40);
    assert_offsets!(Completion: result @ 0, queue_head @ 8, queue_id @ 10, id @ 12);
    assert_eq!(Command::new(2, 1, BlockRange::default()).as_bytes()[..5], [2, 0x40, 0, 0, 1]);
}

#[test]
fn fabrics_commands() {
    assert_offsets!(fabrics::Connect [40]: format @ 40, queue_id @ 42, depth_less_one @ 44,
        attributes @ 46, keep_alive_ms @ 48);
    assert_offsets!(fabrics::ConnectData: host_id @ 0, controller_id @ 16, subsystem @ 256,
        host @ 512);
    assert_offsets!(fabrics::Property [40]: width @ 40, offset @ 44, value @ 48);
    assert_bits!(ConnectAttributes: with_no_flow_control @ 2);
    assert_bits!(Connected: with_authenticate @ 17, with_secure @ 18);
    assert_bits!(Capabilities: with_contiguous_queues @ 16, with_nvm_command_set @ 37);
    let capabilities = Capabilities::new().with_timeout_half_seconds(1).with_min_page_shift(1);
    assert_eq!(capabilities.value(), 1 << 24 | 1 << 48);
    assert_eq!(Configuration::STANDARD.with_enable(true).with_shutdown(1).value(), 0x46_4001);
}

#[test]
fn admin_commands() {
    assert_offsets!(admin::Identify [40]: subject @ 40, command_set @ 47);
    assert_offsets!(admin::Features [40]: feature @ 40, flags @ 41, persistence @ 43, value @ 44);
    assert_offsets!(admin::Abort [40]: queue_id @ 40, command_id @ 42);
    let mut page = GetLogPage::new(log::LogId::DISCOVERY, 1024, (0x2_0003 + 1) * 4);
    page.flags.set_retain_event(true);
    assert_eq!(page.as_bytes()[..10], [0x70, 0x80, 3, 0, 2, 0, 0, 0, 0, 4]);
    assert_bits!(EventMask: with_namespace_changed @ 8, with_ana_changed @ 11,
        with_discovery_changed @ 31);
    let event = Event::new().with_kind(2).with_detail(3).with_log(0x0c);
    assert_eq!((event, event.value()), (Event::ANA_CHANGED, 0x0c_0302));
}

#[test]
fn io_commands() {
    assert_bits!(Control: with_deallocate @ 9, with_force_unit_access @ 14,
        with_limited_retry @ 15);
    let range = BlockRange::new(5, 65536, Control::new().with_force_unit_access(true));
    assert_eq!(range.as_bytes()[..12], [5, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0, 0x40]);
    assert_eq!(DatasetManagement::deallocate(256).as_bytes()[..5], [0xff, 0, 0, 0, 4]);
    assert_offsets!(nvm::DatasetRange: context @ 0, blocks @ 4, start @ 8);
}

#[test]
fn identify_controller() {
    assert_offsets!(identify::Controller: serial @ 4, model @ 24, firmware @ 64, burst_shift @ 72,
        sharing @ 76, max_transfer_shift @ 77, id @ 78, version @ 80, events @ 92, attributes @ 96,
        kind @ 111, retry_delays @ 128, aborts_less_one @ 258, event_requests_less_one @ 259,
        firmware_slots @ 260, logs @ 261, error_entries_less_one @ 262, keep_alive_step @ 320,
        ana_transition_seconds @ 342, ana_groups @ 348, quiesce_ms @ 386, entry_sizes @ 512,
        max_commands @ 514, max_namespace_id @ 516, commands @ 520, write_cache @ 525, sgl @ 536,
        max_namespaces @ 540, subsystem @ 768, command_capsule_units @ 1792,
        response_capsule_units @ 1796, in_capsule_offset @ 1800, max_descriptors @ 1803,
        association @ 3072);
    assert_offsets!(identify::NvmLimits: write_zeroes_shift @ 1, max_ranges @ 3,
        max_range_blocks @ 4, max_dataset_blocks @ 8);
    assert_bits!(Sharing: with_many_controllers @ 1, with_ana @ 3);
    assert_bits!(ControllerAttributes: with_long_host_id @ 0, with_traffic_keeps_alive @ 6);
    assert_bits!(OptionalCommands: with_compare @ 0, with_dataset_management @ 2,
        with_write_zeroes @ 3);
    assert_bits!(SglSupport: with_keyed @ 2, with_in_capsule @ 20);

    let mut controller = identify::Controller::default();
    controller.set_in_capsule_bytes(4096);
    assert_eq!(
        (controller.command_capsule_units.get(), controller.in_capsule_bytes()),
        (260, 4096)
    );
    assert_eq!([0, 8].map(identify::limit_bytes), [None, Some(1 << 20)]);
}

#[test]
fn identify_namespace() {
    assert_offsets!(identify::Namespace: blocks @ 0, capacity @ 8, used @ 16, features @ 24,
        formats_less_one @ 25, format_in_use @ 26, shared @ 30, deallocation @ 33, bytes @ 48,
        preferred_write_less_one @ 64, preferred_deallocate_less_one @ 68,
        optimal_write_less_one @ 72, ana_group @ 92, attributes @ 99, nguid @ 104, eui64 @ 120,
        formats @ 128);
    assert_offsets!(identify::BlockFormat: metadata_bytes @ 0, block_shift @ 2);
}

#[test]
fn logs() {
    assert_offsets!(log::ErrorEntry: count @ 0, queue_id @ 8, command_id @ 10, status @ 12,
        location @ 14, block @ 16, nsid @ 24);
    assert_offsets!(log::Health: warnings @ 0, kelvin @ 1, spare_percent @ 3,
        least_spare_percent @ 4, used_percent @ 5, power_cycles @ 112, power_on_hours @ 128,
        unsafe_shutdowns @ 144, data_units_read @ 32,
        data_units_written @ 48, reads @ 64, writes @ 80, media_errors @ 160, error_entries @ 176);
    assert_offsets!(log::Firmware: active @ 0, versions @ 8);
    assert_offsets!(log::Effects: admin @ 0, io @ 1024);
    assert_offsets!(discovery::Header: generation @ 0, entries @ 8, format @ 16);
    assert_offsets!(discovery::Entry: transport @ 0, family @ 1, kind @ 2, requirements @ 3,
        port_id @ 4, controller_id @ 6, admin_depth @ 8, service @ 32, subsystem @ 256,
        address @ 512, details @ 768);
}

#[test]
fn transports() {
    assert_offsets!(tcp::Initialize: version @ 8, alignment_less_one @ 10, digests @ 11,
        limit @ 12);
    assert_offsets!(tcp::Transfer: command_id @ 8, tag @ 10, offset @ 12, length @ 16);
    assert_offsets!(tcp::CommandPdu: command @ 8);
    assert_offsets!(tcp::ResponsePdu: completion @ 8);
    assert_offsets!(rdma::Accept: receive_depth @ 2);
    assert_eq!(rdma::Reject::from(rdma::Rejection::READ_DEPTH).as_bytes(), [0, 0, 7, 0]);
}

#[test]
fn reservations() {
    use reservation::{
        Keys, Notification, Registrant, Report, ReportHeader, ReservationType, Reserve,
    };
    let mut reserve = Reserve::new(Reserve::PREEMPT_AND_ABORT, ReservationType(6));
    reserve.flags.set_ignore_key(true);
    reserve.persistence.set_change(true);
    assert_eq!(reserve.as_bytes()[..4], (2u32 | 1 << 3 | 6 << 8 | 2 << 30).to_le_bytes());
    assert_eq!(Report::new(64).as_bytes()[..5], [15, 0, 0, 0, 1]);
    assert_offsets!(Keys: current @ 0, other @ 8);
    assert_offsets!(ReportHeader: generation @ 0, kind @ 4, registrants @ 5, persistent @ 9);
    assert_offsets!(Registrant: controller_id @ 0, holds @ 2, key @ 8, host_id @ 16);
    assert_offsets!(Notification: count @ 0, kind @ 8, remaining @ 9, nsid @ 12);
}

#[test]
fn what_a_shared_namespace_offers() {
    assert_offsets!(identify::Controller: ana_capabilities @ 343, max_ana_group @ 344,
        fused @ 522, compare_and_write_less_one @ 532, copy_formats @ 534);
    assert_offsets!(identify::Namespace: reservations @ 31, compare_and_write_less_one @ 38,
        max_copy_range_blocks @ 74, max_copy_blocks @ 76, copy_ranges_less_one @ 80);
    assert_bits!(OptionalCommands: with_reservations @ 5, with_verify @ 7, with_copy @ 8);
    let copy = nvm::CopyTo::new(5, 256, Control::new().with_force_unit_access(true));
    assert_eq!(copy.as_bytes()[..12], [5, 0, 0, 0, 0, 0, 0, 0, 0xff, 0, 0, 0x40]);
    assert_eq!(nvm::CopyRange::new(7, 3).as_bytes()[8..18], [7, 0, 0, 0, 0, 0, 0, 0, 2, 0]);
}
