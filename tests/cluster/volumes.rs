//! PostgreSQL on a volume that is snapshotted under load, and its backups in Ceph.

use farblock_tests::{Ceph, lab, sh};

use crate::machine::{Machine, on_both};
use crate::network::Network;

const HOST1: &str = "nqn.2026-12.org.example:host1";
const HOST2: &str = "nqn.2026-12.org.example:host2";

/// TPC-B adds each transaction's amount to all four tables, so their sums agree in any consistent state.
const SUMS: &str = "select (select sum(abalance) from pgbench_accounts), \
    (select sum(tbalance) from pgbench_tellers), (select sum(bbalance) from pgbench_branches), \
    (select sum(delta) from pgbench_history)";

const COUNT: &str = "pg psql -At -c 'select count(*) from pgbench_history'";

#[test]
#[ignore = "make test-cluster runs it"]
fn a_database_recovers_from_a_clone_on_lvm() {
    check(
        "volumes-lvm",
        "mkdir -p /etc/lvm /run/lock; modprobe dm-thin-pool
         echo 'activation { udev_sync = 0 udev_rules = 0 monitoring = 0 }' >/etc/lvm/lvmlocal.conf
         vgcreate vg /dev/nvme0n1
         lvcreate --type thin-pool -n thin -L 900m vg
         farblockd pool add fast --lvm vg/thin",
    );
}

#[test]
#[ignore = "make test-cluster runs it"]
fn a_database_recovers_from_a_clone_on_xfs() {
    check(
        "volumes-xfs",
        "mkfs.xfs -q /dev/nvme0n1; mount /dev/nvme0n1 /mnt; farblockd pool add fast --directory /mnt",
    );
}

fn check(test: &str, make_pool: &str) {
    let (network, postgres) =
        (Network::new("192.0.2"), lab::unpack(&["postgresql-15", "postgresql-client-15"]));
    let machine = |name, number| Machine::new(test, name, number, &[&network]);
    let (mut node, mut hosts) = (machine("node1", 1), [machine("host1", 2), machine("host2", 3)]);
    node.sh(format!(
        "printf '[[listener]]\\naddress = \"rdma://192.0.2.1\"\\n' >/run/farblockd.toml
         launch farblockd serve --config /run/farblockd.toml
         until grep -qs listening $LAB_OUT/farblockd.log; do sleep 0.2; done
         {make_pool}
         farblockd volume create db --size 192M --allow-host {HOST1}"
    ));
    on_both(
        &mut hosts,
        &format!(
            r#"mkdir /run/pg /data; mount --bind {} /run/pg
            cat >/usr/bin/pg <<'END'
#!/bin/sh
export PATH=/run/pg/usr/lib/postgresql/15/bin:$PATH LD_LIBRARY_PATH=/run/pg/usr/lib/x86_64-linux-gnu
export PGDATA=/data/pg PGHOST=/dev/shm PGDATABASE=postgres PGCTLTIMEOUT=170
cd /; exec setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"
END
            chmod +x /usr/bin/pg"#,
            postgres.display()
        ),
    );
    let start = "pg pg_ctl start -l /dev/shm/log -o '-k /dev/shm -h \"\" -c jit=off' >/dev/null";
    hosts[0].sh("nvme connect-all -t rdma -a 192.0.2.1 -s 4420
         until test -b /dev/nvme[1-9]n1; do sleep 0.1; done
         mkfs.ext4 -q /dev/nvme[1-9]n1; mount /dev/nvme[1-9]n1 /data
         install -d -o nobody -m 700 /data/pg");
    hosts[0].sh("pg initdb --no-sync --data-checksums --wal-segsize=1 --locale=C; sync");
    hosts[0].sh(format!("{start}; pg pgbench --initialize --quiet"));
    node.sh(
        "farblockd snapshot create db loaded; farblockd volume export db@loaded $LAB_OUT/1.diff",
    );

    let wait_for_more = |host: &mut Machine, count: u64| {
        let script = format!("until (( $({COUNT}) > {count} + 100 )); do sleep 1; done; {COUNT}");
        host.sh(script).parse::<u64>().unwrap()
    };
    hosts[0].sh("launch pg pgbench --no-vacuum --client 4 --time 3000");
    let before = wait_for_more(&mut hosts[0], 0);
    node.sh("farblockd snapshot create db monday");
    let after: u64 = hosts[0].sh(COUNT).parse().unwrap();
    wait_for_more(&mut hosts[0], after);
    node.sh("farblockd snapshot create db tuesday");
    hosts[0].sh("kill $(</run/launched-pg); pg pg_ctl stop");
    let complaints =
        hosts[0].sh("cat $LAB_OUT/pg.log; dmesg | grep -iE 'I/O error|reconnect' || true");
    assert!(
        !complaints.to_lowercase().contains("error") && !complaints.contains("econnect"),
        "{complaints}"
    );

    node.sh(format!("farblockd volume create test --from db@monday --allow-host {HOST2}"));
    hosts[1].sh(format!(
        "ln -s $(farblock connect rdma://192.0.2.1/test 2>$LAB_OUT/farblock.log) /dev/test
         mount /dev/test /data; rm /data/pg/postmaster.pid; {start}
         grep -q 'automatic recovery' /dev/shm/log"
    ));
    let recovered: u64 = hosts[1].sh(COUNT).parse().unwrap();
    assert!(
        (before..=after).contains(&recovered),
        "{recovered} transactions, not {before} to {after}"
    );
    let sums = hosts[1].sh(format!("pg psql -At -c '{SUMS}'"));
    assert!(
        Vec::from_iter(sums.split('|')).windows(2).filter(|it| it[0] == it[1]).count() == 3,
        "{sums}"
    );
    hosts[1].sh(
        "pg pg_amcheck --install-missing --heapallindexed --relation 'pgbench*'; pg pg_ctl stop",
    );
    hosts[1].sh("pg pg_checksums --check; umount /data; e2fsck -fn /dev/test");
    println!("{test}: the clone has {recovered} transactions, of {before} to {after}");
    drop(hosts);

    node.sh("farblockd volume export db@monday --since loaded >$LAB_OUT/2.diff
         farblockd volume export db@tuesday --since monday >$LAB_OUT/3.diff");
    node.sh("for link in 1 2 3; do farblockd volume import restored $LAB_OUT/$link.diff; done");
    let digests = node.sh(format!(
        "farblockd volume allow db@tuesday {HOST2} >/dev/null
         for name in db@tuesday restored; do
           head -c 192M $(farblockd volume show $name | sed -n 's/^path *//p') | md5sum
         done"
    ));
    let (ceph, folder) = (Ceph::start(), node.folder().display().to_string());
    ceph.run("rbd create db --size 1M").succeeds();
    for link in 1..=3 {
        ceph.run(format!("rbd import-diff {folder}/{link}.diff db")).succeeds();
    }
    ceph.run(format!("rbd export db@tuesday {folder}/image")).succeeds();
    let in_ceph = sh(format!("md5sum <{folder}/image; rm {folder}/image")).text();
    assert_eq!(Vec::from_iter(digests.lines()), [&in_ceph; 2]);

    // And back again, as when a volume moves here from Ceph.
    ceph.run(format!("rbd export-diff db@tuesday {folder}/4.diff")).succeeds();
    let returned = node.sh(
        "farblockd volume import back $LAB_OUT/4.diff --no-checksum >/dev/null; rm $LAB_OUT/*.diff
         head -c 192M $(farblockd volume show back | sed -n 's/^path *//p') | md5sum",
    );
    assert_eq!(returned, in_ceph);
}
