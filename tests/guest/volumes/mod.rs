//! Volumes on LVM thin, XFS and btrfs, used by Linux's host.

mod backups;
mod pools;
mod snapshots;
mod space;

use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::volumes::{create, read, write};
use farblock_tests::kernel::Host;
use farblock_tests::{HOST, Transport, lab};
use serde_json::Value;

use self::pools::Kind;

/// Declares a module of tests that run `case` on each of these kinds of pool.
macro_rules! on_pools {
    ($module:ident::$case:ident: $($test:ident = $kind:ident),*) => {
        mod $case {$(
            #[test]
            #[ignore = "make test-guest"]
            fn $test() {
                farblock_tests::lab::in_guest(|| super::$module::$case(super::Kind::$kind));
            }
        )*}
    };
}

on_pools!(snapshots::snapshots_under_load_are_of_one_instant: lvm = Lvm, xfs = Xfs, btrfs = Btrfs);
on_pools!(snapshots::a_kill_at_any_step_leaves_no_part_of_a_change: lvm = Lvm, xfs = Xfs);
on_pools!(snapshots::a_snapshot_that_is_truncated_or_old_never_passes_for_a_good_one: xfs = Xfs);
on_pools!(snapshots::a_block_device_is_made_recovered_and_removed_by_a_volumes_name: xfs = Xfs);
on_pools!(backups::zeroes_of_any_size_replace_the_base: lvm = Lvm);
on_pools!(backups::a_chain_of_backups_restores_the_same_bytes: lvm = Lvm, xfs = Xfs, btrfs = Btrfs);
on_pools!(space::a_full_pool_loses_nothing_and_shows_no_earlier_tenant: lvm = Lvm, xfs = Xfs);
on_pools!(space::the_nodes_lvm_never_activates_a_tenants_group: lvm = Lvm);

/// In the first tier, so that `make test-kernels` runs it: newer kernels ask for larger writes to
/// a file on XFS once it shares blocks.
#[test]
fn a_volume_of_small_blocks_and_its_clone_are_served_after_a_snapshot() {
    lab::in_guest(|| {
        let (mut target, data) = (Kind::Xfs.make(128).start(), pattern(1, 1024));
        assert_eq!(create(&target, "db --size 64K")["block_size"], 512);
        write(&target, "db", 0, &data[..512]);
        target.ask("snapshot create db monday").succeeds();
        target.stop();
        target.restart();
        create(&target, "test --from db@monday");
        for name in ["db", "test"] {
            write(&target, name, 512, &data[512..]);
            assert_same(&read(&target, name)[..1024], &data);
        }
    });
}

/// Connects Linux's host to a volume over RDMA, and gives the volume's disk too.
fn attach(volume: &Value) -> (Host, String) {
    let host = Host::connect_with(
        &lab::address(Transport::Rdma),
        volume["nqn"].as_str().unwrap(),
        HOST,
        "",
    );
    let disk = host.disk(volume["nsid"].as_u64().unwrap() as u32);
    (host, disk)
}
