//! A namespace ID that is given to other data.

use std::fs;

use farblock::blocking::Namespace;
use farblock_nvme::fabrics::Configuration;
use farblock_nvme::log::LogId;
use farblock_tests::data::{Direct, assert_same};
use farblock_tests::raw::{Data, Host, Sharer, command};
use farblock_tests::{MIB, NQN, Scratch, Serve, Target, Transport, kernel, lab, run, wait_until};

const NO_SUCH_NAMESPACE: u16 = 0x400b;

/// Namespace 1 on the file `old`, and namespace 2 on another.
fn serve(scratch: &Scratch) -> Serve {
    Serve::namespace(&format!(
        "path = '{}'\nsize = '1M'\nblock_size = 512\n[[subsystem.namespace]]\nid = 2\n\
         path = '{}'\nsize = '1M'\nblock_size = 512",
        scratch.path("old"),
        scratch.path("other"),
    ))
}

/// Gives ID 1 to a new file while the target runs.
fn replace(target: &Target, path: &str) {
    target.ask(format!("namespace remove {NQN} 1 --force")).succeeds();
    target.ask(format!("namespace add {NQN} {path} --size 1M --block-size 512 --id 1")).succeeds();
}

/// The same while it is stopped.
fn replace_and_restart(target: &mut Target, [old, new]: [&str; 2]) {
    let file = target.config_file();
    let mut text = fs::read_to_string(&file).unwrap().replace(old, new);
    // The file still asks for any free port.
    if let [address] = target.addresses() {
        text = text.replace(
            &format!("{}:0'", address.rsplit_once(':').unwrap().0),
            &format!("{address}'"),
        );
    }
    fs::write(&file, text).unwrap();
    target.restart_as_changed();
}

fn write(host: &mut Sharer) -> u16 {
    host.queue.write(0, &[1; 512]).completion.status().into_bits()
}

fn listed(host: &mut Sharer) -> Vec<u8> {
    let list = host.controller.admin.execute(command(0x06, 0, &[2]), Data::Expect(4096));
    list.into_data().into_iter().step_by(4).take_while(|&id| id != 0).collect()
}

/// What Linux does: it waits for the event, reads the log, and lists the namespaces.
fn scan(host: &mut Sharer) -> Vec<u8> {
    host.controller.admin.execute(command(0x09, 0, &[0x0b, 1 << 8]), Data::None).result();
    assert_eq!(
        host.controller.admin.execute(command(0x0c, 0, &[]), Data::None).result(),
        0x04_0002
    );
    assert_eq!(host.controller.log(LogId(4), 0, 4096).into_data()[..4], [1, 0, 0, 0]);
    listed(host)
}

fn assert_blank(path: &str) {
    assert_same(&fs::read(path).unwrap(), &[0; MIB]);
}

#[test]
fn a_host_reaches_the_new_namespace_only_after_it_has_seen_the_old_one_go() {
    let scratch = Scratch::new();
    let (target, new) = (serve(&scratch).start(), scratch.path("new"));
    let [mut live, lost, mut gone] =
        ["live", "lost", "gone"].map(|it| Sharer::connect(target.tcp(), it));
    gone.controller.configure(Configuration::STANDARD.with_enable(true).with_shutdown(1));
    let late = live.queue.begin_write(&[1; 512]);
    drop(lost);
    replace(&target, &new);

    live.queue.connection.send(&late);
    assert_eq!(live.queue.next_reply().unwrap().code(), 0x0b);
    let mut hosts = [live, Sharer::connect(target.tcp(), "lost")];
    for host in &mut hosts {
        assert_eq!(write(host), NO_SUCH_NAMESPACE);
        assert_eq!([scan(host), listed(host)], [[2], [2]]);
        host.queue = host.controller.queue(2, 16);
        assert_eq!(write(host), NO_SUCH_NAMESPACE);
        host.queue.execute(command(0x08, 2, &[]), Data::None).result();
    }
    assert_blank(&new);
    for host in &mut hosts {
        assert_eq!((scan(host), write(host)), (vec![1, 2], 0));
    }
    for name in ["live", "lost", "gone", "stranger"] {
        assert_eq!(write(&mut Sharer::connect(target.tcp(), name)), 0, "{name}");
    }
}

#[test]
fn a_restart_forgets_neither_who_knew_the_old_namespace_nor_who_knows_the_new() {
    let scratch = Scratch::new();
    let (mut target, new) = (serve(&scratch).start(), scratch.path("new"));
    let _before = ["early", "late"].map(|name| Sharer::connect(target.tcp(), name));
    target.stop();
    replace_and_restart(&mut target, [&scratch.path("old"), &new]);
    let mut early = Sharer::connect(target.tcp(), "early");
    assert_eq!(write(&mut early), NO_SUCH_NAMESPACE);
    assert_blank(&new);
    assert_eq!([scan(&mut early), scan(&mut early)], [vec![2], vec![1, 2]]);

    // A controller that asks before it opens an I/O queue resends nothing, and vouches for no other.
    let mut careful = Host::named(target.tcp(), "late").connect();
    careful.admin.execute(command(0x06, 1, &[3]), Data::Expect(4096)).result();
    careful.queue(1, 16).read(0, 512).result();
    careful.configure(Configuration::STANDARD.with_enable(true).with_shutdown(1));
    target.stop();
    target.restart_as_changed();
    let codes = ["early", "late"].map(|name| write(&mut Sharer::connect(target.tcp(), name)));
    assert_eq!(codes, [0, NO_SUCH_NAMESPACE]);
}

#[test]
fn a_host_that_checks_identifiers_gets_the_new_namespace_only_on_a_new_controller() {
    let scratch = Scratch::new();
    let (target, new) = (serve(&scratch).start(), scratch.path("new"));
    let connect = || Namespace::connect(&target.namespace(Transport::Tcp)).unwrap();
    let old = connect();
    let (other, first) = (old.sibling(2).unwrap(), target.controllers()[0]["id"].clone());
    old.write_at(0, &[1; 512]).unwrap();
    replace(&target, &new);
    wait_until("a new controller", || {
        assert!(old.write_at(0, &[1; 512]).is_err());
        other.write_at(0, &[2; 512]).unwrap();
        target.controllers().iter().any(|it| it["id"] != first && it["io_queues"] != 0)
    });
    assert!(old.write_at(0, &[1; 512]).is_err());
    assert_blank(&new);
    connect().write_at(0, &[3; 512]).unwrap();
    assert_eq!(fs::read(&new).unwrap()[..512], [3; 512]);
}

#[test]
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
