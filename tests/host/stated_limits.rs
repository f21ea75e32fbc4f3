//! Past each limit that the manual states comes a refusal that names it, and the rest is served.

use std::fs::File;
use std::io::{Read, Write};
use std::iter;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;

use farblock_nvme::fabrics::ANY_CONTROLLER;
use farblock_nvme::nvm::IoOpcode;
use farblock_tests::fixtures::misbehaving::{Bystander, serve};
use farblock_tests::fixtures::tcp::memory_target;
use farblock_tests::raw::{Connection, Data, Host, Reply, Sharer, block_command};
use farblock_tests::{
    HOST, KIB, MIB, NQN, OTHER_HOST, Scratch, Serve, farblock, farblockd, wait_until,
};

/// Connect's "controller busy", without DNR: Linux tries again.
const BUSY: u16 = 0x181;

fn status(reply: &Reply) -> u16 {
    reply.completion.status().into_bits()
}

#[test]
fn a_connection_past_a_hosts_limit_or_the_targets_is_told_to_try_again() {
    let mut target = serve("max_connections = 5\nmax_host_connections = 3").start();
    let [greedy, late] = ["greedy", "late"].map(|name| Host::named(target.tcp(), name));
    let controller = greedy.connect();
    // A Connect that fails for another reason takes no place.
    assert_eq!(greedy.try_connect(controller.id + 1, 1, 8).1.code(), 0x182);
    let queues = [1, 2].map(|id| controller.queue(id, 8));
    assert_eq!(status(&greedy.try_connect(controller.id, 3, 8).1), BUSY);
    assert_eq!(status(&greedy.try_connect(ANY_CONTROLLER, 0, 32).1), BUSY);
    target.process.logs(&[&greedy.name, "3 connections", "max_host_connections"]);

    let mut bystander = Bystander::connect(&target);
    assert_eq!(status(&late.try_connect(ANY_CONTROLLER, 0, 32).1), BUSY);
    target.process.logs(&[&late.name, "5 connections", "max_connections"]);
    farblock(format!("discover {}", target.tcp())).succeeds();
    assert_eq!(target.controllers().len(), 2);
    bystander.is_unharmed();

    drop(queues);
    wait_until("a place", || status(&late.try_connect(ANY_CONTROLLER, 0, 32).1) == 0);
}

#[test]
fn discovery_under_a_hosts_name_takes_none_of_its_places() {
    let target = serve("max_connections = 2\nmax_host_connections = 2").start();
    let host = Host::new(target.tcp());
    let subsystem = "nqn.2014-08.org.nvmexpress.discovery".into();
    let namesake = Host { subsystem, ..host.clone() };
    let _controllers = [(); 3].map(|()| namesake.connect());
    let controller = host.connect();
    controller.queue(1, 8).read(0, 512).result();
}

#[test]
fn connections_that_have_not_authenticated_take_no_hosts_place() {
    let scratch = Scratch::new();
    let key =
        scratch.private_file("key", "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:");
    let target = Serve::config(&format!(
        "max_connections = 2\n[[subsystem]]\nnqn = '{NQN}'\n\
         host = [{{ nqn = '{HOST}', dhchap_key_file = '{key}' }}, {{ nqn = '{OTHER_HOST}' }}]\n\
         [[subsystem.namespace]]\nid = 1\nmemory = '1M'\nblock_size = 512"
    ))
    .start();
    let namesake = Host::new(target.tcp());
    let _unproven = [(); 3].map(|()| namesake.connect_disabled());
    let controller = Host { name: OTHER_HOST.into(), ..namesake.clone() }.connect();
    let mut queue = controller.queue(1, 8);
    assert_eq!(status(&namesake.try_connect(ANY_CONTROLLER, 0, 32).1), BUSY);
    queue.read(0, 512).result();
}

#[test]
fn silent_connections_from_one_address_leave_room_for_other_addresses() {
    let mut target = serve("").through(&["prlimit", "--nofile=256"]).start();
    let from = |last| Connection::silent_from(Ipv4Addr::new(127, 0, 0, last), target.tcp());
    let mut silent = Vec::from_iter((0..256).map(|_| from(2)));
    silent.last_mut().unwrap().expect_close();
    Bystander::connect(&target).is_unharmed();
    silent.retain(|it| !it.is_closed());
    assert_eq!(silent.len(), (256 - 48) / 8);
    target.process.logs(&["127.0.0.2", "26 connections from its address", "limit"]);
}

