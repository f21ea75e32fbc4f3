//! `make bench-ceph`: what gateways cost, on a Ceph cluster of three OSDs that it starts.
//!
//! Its argument picks one part: `pauses`, `io` or `idle`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use farblock::blocking::Namespace;
use farblock::{Host, Options, PathState};
use farblock_tests::fixtures::volumes::{create, location, show};
use farblock_tests::{Ceph, Gateways, HOST, MIB, Run, Signal, binaries, fio, wait_until};
use serde_json::Value;

const ROUNDS: usize = 5;
/// The default.
const LEASE: u32 = 2;

fn main() {
    let only = env::args().nth(1);
    let parts: [(&str, fn()); 3] = [("pauses", pauses), ("io", io), ("idle", idle)];
    parts.iter().filter(|it| only.as_ref().is_none_or(|only| only == it.0)).for_each(|it| it.1());
}

/// The median, and in brackets the range.
fn summary(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    format!("{:.2} ({:.2} to {:.2})", values[values.len() / 2], values[0], values[values.len() - 1])
}

/// The longest that one write of a host takes while its gateway fails, with 12 groups in the pool.
fn pauses() {
    let mut gateways = Gateways::start(Ceph::start_replicated(), &[LEASE; 3]);
    (0..12).for_each(|index| _ = create(&gateways[0], &format!("v{index} --size 4M")));
    let options = Options::default().host(Host::from_nqn(HOST.parse().unwrap()));
    let place = location(&gateways[0], &show(&gateways[0], "v0"));
    let disk = Namespace::connect_with(&[place.parse().unwrap()], &options).unwrap();

    let mut seconds = [(); 4].map(|()| Vec::new());
    let faults = ["killed", "frozen", "drained", "stopped"];
    for (fault, index) in (0..ROUNDS).flat_map(|_| faults.into_iter().zip(0..)) {
        gateways.wait_until_even();
        wait_until("three paths", || {
            disk.paths().iter().all(|it| it.state != PathState::Connecting)
        });
        let (victim, is_over) = (gateways.server_of(0, "v0"), AtomicBool::new(false));
        let longest = thread::scope(|scope| {
            let writer = scope.spawn(|| longest_write(&disk, &is_over));
            match fault {
                "killed" => gateways[victim].kill(),
                "frozen" => gateways[victim].process.signal(Signal::STOP),
                "drained" => _ = gateways[victim].ask("drain").succeeds(),
                _ => _ = gateways[victim].stop(),
            }
            is_over.store(true, Relaxed);
            writer.join().unwrap()
        });
        seconds[index].push(longest.as_secs_f64());
        match fault {
            "frozen" => gateways[victim].process.signal(Signal::CONT),
            "drained" => _ = gateways[victim].ask("drain --undo").succeeds(),
            _ => gateways[victim].restart(),
        }
    }
    for (fault, seconds) in faults.into_iter().zip(seconds) {
        println!("a host's pause when its gateway is {fault}: {} s", summary(seconds));
    }
}

/// The last write starts after the fault is over.
fn longest_write(disk: &Namespace, is_over: &AtomicBool) -> Duration {
    let mut longest = Duration::ZERO;
    loop {
        let (is_last, start) = (is_over.load(Relaxed), Instant::now());
        disk.write_at(0, &[1; 4096]).unwrap();
        longest = longest.max(start.elapsed());
        if is_last {
            return longest;
        }
    }
}

/// `farblock-bench` through one gateway over TCP, and fio's `rbd` engine, in turn.
fn io() {
    let gateways = Gateways::start(Ceph::start_replicated(), &[10]);
    let volume = create(&gateways[0], "ours --size 256M");
    gateways.ceph.run("rbd create theirs --size 256M").succeeds();
    let run = |is_ours: bool, job: &str| {
        let program = match is_ours {
            true => Run::new(binaries().join("farblock-bench"))
                .args(["--name=job", "--destroy-data", "--host-nqn", HOST])
                .arg(format!("--filename={}", location(&gateways[0], &volume))),
            false => fio()
                .args(
                    "--name=job --ioengine=rbd --pool=rbd --rbdname=theirs --clientname=farblock"
                        .split(' '),
                )
                .env("CEPH_CONF", gateways.ceph.conf())
                .env("CEPH_ARGS", "--rbd-cache=false"),
        };
        let output = program.args(job.split(' ')).arg("--output-format=json").succeeds().text();
        let report: Value = serde_json::from_str(&output[output.find('{').unwrap()..]).unwrap();
        ["read", "write"]
            .map(|it| report["jobs"][0][it]["iops"].as_f64().unwrap())
            .iter()
            .sum::<f64>()
    };
    for is_ours in [true, false] {
        run(is_ours, "--rw=write --bs=1m --iodepth=8");
    }
    for (pattern, size, depth) in [
        ("randread", "4k", 32),
        ("randread", "4k", 1),
        ("read", "128k", 16),
        ("randwrite", "4k", 32),
        ("write", "128k", 16),
    ] {
        let job = format!("--rw={pattern} --bs={size} --iodepth={depth} --time_based --runtime=4");
        let rounds = (0..ROUNDS).map(|round| {
            let ours_first = round % 2 == 0;
            let [first, second] = [ours_first, !ours_first].map(|is_ours| run(is_ours, &job));
            if ours_first { (first / second, second) } else { (second / first, first) }
        });
        let (ratios, theirs): (Vec<_>, Vec<_>) = rounds.unzip();
        println!(
            "{pattern} {size} at depth {depth}: {} of fio's {} IOPS",
            summary(ratios),
            summary(theirs)
        );
    }
}

/// One gateway that has all 32 groups.
fn idle() {
    let gateways = Gateways::start(Ceph::start_replicated(), &[LEASE]);
    let (gateway, start) = (&gateways[0], Instant::now());
    (0..100).for_each(|index| _ = create(gateway, &format!("v{index} --size 1G")));
    println!("creating a volume: {:.2} s", start.elapsed().as_secs_f64() / 100.0);
    wait_until("every volume to be open", || {
        let status = gateway.status();
        status["subsystems"]
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["namespaces"][0]["active"] == true)
    });

    let ticks = || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", gateway.process.id())).unwrap();
        stat.split(' ').skip(13).take(2).map(|it| it.parse::<f64>().unwrap()).sum::<f64>()
    };
    thread::sleep(Duration::from_secs(5));
    let before = ticks();
    thread::sleep(Duration::from_secs(30));
    let threads = fs::read_dir(format!("/proc/{}/task", gateway.process.id())).unwrap().count();
    println!(
        "an idle gateway with 100 volumes: {:.1}% of a core, {} MiB, {threads} threads, {} descriptors",
        (ticks() - before) / 30.0,
        gateway.process.memory("VmRSS") / MIB,
        gateway.process.descriptors(),
    );
}
