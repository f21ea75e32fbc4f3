//! A missing drive or damaged state takes only its own namespace offline, until it is mended.

use std::fs;

use farblock_tests::{Scratch, Serve, device, kernel, lab, run, sh};

#[test]
#[ignore = "make test-guest"]
fn a_late_drive_is_flushed_and_its_file_system_on_a_linux_host_goes_on() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let (link, folder) = (scratch.path("drive"), scratch.folder("mounted"));
        sh(format!("ln -s {} {link}", lab::DRIVE));
        let other = "[[subsystem.namespace]]\nid = 2\nmemory = '1M'\n\
                     uuid = '5e1f0c52-7b0d-4c55-9d53-0a6f3c1b2d41'";
        let mut target = Serve::namespace(&format!("path = '{link}'\n{other}")).start();
        let host = kernel::Host::connect(target.tcp());
        let (disk, neighbour) = (host.disk(1), host.disk(2));
        sh(format!("mkfs.ext4 -q {disk} 16M; mount {disk} {folder}"));

        target.stop();
        fs::remove_file(&link).unwrap();
        target.restart();
        let mut write =
            run(format!("dd if=/dev/zero of={folder}/a bs=4k count=1 conv=fsync")).spawn();
        sh(format!("dd if={neighbour} of=/dev/null bs=4k count=1 iflag=direct"));
        host.wait_until_live();
        assert!(write.is_running(), "the write did not wait");
        sh(format!("ln -s {} {link}", lab::DRIVE));
        write.wait().exited(0);
        sh(format!("umount {folder}"));
        drop(host);

        target.kill();
        let flushes = device::counters(lab::DRIVE).flushes;
        target.restart();
        assert_eq!(device::counters(lab::DRIVE).flushes, flushes + 1);
    });
}
