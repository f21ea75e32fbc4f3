//! A mount changes its paths and its keys, and ends, while it is in use.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use farblock_nvme::auth::Key;
use farblock_tests::data::assert_same;
use farblock_tests::{HOST, Load, Mount, NQN, Run, Scratch, Serve, binaries, farblock, wait_until};
use serde_json::Value;

fn paths(mount: &Mount) -> Vec<Value> {
    mount.listing()["subsystems"][0]["paths"].as_array().unwrap().clone()
}

fn update(mount: &Mount, line: String) -> Run {
    farblock(format!("mount --update {line} {}", mount.folder()))
}

#[test]
fn a_mount_under_load_gains_and_loses_paths_and_takes_a_key() {
    let scratch = Scratch::new();
    let disk = scratch.file("disk", vec![0; Load::BYTES]);
    let target = Serve::config(&format!(
        "[[subsystem]]\nnqn = '{NQN}'\nhost = [{{ nqn = '{HOST}' }}]\n\
         namespace = [{{ id = 1, path = '{disk}' }}]"
    ));
    let target = target.listen(&["tcp://127.0.0.1:0"; 2]).start();
    let first = format!("{}/{NQN}/1", target.addresses()[0]);
    let second = format!("{}/{NQN}/1", target.addresses()[1].replace("//", "//127.0.0.7@"));
    let mount = Mount::start(&format!("{first} --keep-alive 1m"));
    let load = Load::start(&mount.file(NQN, 1));

    let program = Run::new(binaries().join("farblock"));
    program.args(["mount", "--update", &first, &second, mount.folder()]).succeeds();
    mount.wait_for_paths(&["live", "live"]);
    assert_eq!(paths(&mount)[1]["source"], "127.0.0.7");
    wait_until("the counters", || paths(&mount)[0]["writes"].as_u64() > Some(0));
    assert!(paths(&mount)[1]["writes"] == 0 && paths(&mount)[0]["mean_latency_us"].is_u64());

    update(&mount, format!("tcp://127.0.0.1:1/{NQN}/1")).fails().says(&["not updated", "refused"]);
    update(&mount, format!("{}/{NQN}/2", target.tcp())).fails().says(&["only the addresses"]);
    update(&mount, format!("{first} --keep-alive 1m --read-only")).fails().says(&["--read-only"]);
    assert_eq!(paths(&mount).len(), 2);

    let key = scratch.private_file("key", Key::generate(None).reveal());
    update(&mount, format!("{second} --dhchap-key-file {key}")).succeeds();
    assert!(
        paths(&mount).len() == 1
            && second.starts_with(paths(&mount)[0]["address"].as_str().unwrap())
    );
    target.ask(format!("host add {NQN} {HOST} --dhchap-key-file {key}")).succeeds();
    wait_until("it to authenticate", || {
        target.controllers().iter().any(|it| it["authenticated"] == true)
    });
    load.wait_for_progress();
    assert_eq!(paths(&mount)[0]["reconnections"], 1);
    let model = load.finish();
    assert_same(&fs::read(disk).unwrap(), &model);
    mount.stop();
}

#[test]
fn a_mount_of_a_whole_target_moves_only_to_where_all_of_its_namespaces_are_served() {
    let target = Serve::namespace(
        "memory = '1M'\n[[subsystem.namespace]]\nid = 2\nmemory = '1M'\nana_group = 2",
    );
    let (target, empty) = (target.start(), Serve::config("").start());
    let mount = Mount::start(&format!("{} --keep-alive 1m --tos 8", target.tcp()));
    let file = File::open(mount.file(NQN, 2)).unwrap();
    assert_eq!(mount.listing()["tos"], 8);
    update(&mount, empty.tcp().into()).fails().says(&[NQN, "not offered"]);

    let named = Mount::start(&format!("{}/{NQN}", target.tcp()));
    target.ask("listener add tcp://127.0.0.1:0").succeeds();
    let second = target.status()["listeners"][1]["address"].as_str().unwrap().to_owned();
    target.ana(format!("inaccessible --group 2 --listener {second}")).succeeds();
    update(&named, format!("{second}/{NQN}")).fails().says(&["does not serve namespace 2"]);
    assert!(matches!(&paths(&named)[..], [it] if it["address"] == target.tcp()));

    target.ana("optimized --group 2").succeeds();
    let moved = second.replace("//", "//127.0.0.7@");
    update(&mount, moved).succeeds();
    assert!(paths(&mount).iter().all(|it| it["address"].as_str().unwrap().contains("127.0.0.7@")));
    file.read_exact_at(&mut [0; 512], 0).unwrap();
}

#[test]
fn doctor_gives_the_class_and_warns_of_paths_with_one_source() {
    let target = Serve::namespace("memory = '1M'").listen(&["tcp://127.0.0.1:0"; 2]).start();
    let findings = |sources: [&str; 2]| {
        let path = |it: usize| target.addresses()[it].replace("//", &format!("//{}@", sources[it]));
        farblock(format!("doctor {} {} --tos 104", path(0), path(1))).succeeds().text()
    };
    let (shared, apart) = (findings(["127.0.0.7"; 2]), findings(["127.0.0.7", "127.0.0.8"]));
    assert!(
        shared.contains("share the source 127.0.0.7") && shared.contains("DSCP 26"),
        "{shared}"
    );
    assert!(!apart.contains("share the source"), "{apart}");
    let missing = target.tcp().replace("//", "//no-such-card@");
    farblock(format!("info {missing}/{NQN}/1")).fails().says(&["no interface no-such-card"]);
}

#[test]
fn a_copy_of_the_mount_holds_up_a_disconnect_only_while_its_files_are_open() {
    let target = Serve::namespace("memory = '1M'").start();
    let mut mount = Mount::start(&target.namespace(farblock_tests::Transport::Tcp));
    let file = mount.file(NQN, 1);
    let holder = Run::new("unshare").args(["--user", "--map-root-user", "--mount", "sh", "-c"]);
    let mut holder = holder.arg("echo ready >&2; exec sleep 1000").spawn();
    holder.logs(&["ready"]);
    let open = File::open(format!("/proc/{}/root{file}", holder.id())).unwrap();

    let folder = mount.folder().to_owned();
    let disconnect = || Run::new(binaries().join("farblock")).args(["disconnect", &folder]);
    disconnect().fails().says(&["another mount", "--force"]);
    assert!(!mount.is_mounted() && mount.process.is_running());
    drop(open);
    disconnect().succeeds();
    mount.process.wait().exited(0);
}

#[test]
fn a_flag_of_nvme_cli_gets_our_spelling() {
    for (line, ours) in [
        ("connect -t tcp -a node1", "tcp://HOST:PORT/NQN"),
        ("discover tcp://node1 --hostnqn=a", "--host-nqn"),
        ("connect tcp://node1 --ctrl-loss-tmo 60", "--deadline"),
        ("connect tcp://node1 --host-iface ib0", "SOURCE@HOST"),
    ] {
        farblock(line).output().exited(2).says(&["nvme-cli", ours]);
    }
}
