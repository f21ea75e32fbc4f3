//! Two hosts with one cluster file system on one namespace.

use crate::machine::{Machine, on_both};
use crate::network::Network;
use crate::pair::NQN;

const FILES: usize = 40;

#[test]
#[ignore = "make test-cluster runs it"]
fn two_hosts_share_ocfs2() {
    let network = Network::new("192.0.2");
    let machine = |name, number| Machine::new("ocfs2", name, number, &[&network]);
    let (mut target, mut hosts) =
        (machine("target", 1), [machine("host1", 2), machine("host2", 3)]);
    target.sh(format!(
        "launch farblockd serve /dev/nvme0n1 --nqn {NQN} --allow-any-host --listen rdma://192.0.2.1
         until grep -qs listening $LAB_OUT/farblockd.log; do sleep 0.2; done"
    ));
    hosts[0].sh(format!(
        "nvme connect -t rdma -a 192.0.2.1 -n {NQN}
         until test -b /dev/nvme1n1; do sleep 0.1; done
         ln -s nvme1n1 /dev/shared
         mkfs.ocfs2 --quiet --node-slots 2 --journal-options size=8M -b 4K /dev/shared 65536"
    ));
    hosts[1].sh(
        "ln -s $(farblock connect rdma://192.0.2.1 --shared 2>$LAB_OUT/farblock.log) /dev/shared",
    );
    on_both(
        &mut hosts,
        "modprobe -a ocfs2 ocfs2_stack_o2cb ocfs2_dlmfs
         mkdir -p /dlm /shared
         mount -t ocfs2_dlmfs dlmfs /dlm
         rm -f /etc/ocfs2/cluster.conf
         o2cb add-cluster lab
         o2cb add-node --ip 192.0.2.2 lab host1
         o2cb add-node --ip 192.0.2.3 lab host2
         o2cb register-cluster lab
         mount -t ocfs2 /dev/shared /shared",
    );

    // Of two nodes that create one name at the same moment, OCFS2 fails one, even without O_EXCL.
    hosts[0].sh("touch /shared/lock");

    // Neither starts a file until the other has started its last, so they write at the same time.
    // OCFS2 appends at the size that its node last saw, so the shared file is locked and looked at.
    let load = format!(
        "cd /shared; me=$(</proc/sys/kernel/hostname); other=host$((3 - ${{me#host}}))
         for file in {{1..{FILES}}}; do
           head -c $((file * 9001)) /dev/urandom | tee /run/$me-$file >$me-$file
           flock lock sh -c \"test -e journal; echo $me-$file >>journal\"
           until test -e $other-$file; do sleep 0.05; done
         done
         cd /run; md5sum $me-*"
    );
    let written = on_both(&mut hosts, &load);
    assert!(written.iter().all(|sums| sums.lines().count() == FILES), "{written:?}");
    let all = written.join("\n");
    assert_eq!(on_both(&mut hosts, "cd /shared; md5sum host1-* host2-*"), [&*all; 2]);
    let names = Vec::from_iter(all.lines().map(|line| line.rsplit(' ').next().unwrap()));
    assert_eq!(on_both(&mut hosts, "sort /shared/journal"), [&*names.join("\n"); 2]);

    on_both(&mut hosts, "umount /shared");
    let verdict = hosts[1].sh("fsck.ocfs2 -fn /dev/shared");
    // With -n it answers its own questions, and goes on.
    assert!(verdict.contains("All passes succeeded") && !verdict.contains("? n"), "{verdict}");
}
