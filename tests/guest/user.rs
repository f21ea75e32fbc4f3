//! `farblockd` after it has dropped root.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use farblock_tests::data::{Direct, pattern};
use farblock_tests::{HOST, MIB, NQN, OTHER_HOST, Serve, kernel, lab, run, sh};

#[test]
#[ignore = "make test-guest"]
fn it_serves_and_reloads_as_another_user_and_says_what_it_no_longer_can() {
    lab::in_guest(|| {
        let config = |user: &str, path: &str| {
            Serve::config(&format!(
                "user = '{user}'\n[[subsystem]]\nnqn = '{NQN}'\n[[subsystem.host]]\nnqn = '{HOST}'\n\
                 [[subsystem.namespace]]\nid = 1\npath = '{path}'\nwrite_cache = 'back'"
            ))
        };
        config("no such", lab::DRIVE).refused().says(&["there is no user"]);
        config("nobody", "/dev/ng0n1").refused().says(&["passthrough", "block device"]);
        // As udev's rules for RDMA have it.
        sh("chmod 666 /dev/infiniband/*");
        let mut target = config("nobody", lab::DRIVE).start();
        assert!(target.process.log().contains("no namespace or subsystem can be added"));
        for (seed, transport) in (1..).zip(lab::TRANSPORTS) {
            let host = kernel::Host::connect(target.address(transport));
            let (path, data) = (host.disk(1), pattern(seed, MIB));
            run(format!("blkdiscard -f -l 8M {path}")).succeeds();
            Direct::open(&path).write(0, &data);
            Direct::open(&path).assert_holds(0, &data);
        }
        for task in fs::read_dir(format!("/proc/{}/task", target.process.id())).unwrap() {
            // One of the ring's helpers may have ended meanwhile.
            let Ok(status) = fs::read_to_string(task.unwrap().path().join("status")) else {
                continue;
            };
            for line in [
                "Uid:\t65534\t65534\t65534\t65534",
                "Gid:\t65534\t65534\t65534\t65534",
                "CapPrm:\t0000000000000000",
            ] {
                assert!(status.contains(line), "{status}");
            }
        }

        let file = target.config_file();
        fs::set_permissions(file.rsplit_once('/').unwrap().0, PermissionsExt::from_mode(0o755))
            .unwrap();
        target
            .ask(format!("namespace add {NQN} --memory 1M"))
            .fails()
            .says(&["dropped root", "restart"]);
        target.ask(format!("host add {NQN} {OTHER_HOST}")).fails().says(&["edit it yourself"]);
        fs::write(&file, fs::read_to_string(&file).unwrap().replace(HOST, OTHER_HOST)).unwrap();
        target.ask("reload").succeeds();
        kernel::connect_command(target.tcp(), NQN, HOST).fails();
        drop(kernel::Host::connect_with(target.tcp(), NQN, OTHER_HOST, ""));
        target.stop();
        target.restart();
        assert_eq!(target.status()["subsystems"][0]["namespaces"][0]["active"], true);
        Direct::open(lab::DRIVE).assert_holds(0, &pattern(2, MIB));
    });
}
