//! TLS between `farblock` and `farblockd`. The guest's tests hold each against Linux.

use std::collections::VecDeque;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use farblock::blocking::Namespace;
use farblock::polled::Subsystem;
use farblock::{DhchapKey, TlsKey};
use farblock_fabric::host::{Connection, HostEvent, QueueSpec};
use farblock_fabric::io::{Event, Io};
use farblock_fabric::{Address, PoolSize, Purpose, Reactor, ReadBuffer, Role, Timestamp, key_file};
use farblock_nvme::Status;
use farblock_nvme::auth::{Keys, Names};
use farblock_nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, Connected, FabricsType};
use farblock_nvme::tls::{self, Form, Psk};
use farblock_tests::Transport::Tcp;
use farblock_tests::data::assert_same;
use farblock_tests::fixtures::tls::{key, options, serve};
use farblock_tests::{DEADLINE, HOST, Load, MIB, Mount, NQN, OTHER_HOST, Scratch, Serve, Target};
use farblock_tests::{farblock, farblock_as, raw, wait_for, wait_until};
use zerocopy::IntoBytes;

use crate::authentication::{enable, exchange, prove_by};
use crate::referrals::has_fuse;

/// A scratch folder with a drive, and a key of each kind.
fn site() -> (Scratch, [String; 3]) {
    let scratch = Scratch::new();
    let drive = scratch.file("drive", vec![0; Load::BYTES]);
    let (tls, dhchap) = (scratch.path("tls"), scratch.path("dhchap"));
    key(format!("generate --tls {tls}"));
    key(format!("generate {dhchap}"));
    (scratch, [drive, tls, dhchap])
}

fn with_tls(serve: Serve) -> Target {
    serve.listener_keys("tls = true").start()
}

fn logs(target: &mut Target, words: &str) {
    target.process.wait_for_log(|log| log.contains(words).then_some(()));
}

/// Adds a listener without TLS.
fn plain_listener(target: &Target) -> String {
    let ip = target.tcp().rsplit_once(':').unwrap().0;
    target.ask(format!("listener add {ip}:4420")).succeeds();
    format!("{ip}:4420")
}

/// Changes the keys of both ends under load, with a reconnection after each step.
fn rotate(setting: &str, has_tls: bool, is_host_first: bool) {
    let (scratch, [drive, tls, dhchap]) = site();
    let own = if setting == "tls_key_file" { tls } else { dhchap };
    let (theirs, newer) = (scratch.path("theirs"), scratch.path("newer"));
    let copy = |from: &str, to: &str| {
        fs::copy(from, scratch.path("draft")).unwrap();
        fs::rename(scratch.path("draft"), to).unwrap();
    };
    [&theirs, &newer].into_iter().for_each(|file| copy(&own, file));
    let serve = serve(&drive, &format!("{setting} = '{theirs}'"));
    let mut target = if has_tls { with_tls(serve) } else { serve.start() };
    let options = match setting {
        "tls_key_file" => options().tls_key(TlsKey::from_file(&own).unwrap()),
        _ => options().dhchap_key(DhchapKey::from_file(&own).unwrap()),
    };
    let paths = [target.namespace(Tcp).parse().unwrap()];
    let disk = Arc::new(Namespace::connect_with(&paths, &options).unwrap());
    let load = Load::on(&disk);
    let files = if is_host_first { [&own, &theirs] } else { [&theirs, &own] };
    for step in ["rotate", "retire"] {
        key(format!("{step} {newer}"));
        for file in files {
            copy(&newer, file);
            target.ask("reload").succeeds();
            load.wait_for_progress();
            target.ask(format!("host disconnect {NQN} {HOST}")).succeeds();
            load.wait_for_progress();
        }
    }
    target.kill();
    target.restart();
    load.wait_for_progress();
    assert_eq!(disk.paths()[0].is_encrypted, has_tls);
    assert_same(&load.finish(), &fs::read(drive).unwrap());
}

#[test]
fn a_tls_key_rotates_under_load_whichever_end_is_first() {
    [true, false].into_iter().for_each(|is_host_first| rotate("tls_key_file", true, is_host_first));
}

#[test]
fn a_dhchap_key_rotates_under_load_with_and_without_secure_concatenation() {
    for (has_tls, is_host_first) in [(true, true), (true, false), (false, true), (false, false)] {
        rotate("dhchap_key_file", has_tls, is_host_first);
    }
}

