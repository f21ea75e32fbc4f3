//! Two devices: which one a path takes, in what class, and what follows when one goes away.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, process};

use farblock::PathState::{Connecting, Live};
use farblock::blocking::Namespace;
use farblock::{Options, PathState};
use farblock_tests::card::{self, Profile};
use farblock_tests::data::assert_same;
use farblock_tests::{Load, NQN, Scratch, Serve, Target, on_each_card, wait_until};

use super::patient;

const LISTENERS: [&str; 2] = ["rdma://127.0.0.1:4420", "rdma://127.1.0.1:4420"];

/// One path from each device to the same device.
fn connect(options: &Options) -> Arc<Namespace> {
    let paths =
        [0, 1].map(|it| format!("rdma://127.{it}.0.9@127.{it}.0.1/{NQN}/1").parse().unwrap());
    Namespace::connect_with(&paths, &options.clone().queues(1)).unwrap().into()
}

/// The keep-alive of [`patient`] is far too long to be the cause.
#[track_caller]
fn wait_for_paths(disk: &Namespace, states: [PathState; 2]) {
    wait_until(&format!("{states:?}"), || disk.paths().iter().map(|it| it.state).eq(states));
}

fn start(file: &str) -> Target {
    Serve::namespace(&format!("path = '{file}'")).listen(&LISTENERS).start()
}

on_each_card! {
    fn a_port_that_goes_down_fails_its_path_at_once_and_no_write_is_lost() {
        let scratch = Scratch::new();
        let file = scratch.file("disk", vec![0; Load::BYTES]);
        let mut target = start(&file);
        let disk = connect(&patient().keep_alive(Duration::from_secs(3600)));
        let load = Load::on(&disk);
        for process in [process::id(), target.process.id()] {
            card::tell(process, "down 0");
            wait_for_paths(&disk, [Connecting, Live]);
            load.wait_for_progress();
            card::tell(process, "up 0");
            wait_for_paths(&disk, [Live, Live]);
        }
        target.process.logs(&["port 1", "down"]);
        let model = load.finish();
        assert_same(&fs::read(&file).unwrap(), &model);
        assert_eq!(disk.path_counters()[0].1.reconnections, 2);
    }

    fn a_device_that_is_removed_is_let_go_and_the_other_serves_on() {
        let scratch = Scratch::new();
        let file = scratch.file("disk", vec![0; Load::BYTES]);
        let (target, disk) = (start(&file), connect(&patient()));
        let load = Load::on(&disk);
        for process in [target.process.id(), process::id()] {
            let has = |device: &str| {
                let files = fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
                files.flat_map(|it| it.path().read_link()).any(|it| it.to_string_lossy().contains(device))
            };
            assert!(has("rdma-device-0"));
            card::tell(process, "remove 0");
            wait_until("the device to be closed", || !has("rdma-device-0"));
            assert!(has("rdma-device-1"));
            wait_for_paths(&disk, [Connecting, Live]);
            load.wait_for_progress();
        }
        wait_until("the listener to be offline", || target.status()["listeners"][0]["offline"].is_string());
        let model = load.finish();
        assert_same(&fs::read(&file).unwrap(), &model);
    }
}

#[test]
fn both_ports_get_as_many_receives_and_each_path_has_its_source_and_class() {
    card::run(Profile::ConnectxRoce, || {
        let serve = Serve::namespace("memory = '8M'").listener_keys("ack_timeout = '1s'");
        let target = serve.listen(&LISTENERS).start();
        let disk = connect(&patient().tos(104).ack_timeout(Duration::from_millis(70)));
        disk.write_at(0, &[1; 4096]).unwrap();
        let sources = Vec::from_iter(disk.paths().iter().map(|it| it.source.unwrap().to_string()));
        assert_eq!(sources, ["127.0.0.9", "127.1.0.9"]);

        let lines = |journal: Vec<String>, start: &str| {
            let mut own = Vec::from_iter(journal.into_iter().filter(|it| it.starts_with(start)));
            own.sort();
            own.dedup();
            own
        };
        // 67 ms is 14 in InfiniBand's table, and 1.07 s is 18.
        let expected = sources
            .iter()
            .map(|it| format!("connects at {it} with class Some(104) and timeout Some(14)"));
        assert_eq!(lines(card::journal_of(process::id()), "connects"), Vec::from_iter(expected));
        let accepts = lines(target.process.card_journal(), "accepts");
        assert!(
            accepts.len() == 2 && accepts.iter().all(|it| it.ends_with("timeout Some(18)")),
            "{accepts:?}"
        );
        let shares = lines(target.process.card_journal(), "shares");
        assert!(shares.len() == 2 && shares[0].replace("on 0", "on 1") == shares[1], "{shares:?}");
    });
}
