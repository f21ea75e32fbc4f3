# /etc/drbd.d/db.res on both nodes, for the DRBD 8.4 that is in Linux.

resource db {
    # The namespace's data.
    volume 0 {
        device minor 0;
        disk /dev/storage/db;
        meta-disk internal;
        disk { size 512M; }   # as in farblockd.toml. The disk needs room for the metadata too.
    }
    # Its reservations. Both volumes are in one resource, so they replicate and fail over together.
    volume 1 {
        device minor 1;
        disk /dev/storage/db-reservations;
        meta-disk internal;
    }

    net {
        # A write is acknowledged only once both nodes have it.
        protocol C;
        # DRBD gives up a silent link after about 5 s. The two timeouts are in tenths of a second.
        ping-int 3;
        ping-timeout 20;
        timeout 25;
        connect-int 3;
    }

    disk {
        # A primary that loses its peer holds all I/O until Pacemaker has barred or reset the peer.
        fencing resource-and-stonith;
        # While hosts do I/O, a resync slows to c-min-rate. At DRBD's default, 250K, a TiB takes 50 days.
        # Set c-max-rate to the speed of the link or the drives, and c-min-rate to about a third of it.
        c-min-rate 20M;
        c-max-rate 100M;
        c-fill-target 1M;
    }

    handlers {
        # At either timeout the handler gives up waiting, and lets I/O go on. By then a node that has
        # lost the cluster must have been reset, so keep both well above stonith-watchdog-timeout.
        fence-peer "/usr/lib/drbd/crm-fence-peer.sh --timeout 120 --dc-timeout 120";
        # Unlike after-resync-target, this handler waits for both volumes.
        unfence-peer "/usr/lib/drbd/crm-unfence-peer.sh";
    }

    on node1 { address 198.51.100.1:7788; }
    on node2 { address 198.51.100.2:7788; }
}