#[test]
fn each_mismatch_names_its_cause_at_both_ends_and_no_key_is_shown() {
    let (scratch, [drive, tls, dhchap]) = site();
    let mut target = with_tls(serve(&drive, &format!("tls_key_file = '{tls}'")));
    let (other, long) = (scratch.path("other"), scratch.path("long"));
    key(format!("generate --tls {other}"));
    key(format!("generate --tls --hash sha384 {long}"));
    let (secure, plain) = (target.tcp().to_owned(), plain_listener(&target));
    let with = |file: &str| format!("--tls-key-file {file}");
    for (host, address, flags, told, logged) in [
        (HOST, &secure, with(&other), "a different TLS key", "not the one in its tls_key_file"),
        (HOST, &secure, with(&long), "the hash of this host's key", "has the hash sha384"),
        (OTHER_HOST, &secure, with(&tls), "no TLS key for this host's identity", "no TLS key for"),
        (HOST, &secure, String::new(), "demands TLS", "it has begun in plain text"),
        (
            HOST,
            &secure,
            format!("--dhchap-key-file {dhchap} --concat"),
            "demands TLS",
            "Give it its TLS key",
        ),
        (HOST, &plain, with(&tls), "does not speak TLS", "does not have `tls = true`"),
        (HOST, &plain, String::new(), "demands TLS", "it has only a TLS key"),
        (HOST, &plain, with(&tls) + " --allow-plain-text", "demands TLS", "it has only a TLS key"),
    ] {
        farblock_as(host, format!("info {address}/{NQN}/1 {flags}")).fails().says(&[told]);
        logs(&mut target, logged);
    }
    farblock(format!("info rdma://127.0.0.1/{NQN}/1 {}", with(&tls)))
        .fails()
        .says(&["RDMA has no TLS"]);
    farblock(format!("info {secure}/{NQN} {}", with(&dhchap))).fails().says(&["generate --tls"]);
    let text = fs::read_to_string(&tls).unwrap();
    let echoed = farblock(format!("info {secure} {}", with(&text))).output().exited(2).stderr;
    assert!(!(target.process.log() + &echoed).contains(&text[16..30]));
}

#[test]
fn discovery_and_short_names_work_over_tls_and_lead_only_to_listeners_that_the_host_can_use() {
    let (_scratch, [drive, tls, dhchap]) = site();
    for (setting, flags, count) in [
        (format!("tls_key_file = '{tls}'"), format!("--tls-key-file {tls}"), 1),
        (
            format!("dhchap_key_file = '{dhchap}'"),
            format!("--dhchap-key-file {dhchap} --concat"),
            2,
        ),
    ] {
        let target = with_tls(serve(&drive, &setting));
        let (secure, plain) = (target.tcp(), plain_listener(&target));
        for line in [format!("{secure} {flags}"), plain.clone()] {
            let log = farblock(format!("discover {line} --json")).succeeds().json();
            let entries = log["entries"].as_array().unwrap();
            assert_eq!(entries.len(), count);
            assert!(entries.iter().all(|it| it["requires_tls"] == (it["address"] == secure)));
        }
        let name = NQN.rsplit_once(':').unwrap().1;
        let shown = farblock(format!("info {secure}/{name} {flags} --all-paths")).succeeds().text();
        assert!(shown.contains("with TLS") && !shown.contains(&plain), "{shown}");
        farblock(format!("doctor {secure} {flags}")).succeeds();
    }
}

#[test]
fn plain_text_is_used_only_when_the_host_is_told_to() {
    let (_scratch, [drive, tls, dhchap]) = site();
    let target = serve(&drive, &format!("dhchap_key_file = '{dhchap}'")).start();
    for flag in [format!("--tls-key-file {tls}"), "--concat".into()] {
        let line = format!("info {} --dhchap-key-file {dhchap} {flag}", target.namespace(Tcp));
        farblock(&line).fails().says(&["TLS"]);
        assert!(!farblock(line + " --allow-plain-text").succeeds().text().contains("with TLS"));
    }
}

