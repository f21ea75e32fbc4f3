//! `farblock doctor` on a machine that is really broken, and mended by the commands that it prints.

use farblock_tests::{Cable, HOST, NQN, OTHER_HOST, Output, Run, Scratch, Serve, Transport};
use farblock_tests::{binaries, farblock, farblock_as, kernel, lab, run, sh};
use serde_json::Value;

fn doctor(location: &str) -> Run {
    farblock(format!("doctor --json {location}"))
}

/// The finding of this level and check, which must have `words`.
#[track_caller]
fn finding(output: &Output, level_and_check: &str, words: &str) -> Value {
    let (level, check) = level_and_check.split_once(' ').unwrap();
    let is_it = |it: &&Value| {
        it["level"] == level && it["check"] == check && it.to_string().contains(words)
    };
    let found = output.json()["checks"].as_array().unwrap().iter().find(is_it).cloned();
    found.unwrap_or_else(|| panic!("expected {level_and_check} with {words:?} from {output}"))
}

/// Expects the path to stop at this check.
#[track_caller]
fn stops(doctor: Run, check: &str, words: &str) -> Value {
    let output = doctor.fails().says(&[&format!("the {check} check failed")]);
    finding(&output, &format!("fail {check}"), words)
}

#[track_caller]
fn fix(finding: &Value) -> &str {
    finding["fix"].as_str().unwrap_or_else(|| panic!("no command in {finding}"))
}

#[track_caller]
fn passes(location: &str) -> Output {
    let output = doctor(location).succeeds();
    finding(&output, "ok read", NQN);
    output
}

/// Expects the path to stop at this check, and to work after the command that is given for it.
#[track_caller]
fn mends(location: &str, check: &str, words: &str) {
    sh(fix(&stops(doctor(location), check, words)));
    passes(location);
}

/// Expects a warning from this check, which must be gone after the command that is given for it.
#[track_caller]
fn mends_warning(doctor: impl Fn() -> Run, check: &str, words: &str) {
    let found = finding(&doctor().succeeds(), &format!("warn {check}"), words);
    sh(fix(&found).replace("sudo ", ""));
    finding(&doctor().succeeds(), &format!("ok {check}"), "");
}

#[test]
#[ignore = "make test-guest"]
fn each_fault_is_named_and_its_command_mends_it() {
    lab::in_guest(|| {
        let rdma = lab::address(Transport::Rdma);
        let healthy = doctor("").succeeds();
        let checks = healthy.json()["checks"].as_array().unwrap().clone();
        assert!(checks.iter().all(|it| it["level"] == "ok"), "{healthy}");
        finding(&healthy, "ok port", "RoCE v2, active, 2.5 Gb/sec, 192.0.2.1 on eth0");

        against_farblockd(&rdma);
        against_the_kernel();
        with_a_broken_machine(&rdma);
        over_cables();
    });
}

fn against_farblockd(rdma: &str) {
    stops(doctor(rdma), "connect", "nothing listens");
    let target =
        Serve::arguments(&format!("{} --nqn {NQN} --allow-host {HOST}", lab::DRIVE)).start();
    finding(&passes(rdma), "ok route", "eth0 (rxe0/1)");
    passes(target.tcp());
    for location in [rdma, &target.namespace(Transport::Rdma)] {
        let stranger = farblock_as(OTHER_HOST, format!("doctor --json {location}"));
        stops(stranger, "access", &format!("--allow-host {OTHER_HOST}"));
    }
    target.ana("inaccessible --group 1").succeeds();
    stops(doctor(rdma), "read", "ANA inaccessible");
    target.ana("optimized --group 1").succeeds();

    // The command is for the shell that runs the doctor, so both tries share one.
    let limited = |bytes: usize, first: &str| {
        let program = binaries().join("farblock");
        run(format!("setpriv --bounding-set=-ipc_lock prlimit --memlock={bytes} bash -ec")).arg(
            format!(
                "{first}\n{} doctor --json --host-nqn {HOST} --deadline 3 {rdma}",
                program.display()
            ),
        )
    };
    finding(&limited(8 << 20, "").succeeds(), "warn memlock", "few queues");
    stops(limited(256 << 10, ""), "discovery", "memlock");
    let found = stops(limited(1 << 20, ""), "read", "memlock");
    finding(&limited(1 << 20, fix(&found)).succeeds(), "ok memlock", "no limit");

    sh("sysctl kernel.io_uring_disabled=2");
    mends(rdma, "io_uring", "disabled is 2");
}