#[test]
fn without_descriptors_newcomers_are_refused_and_all_else_goes_on() {
    let mut target =
        serve("max_host_connections = 128").through(&["prlimit", "--nofile=128"]).start();
    let (mut bystander, host) = (Bystander::connect(&target), Host::new(target.tcp()));
    let admitted = Vec::from_iter(iter::from_fn(|| {
        let (queue, reply) = host.try_connect(ANY_CONTROLLER, 0, 32);
        assert!([0, BUSY].contains(&status(&reply)), "{reply:?}");
        (status(&reply) == 0).then_some(queue)
    }));
    assert!(admitted.len() > 32, "only {} got in", admitted.len());
    target.process.logs(&[&host.name, "limit of 128 open files", "LimitNOFILE"]);
    let mut silent = Vec::from_iter((0..9).map(|_| Connection::silent(target.tcp())));
    silent.last_mut().unwrap().expect_close();
    target.process.logs(&["refused a connection", "limit of 128 open files"]);

    bystander.is_unharmed();
    let scratch = Scratch::new();
    let disk = scratch.file("disk", vec![0; MIB]);
    target.ask(format!("namespace add {NQN} {disk}")).succeeds();
    assert_eq!(target.status()["subsystems"][0]["namespaces"][1]["size_bytes"], MIB);

    // Now not even the reserve is left.
    let client = |_| UnixStream::connect(target.control_socket()).unwrap();
    let clients = Vec::from_iter((0..128).map(client));
    target.process.logs(&["cannot accept on the control socket"]);
    (0..3).for_each(|_| _ = Connection::silent(target.tcp()).expect_close());
    assert!(!target.process.log().contains("cannot accept hosts"));
    bystander.is_unharmed();

    drop((clients, silent, admitted));
    wait_until("the descriptors to be closed", || target.process.descriptors() < 48);
    Bystander::connect(&target).is_unharmed();
}

#[test]
fn the_last_queue_and_the_longest_transfer_work_and_the_next_are_refused() {
    let mut target = memory_target();
    let host = Host::new(target.tcp());
    let controller = host.connect();
    let mut queue = controller.queue(256, 256);
    assert_eq!(host.try_connect(controller.id, 257, 8).1.code(), 0x182);
    target.process.logs(&["queue 257", "at most 256"]);

    let write = block_command(IoOpcode::WRITE, 0, 2049);
    let reply = queue.execute(write, Data::OnRequest(&vec![0; MIB + 512]));
    assert_eq!((reply.code(), reply.requested_bytes), (0x002, 0));
    target.process.logs(&[&host.name, "1049088 bytes", "limit", "1 MiB"]);
    queue.read(0, MIB).result();
}

#[test]
fn the_registrant_after_the_1024th_is_refused_until_one_leaves() {
    let mut target = memory_target();
    let sharer = |key: u64| Sharer::connect(target.tcp(), &key.to_string());
    (1..=1024).for_each(|key| assert_eq!(sharer(key).register(key), 0));
    let mut late = sharer(1025);
    assert_eq!(late.register(1025), 0x006);
    assert_eq!([sharer(1).unregister(1), late.register(1025)], [0, 0]);
    target.process.logs(&["example:1025", "limit of 1024 registrants"]);
}

#[test]
fn a_file_or_a_control_request_that_is_too_large_is_refused() {
    let target = memory_target();
    for command in ["check --config", "serve --config", "import"] {
        farblockd(format!("{command} /dev/zero")).fails().says(&["/dev/zero", "limit of 64 MiB"]);
    }
    let file = File::options().write(true).open(target.config_file()).unwrap();
    file.set_len(64 * MIB as u64 + 1).unwrap();
    target.ask("reload").fails().says(&["limit of 64 MiB"]);

    let answer = |request: String| {
        let (mut client, mut answer) =
            (UnixStream::connect(target.control_socket()).unwrap(), Vec::new());
        // The daemon answers and closes before it has read it all.
        _ = (client.write_all(request.as_bytes()), client.read_to_end(&mut answer));
        String::from_utf8(answer).unwrap()
    };
    let long = "x".repeat(64 * KIB + 1);
    let body = answer(format!("PUT /v1/ana HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n{long}"));
    assert!(body.starts_with("HTTP/1.1 400") && body.contains("limit of 64 KiB"), "{body}");
    let head = answer(format!("GET /v1/status HTTP/1.1\r\nX: {long}\r\n\r\n"));
    assert!(head.starts_with("HTTP/1.1 431"), "{head}");
    Bystander::connect(&target).is_unharmed();
}