/// The status of a Connect with these names, over TLS with `psk`.
fn connect(address: &str, psk: &Psk, Names { host, subsystem }: &Names) -> Status {
    let size = PoolSize { transfer_bytes: 2 * MIB, capsule_bytes: MIB };
    let io = &mut Reactor::new(Role::Host, size, size).unwrap();
    let (digests, options) = Default::default();
    let spec = QueueSpec {
        queue_id: 0,
        controller_id: 0,
        depth: 32,
        in_capsule_bytes: 0,
        digests,
        options,
    };
    let to = address.parse::<Address>().unwrap().resolve().unwrap()[0];
    let mut connection = Connection::connect(io, to, spec, Some(psk), 0).unwrap();
    let (mut buffer, mut events) = (ReadBuffer::default(), VecDeque::new());
    wait_for("the answer to Connect", || {
        io.poll(Timestamp::default());
        while let Some(Event::Connection(_, event)) = io.event() {
            connection.handle(io, event, &mut events);
        }
        connection.poll(io, &mut buffer, &mut events);
        match events.pop_front()? {
            HostEvent::Completed(_, completion, _) => return Some(completion.status().kind()),
            event => assert!(matches!(event, HostEvent::Ready), "{event:?}"),
        }
        let mut data = io.allocate(Purpose::Capsule, size_of::<ConnectData>()).unwrap();
        data.copy_from_slice(ConnectData::new(host, [1; 16], subsystem, ANY_CONTROLLER).as_bytes());
        let mut arguments = Connect::default();
        arguments.depth_less_one = 31.into();
        connection.submit(
            io,
            0,
            FabricsType::CONNECT.command(arguments),
            Some(data),
            Timestamp::NEVER,
        );
        None
    })
}

#[test]
fn every_form_of_a_key_lets_in_only_the_host_and_the_subsystem_of_its_identity() {
    let (scratch, [drive, file, _]) = site();
    let other = scratch.path("other");
    key(format!("generate --tls {other}"));
    let hosts = format!(
        "tls_key_file = '{file}'\n[[subsystem.host]]\nnqn = '{OTHER_HOST}'\ntls_key_file = '{other}'"
    );
    let target = with_tls(serve(&drive, &hosts));
    let key = key_file::read::<tls::TlsKey>(file.as_ref()).unwrap().keys.current;
    let names = |host: &str, subsystem: &str| Names {
        host: host.parse().unwrap(),
        subsystem: subsystem.parse().unwrap(),
    };
    for form in Form::ALL {
        let psk = key.psk(&names(HOST, NQN), form).unwrap();
        assert_eq!(connect(target.tcp(), &psk, &names(HOST, NQN)), Status::SUCCESS);
        assert_eq!(
            connect(target.tcp(), &psk, &names(OTHER_HOST, NQN)),
            Status::CONNECT_INVALID_HOST
        );
        let psk = key.psk(&names(HOST, "another"), form).unwrap();
        assert_eq!(connect(target.tcp(), &psk, &names(HOST, NQN)), Status::CONNECT_INVALID_HOST);
    }
}

#[test]
fn handshakes_that_stall_or_never_end_are_dropped_and_hold_up_no_host() {
    let (_scratch, [drive, tls, _]) = site();
    let mut target = with_tls(Serve::config(&format!(
        "host_timeout = '5s'\n[[subsystem]]\nnqn = '{NQN}'\n[[subsystem.namespace]]\nid = 1\n\
         path = '{drive}'\n[[subsystem.host]]\nnqn = '{HOST}'\ntls_key_file = '{tls}'"
    )));
    let start = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(target.tcp().trim_start_matches("tcp://")).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        _ = stream.write_all(bytes);
        stream
    };
    let endless = [&[0x16, 3, 1, 0x40, 0, 1, 1, 0, 0][..], &[0; 20_000]].concat();
    let openings = [&[][..], &[0x16, 3, 1, 1, 0, 1], &[0x16; 99], &endless];
    let streams = Vec::from_iter(openings.iter().cycle().take(100).map(|bytes| start(bytes)));
    farblock(format!("info {} --tls-key-file {tls}", target.namespace(Tcp))).succeeds();
    for mut stream in streams {
        let ended = stream.read_to_end(&mut Vec::new());
        assert!(ended.err().is_none_or(|it| it.kind() == std::io::ErrorKind::ConnectionReset));
    }
    logs(&mut target, "did not finish its TLS handshake within 5 s");
    wait_until("each to be counted", || {
        target.status()["incidents"]["failed_authentications"] == 100
    });
}

#[test]
fn without_openssl_plain_text_works_and_tls_says_what_to_install() {
    let (scratch, [drive, tls, _]) = site();
    scratch.file("libssl.so.3", "");
    let folder = scratch.path("");
    let without = |serve: Serve| serve.through(&["env", &format!("LD_LIBRARY_PATH={folder}")]);
    without(Serve::namespace("memory = '1M'").listener_keys("tls = true"))
        .refused()
        .says(&["libssl3"]);
    let target = without(Serve::path(&drive)).start();
    let info = |flags| {
        farblock(format!("info {} {flags}", target.namespace(Tcp))).env("LD_LIBRARY_PATH", &folder)
    };
    info(String::new()).succeeds();
    info(format!("--tls-key-file {tls}")).fails().says(&["libssl3"]);
}

