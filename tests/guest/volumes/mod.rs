//! Volumes on LVM thin, XFS and btrfs, used by Linux's host.

mod backups;
mod pools;
mod snapshots;
mod space;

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
on_pools!(backups::a_chain_of_backups_restores_the_same_bytes: lvm = Lvm, xfs = Xfs, btrfs = Btrfs);
on_pools!(space::a_full_pool_loses_nothing_and_shows_no_earlier_tenant: lvm = Lvm, xfs = Xfs);
on_pools!(space::the_nodes_lvm_never_activates_a_tenants_group: lvm = Lvm);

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
