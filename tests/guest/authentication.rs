//! Linux's host authenticates to `farblockd`.

use std::fs;

use farblock_nvme::auth::{Group, Hash};
use farblock_tests::data::{Direct, pattern};
use farblock_tests::{HOST, Load, MIB, NQN, OTHER_HOST, Scratch, Serve};
use farblock_tests::{kernel, lab, run, wait_until};

#[test]
#[ignore = "make test-guest"]
fn linux_proves_its_key_with_every_hash_and_group_and_is_told_when_it_is_wrong() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        // nvme-cli makes the keys, with each transformation.
        let keys = [0, 1, 2, 3].map(|hash| {
            let text =
                run(format!("nvme gen-dhchap-key --hmac {hash} --nqn {HOST}")).succeeds().text();
            (scratch.private_file(&hash.to_string(), &text), text.trim().to_owned())
        });
        let cases = Vec::from_iter((0..).zip(Group::ALL.iter().zip(Hash::ALL.iter().cycle())));
        let config = cases.iter().map(|&(index, (group, hash))| {
            format!(
                "[[subsystem]]\nnqn = '{NQN}{index}'\ndhchap_hashes = ['{hash}']\ndhchap_groups = ['{group}']\n\
                 [[subsystem.host]]\nnqn = '{HOST}'\ndhchap_key_file = '{}'\ndhchap_controller_key_file = '{}'\n\
                 [[subsystem.host]]\nnqn = '{OTHER_HOST}'\ndhchap_key_file = '{0}'\n\
                 [[subsystem.namespace]]\nid = 1\nmemory = '8M'\n",
                keys[index % 4].0,
                keys[(index + 1) % 4].0
            )
        });
        let mut target = Serve::config(&String::from_iter(config)).start();
        let addresses = lab::TRANSPORTS.map(lab::address);
        let mutual =
            |own: usize, other: usize| format!("-i 1 -S {} -C {}", keys[own].1, keys[other].1);
        let one_way = |own: usize| format!("-i 1 -S {}", keys[own].1);
        for &(index, (group, hash)) in &cases {
            let (options, how) = match index / 2 {
                1 => (one_way(index % 4), ", authenticated"),
                _ => (mutual(index % 4, (index + 1) % 4), "mutually authenticated"),
            };
            let host = kernel::Host::connect_with(
                &addresses[index % 2],
                &format!("{NQN}{index}"),
                HOST,
                &options,
            );
            let (disk, data) = (Direct::open(&host.disk(1)), pattern(index as u64, MIB));
            disk.write(0, &data);
            disk.assert_holds(0, &data);
            let told = format!("authenticated with hash hmac({hash}) dhgroup {group}");
            assert!(run("dmesg").succeeds().text().contains(&told), "{told}");
            assert!(target.process.log().contains(&format!("{how} with {hash} and {group}")));
        }

        // The last subsystem has the null group, and the keys 1 and 2.
        let nqn = format!("{NQN}5");
        for (address, (host, options, cause)) in addresses.iter().cycle().zip([
            (HOST, String::new(), "has not tried. Give it its key"),
            (HOST, one_way(3), "it has a different key"),
            (HOST, mutual(1, 3), "it does not accept this target's answer"),
            (OTHER_HOST, mutual(1, 2), "Add a dhchap_controller_key_file"),
        ]) {
            kernel::connect_command(address, &nqn, host).args(options.split_whitespace()).fails();
            target.process.wait_for_log(|log| log.contains(cause).then_some(()));
        }

        // Given a new key, Linux proves it on each queue, under load.
        let host = kernel::Host::connect_with(&addresses[0], &nqn, HOST, &mutual(1, 2));
        let (disk, proofs) = (host.disk(1), || {
            run("dmesg").succeeds().text().matches("controller authenticated").count()
        });
        let (load, before) = (Load::start(&disk), proofs());
        target.ask(format!("host add {nqn} {HOST} --dhchap-key-file {}", keys[3].0)).succeeds();
        load.wait_for_progress();
        fs::write(host.device().replace("/dev", "/sys/class/nvme") + "/dhchap_secret", &keys[3].1)
            .unwrap();
        wait_until("Linux to authenticate again", || proofs() > before);
        load.wait_for_progress();
        Direct::open(&disk).assert_holds(0, &load.finish());
        host.assert_undisturbed();
        assert!(!target.process.log().contains("DHHC"));
    });
}
