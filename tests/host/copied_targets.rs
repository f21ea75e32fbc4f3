//! Two `farblockd`s that give one namespace the same names: copies, a pair, or one and the same.

use std::fs;
use std::time::Duration;

use farblock::blocking::Namespace;
use farblock::{Command, Error, Host, Options, PathState, Policy};
use farblock_tests::data::assert_same;
use farblock_tests::{HOST, MIB, NQN, Scratch, Serve, Signal, Target, wait_until};

use PathState::{Connecting, Inaccessible, Live, Refused};

fn serve(subsystem: &str, namespace: &str) -> Serve {
    Serve::config(&format!(
        "[[subsystem]]\nnqn = '{NQN}'\nserial = 'db'\nallow_any_host = true\n{subsystem}\n\
         [[subsystem.namespace]]\nid = 1\nuuid = '7c9f0a52-5d1e-4c3b-9a60-2f8e1d4b6c70'\n{namespace}"
    ))
}

fn copy(scratch: &Scratch, name: &str) -> Serve {
    serve("", &format!("path = '{}'", scratch.file(name, vec![0; MIB])))
}

fn connect(addresses: &[&str], options: Options) -> Namespace {
    let paths = Vec::from_iter(addresses.iter().map(|it| format!("{it}/{NQN}/1").parse().unwrap()));
    let options = options.host(Host::from_nqn(HOST.parse().unwrap())).queues(1);
    Namespace::connect_with(&paths, &options.policy(Policy::RoundRobin)).unwrap()
}

#[track_caller]
fn wait_for_states<const N: usize>(disk: &Namespace, states: [PathState; N]) {
    wait_until(&format!("the paths to be {states:?}"), || {
        disk.paths().iter().map(|path| path.state).eq(states)
    });
}

fn write_blocks(disk: &Namespace, byte: u8) {
    (0..8).for_each(|block| disk.write_at(block << 12, &[byte; 4096]).unwrap());
}

#[track_caller]
fn assert_blocks(path: &str, byte: u8) {
    assert_same(&fs::read(path).unwrap()[..8 << 12], &[byte; 8 << 12]);
}

#[test]
fn a_copy_with_the_same_serial_number_is_refused_and_stays_so_through_kills_of_both() {
    let scratch = Scratch::new();
    let [mut first, mut second] = ["first", "second"].map(|name| copy(&scratch, name).start());
    second.stop();
    let options = Options::new().deadline(Some(Duration::from_secs(3)));
    // The copy is named first, and comes later.
    let disk = connect(&[second.tcp(), first.tcp()], options);
    second.restart();
    wait_until("the copy to be refused", || {
        write_blocks(&disk, 1);
        disk.paths()[0].state == Refused
    });
    assert!(disk.paths()[0].error.as_ref().unwrap().contains("one is a copy"));

    first.kill();
    second.kill();
    wait_for_states(&disk, [Connecting, Connecting]);
    second.restart();
    wait_for_states(&disk, [Refused, Connecting]);
    let identify = Command::new(0x06, 0, [1, 0, 0, 0, 0, 0].map(Into::into));
    for outcome in [
        disk.write_at(0, &[2; 4096]),
        disk.read_at(0, &mut [0; 4096]),
        disk.admin_command(identify, vec![0; 4096]).map(drop),
    ] {
        assert!(matches!(outcome, Err(Error::Deadline { .. })), "{outcome:?}");
    }

    first.restart();
    wait_for_states(&disk, [Refused, Live]);
    write_blocks(&disk, 3);
    assert_blocks(&scratch.path("first"), 3);
    assert_blocks(&scratch.path("second"), 0);
}

#[test]
fn of_two_copies_that_are_up_at_the_start_one_is_refused_before_any_io() {
    let scratch = Scratch::new();
    let targets = ["first", "second"].map(|name| copy(&scratch, name).start());
    let disk = connect(&targets.each_ref().map(Target::tcp), Options::new());
    write_blocks(&disk, 1);
    wait_for_states(&disk, [Live, Refused]);
    assert_blocks(&scratch.path("first"), 1);
    assert_blocks(&scratch.path("second"), 0);
}

#[test]
fn a_copy_with_another_serial_number_is_refused_even_at_the_first_ones_address() {
    let scratch = Scratch::new();
    let mut first = copy(&scratch, "first").start();
    let disk = connect(&[first.tcp()], Options::new());
    let rename = |target: &Target, serial: &str| {
        let text = fs::read_to_string(target.config_file()).unwrap();
        fs::write(target.config_file(), text.replace("'db'", serial)).unwrap();
    };
    let mut second = copy(&scratch, "second").start();
    second.stop();
    first.stop();
    rename(&second, "'copy'");
    let text = fs::read_to_string(second.config_file()).unwrap();
    let own = second.tcp().rsplit_once(':').unwrap().0.to_owned() + ":0";
    fs::write(second.config_file(), text.replace(&own, first.tcp())).unwrap();
    second.restart_as_changed();
    wait_for_states(&disk, [Refused]);
    second.stop();

    // The first one itself may change its serial number.
    first.restart();
    wait_for_states(&disk, [Live]);
    first.stop();
    rename(&first, "'renamed'");
    first.restart_as_changed();
    write_blocks(&disk, 1);
    assert_blocks(&scratch.path("first"), 1);
    assert_blocks(&scratch.path("second"), 0);
}

#[test]
fn two_addresses_of_one_farblockd_are_two_paths_also_after_a_restart() {
    let scratch = Scratch::new();
    let mut target = copy(&scratch, "disk").start();
    let another = target.tcp().rsplit_once(':').unwrap().0.to_owned() + ":0";
    target.stop();
    target = copy(&scratch, "disk").listen(&[target.tcp(), &another]).start();
    let disk = connect(&[&target.addresses()[0], &target.addresses()[1]], Options::new());
    wait_for_states(&disk, [Live, Live]);
    target.kill();
    target.restart();
    write_blocks(&disk, 1);
    wait_for_states(&disk, [Live, Live]);
    assert_blocks(&scratch.path("disk"), 1);
}

#[test]
fn a_pairs_successor_is_used_after_a_switch_and_after_the_old_node_has_gone_silent() {
    let scratch = Scratch::new();
    // Each has a drive of its own, as with replication, so the old one can keep its lock.
    let [mut a, b] = [("a", "1, 99"), ("b", "100, 199")].map(|(name, ids)| {
        let (disk, held) =
            (scratch.file(name, vec![0; MIB]), scratch.path(&format!("{name}.held")));
        let node = serve(
            &format!("promotable = true\ncontroller_ids = [{ids}]"),
            &format!("path = '{disk}'\nreservations = '{held}'\nsize = '1M'\nblock_size = 512"),
        );
        node.start()
    });
    b.ask("promote --init").succeeds();
    let disk = connect(&[a.tcp(), b.tcp()], Options::new().keep_alive(Duration::from_secs(3)));
    write_blocks(&disk, 1);
    b.ask("demote").succeeds();
    a.ask("promote --init").succeeds();
    write_blocks(&disk, 2);
    wait_for_states(&disk, [Live, Inaccessible]);

    a.process.signal(Signal::STOP);
    b.ask("promote").succeeds();
    wait_until("the successor to be used", || {
        let state = disk.paths()[1].state;
        assert_ne!(state, Refused);
        state == Live
    });
    write_blocks(&disk, 3);
    a.kill();
    assert_blocks(&scratch.path("a"), 2);
    assert_blocks(&scratch.path("b"), 3);
}