#[test]
fn a_queue_that_is_opened_after_its_controllers_key_has_gone_gets_a_new_controller() {
    let (_scratch, [drive, tls, dhchap]) = site();
    let target =
        with_tls(serve(&drive, &format!("tls_key_file = '{tls}'\ndhchap_key_file = '{dhchap}'")));
    for (file, options) in [
        (&tls, options().tls_key(TlsKey::from_file(&tls).unwrap())),
        (&dhchap, options().dhchap_key(DhchapKey::from_file(&dhchap).unwrap())),
    ] {
        let (subsystem, _) =
            Subsystem::locate(&[target.namespace(Tcp).parse().unwrap()], &options).unwrap();
        ["rotate", "retire"].into_iter().for_each(|step| _ = key(format!("{step} {file}")));
        target.ask("reload").succeeds();
        assert!(target.controllers().iter().any(|it| it["key"] == "removed"));
        let mut queue = subsystem.queue().unwrap();
        wait_until("a controller with the new key", || {
            queue.poll();
            target.controllers().iter().any(|it| it["key"] == "current" && it["io_queues"] == 1)
        });
    }
}

#[test]
fn an_update_moves_a_mount_to_the_new_key_and_require_keys_ends_it_when_it_has_none() {
    if !has_fuse() {
        return;
    }
    let (_scratch, [drive, tls, _]) = site();
    let mut target = with_tls(Serve::config(&format!(
        "require_keys = true\n[[host]]\nnqn = '{HOST}'\ntls_key_file = '{tls}'\n[[subsystem]]\n\
         nqn = '{NQN}'\nallow_any_host = true\nnamespace = [{{ id = 1, path = '{drive}' }}]"
    )));
    let line = format!("{} --tls-key-file {tls}", target.namespace(Tcp));
    let mount = Mount::start(&line);
    key(format!("rotate {tls}"));
    target.ask("reload").succeeds();
    let has =
        |age| target.controllers().iter().any(|it| it["key"] == age && it["encrypted"] == true);
    assert!(has("old"));
    farblock(format!("mount --update {line} {}", mount.folder())).succeeds();
    wait_until("the mount to use the new key", || has("current") && !has("old"));
    target.ask(format!("host define {HOST} --tls-key-file none")).succeeds();
    logs(&mut target, "it no longer has a key, and require_keys is set");
    wait_until("it to be gone", || target.controllers().is_empty());
}

#[test]
fn the_plain_queue_of_a_secure_concatenation_serves_for_nothing_else() {
    let (_scratch, [drive, _, dhchap]) = site();
    let target = with_tls(Serve::config(&format!(
        "host_timeout = '5s'\n[[subsystem]]\nnqn = '{NQN}'\nnamespace = [{{ id = 1, path = '{drive}' }}]\n\
         host = [{{ nqn = '{HOST}', dhchap_key_file = '{dhchap}' }}]"
    )));
    let plain = plain_listener(&target);
    let (mut admin, reply) = raw::Host::new(target.tcp()).try_connect(ANY_CONTROLLER, 0, 32);
    let connected = Connected::from_value(reply.result() as u32);
    assert!(connected.authenticate() && connected.secure());
    let keys = Keys { host: key_file::read(dhchap.as_ref()).unwrap().keys, controller: None };
    prove_by(&mut admin, exchange(&keys).concatenating()).unwrap();
    assert_eq!(enable(&mut admin), 0);
    for address in [target.tcp(), &plain] {
        let reply = raw::Host::new(address).try_connect(connected.controller_id(), 1, 32).1;
        assert_eq!(reply.status().kind(), Status::AUTHENTICATION_REQUIRED);
    }
    wait_until("it to be closed", || target.controllers().is_empty());
}

#[test]
fn a_path_that_has_had_tls_by_secure_concatenation_does_not_go_back_to_plain_text() {
    let (_scratch, [drive, _, dhchap]) = site();
    let target = with_tls(serve(&drive, &format!("dhchap_key_file = '{dhchap}'")));
    let address = plain_listener(&target);
    target.ask(format!("listener add {address} --tls")).succeeds();
    let options = options().dhchap_key(DhchapKey::from_file(&dhchap).unwrap());
    let disk = Namespace::connect_with(&[format!("{address}/{NQN}/1").parse().unwrap()], &options)
        .unwrap();
    assert!(disk.paths()[0].is_encrypted);
    target.ask(format!("listener add {address} --no-tls")).succeeds();
    wait_until("the path to be refused", || {
        disk.paths()[0].error.as_ref().is_some_and(|it| it.contains("would have no TLS"))
    });
}