fn against_the_kernel() {
    let target = kernel::Target::start(lab::DRIVE);
    for transport in lab::TRANSPORTS {
        finding(&passes(&lab::address(transport)), "ok identify", "Linux");
    }
    target.set("attr_allow_any_host", "0");
    stops(doctor(&target.namespace(Transport::Rdma)), "access", "does not let this host in");
    stops(doctor(&lab::address(Transport::Tcp)), "access", "offers this host nothing");
}

fn with_a_broken_machine(rdma: &str) {
    let serve = Serve::namespace("memory = '8M'");
    let mut target = serve.start();
    stops(doctor("tcp://nowhere.invalid"), "name", "cannot find the host");
    stops(doctor("tcp://203.0.113.1"), "route", "no route");
    stops(doctor("rdma://127.0.0.1"), "route", "on the network of eth0");

    sh("ip link set eth0 down");
    finding(&doctor("").succeeds(), "warn port", "eth0 is down");
    stops(doctor("tcp://192.0.2.2"), "route", "since eth0 is down");
    sh(fix(&stops(doctor(rdma), "route", "eth0 is down")));
    let output = doctor(rdma).output();
    finding(&output, "ok route", "rxe0/1");
    // Soft-RoCE may not have survived that.
    if !output.status.success() {
        assert!(sh("rdma res show qp").text().contains("GSI state ERR"), "{output}");
        target.stop();
        sh(fix(&finding(&output, "fail connect", "state ERR")));
        target.restart();
    }
    passes(rdma);

    sh("rm -r /dev/infiniband");
    sh(fix(&stops(doctor(rdma), "verbs", "rdma_cm is missing")));
    mends(rdma, "route", "uverbs0 is missing");
    sh("mv /etc/libibverbs.d/rxe.driver /run");
    stops(doctor(rdma), "route", "no provider");
    sh("mv /run/rxe.driver /etc/libibverbs.d");
    sh("mkdir /run/away; mv /usr/lib/x86_64-linux-gnu/librdmacm.so* /run/away");
    stops(doctor(rdma), "verbs", "apt-get install librdmacm1");
    passes(target.tcp());
    sh("mv /run/away/* /usr/lib/x86_64-linux-gnu");
    target.stop();

    // Otherwise the kernel would load rdma_ucm as soon as it is asked for.
    sh("echo /bin/false >/proc/sys/kernel/modprobe; rmmod rdma_ucm ublk_drv");
    for (check, module) in [("verbs", "rdma_ucm"), ("ublk", "ublk_drv")] {
        mends_warning(|| doctor(""), check, &format!("{module} module is not loaded"));
    }
    sh("echo /sbin/modprobe >/proc/sys/kernel/modprobe");

    sh("rm /dev/fuse");
    mends_warning(|| doctor(""), "fuse", "/dev/fuse is missing");
    sh("chmod 600 /dev/fuse");
    let scratch = Scratch::new();
    let copy = scratch.path("farblock");
    sh(format!("cp {}/farblock {copy}; chmod 755 {}", binaries().display(), scratch.path("")));
    let user =
        || run(format!("setpriv --reuid=1001 --regid=1001 --clear-groups {copy} doctor --json"));
    mends_warning(user, "fuse", "sudo chmod");
    finding(&user().succeeds(), "note ublk", "needs root");

    sh("ip address flush dev eth0");
    let found = finding(&doctor("").succeeds(), "warn port", "no IP address");
    sh(fix(&found).replace("ADDRESS/PREFIX", "192.0.2.1/24"));
    sh("ip link set eth0 mtu 1500");
    let found = finding(&doctor("").succeeds(), "note mtu", "packets of 1024");
    assert!(sh("ibv_devinfo | grep active_mtu").text().contains("1024"));
    sh(fix(&found));
    assert!(sh("ibv_devinfo | grep active_mtu").text().contains("4096"));

    sh("rdma link delete rxe0");
    finding(&doctor("").succeeds(), "note rdma", "no device");
    sh(fix(&stops(doctor(rdma), "route", "has no RDMA device")));
    let _target = serve.start();
    passes(rdma);
}

fn over_cables() {
    let [rdma, tcp] = Cable::pair();
    let _target =
        Serve::namespace("memory = '8M'").listen(&[&rdma.address(), &tcp.address()]).start();
    let route = "reached by near0 (rxe_near0/1), from 198.51.100.1, with MTU 9000";
    finding(&passes(&rdma.address()), "ok route", route);

    // A switch that takes no jumbo frames.
    sh("ip link set to_near0 mtu 1500");
    mends(&rdma.address(), "discovery", "Jumbo frames from near0");
    tcp.cut();
    stops(doctor(&tcp.address()), "route", "no link");
}
