//! A namespace ID that is given to other data.

use std::fs;

use farblock_tests::data::Direct;
use farblock_tests::fixtures::reused_ids::{assert_blank, replace, replace_and_restart, serve};
use farblock_tests::{Scratch, Target, kernel, lab, run, wait_until};

#[test]
#[ignore = "make test-guest"]
fn linux_fails_what_it_had_for_the_old_namespace_and_finds_the_new_on_every_path() {
    lab::in_guest(|| {
        let scratch = Scratch::new();
        let mut target = serve(&scratch).start();
        let paths = lab::TRANSPORTS.map(|it| kernel::Host::connect(target.address(it)));
        let other = Direct::open(&paths[0].disk(2));
        let [second, third] = ["second", "third"].map(|name| scratch.path(name));
        // The disk of namespace 1, once both paths have the one that is served.
        let current = |target: &Target| {
            let status = target.status();
            let namespaces = status["subsystems"][0]["namespaces"].as_array().unwrap();
            let uuid = &namespaces.iter().find(|it| it["id"] == 1).unwrap()["uuid"];
            for path in &paths {
                let pattern = format!(
                    "cat /sys/class/{}/nvme*n*/uuid",
                    path.device().replace("/dev", "nvme")
                );
                let has_it =
                    || run("sh -c").arg(&pattern).output().text().contains(uuid.as_str().unwrap());
                wait_until("the path to have the namespace", has_it);
            }
            Direct::open(&paths[0].disk(1))
        };

        let old = current(&target);
        std::thread::scope(|scope| {
            scope.spawn(|| while old.try_write(0, &[1; 4096]).is_ok() {});
            replace(&target, &second);
        });
        let old = (current(&target), old).0;
        assert_blank(&second);
        other.write(0, &[2; 4096]);
        paths.iter().for_each(kernel::Host::assert_undisturbed);

        // A restart alone takes nothing from it.
        target.stop();
        target.restart_as_changed();
        old.write(0, &[3; 4096]);
        paths.iter().for_each(kernel::Host::wait_until_live);
        target.stop();
        std::thread::scope(|scope| {
            let queued =
                [&old, &other].map(|disk| scope.spawn(|| disk.try_write(0, &[4; 4096]).is_ok()));
            replace_and_restart(&mut target, [&second, &third]);
            assert_eq!(queued.map(|it| it.join().unwrap()), [false, true]);
        });
        let new = current(&target);
        assert_blank(&third);
        new.write(0, &[5; 4096]);
        assert_eq!(fs::read(&third).unwrap()[..4096], [5; 4096]);
    });
}
