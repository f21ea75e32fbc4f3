//! `farblock doctor`, on paths over loopback.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use farblock::reservation::{Action, Kind};
use farblock::{Status, blocking};
use farblock_nvme::fabrics::{BadParameter, Connect, FabricsType};
use farblock_nvme::nvm::IoOpcode;
use serde_json::Value;

use crate::command::{farblock, succeeded};
use crate::fake::{Fake, Pdu};
use crate::target::{Drive, NQN, Target};
use crate::{HOST, MIB, connect, host};

/// The exit status, and each check as `LEVEL CHECK`.
fn examine(mut command: Command) -> (i32, Vec<String>, Vec<Value>) {
    let output = command.arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["ok"], output.status.success());
    let checks = report["checks"].as_array().unwrap().clone();
    let name = |it: &Value| ["level", "check"].map(|key| it[key].as_str().unwrap()).join(" ");
    (output.status.code().unwrap(), checks.iter().map(name).collect(), checks)
}

/// The steps of the path, which come after this machine's own checks.
fn steps(location: &str) -> (i32, String, String) {
    let (status, names, checks) = examine(farblock(&["doctor", location]));
    let start = names.iter().position(|it| it == "ok host").unwrap() + 1;
    (status, names[start..].join(", "), checks.last().unwrap().to_string())
}

#[track_caller]
fn stops(location: &str, ending: &str, words: &str) {
    let (status, steps, last) = steps(location);
    assert!(status == 1 && steps.ends_with(ending), "{status}: {steps}: {last}");
    assert!(last.contains(words), "{last}");
}

#[test]
fn this_machine_passes_without_an_address() {
    let text = String::from_utf8(succeeded(farblock(&["doctor"]).output().unwrap())).unwrap();
    for words in ["ok    io_uring", HOST, "This machine is ready for"] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn a_good_path_passes_each_step() {
    let target = Target::new();
    for location in [target.address(), target.url(1)] {
        let (status, steps, last) = steps(&location);
        assert_eq!(
            steps,
            "ok route, ok connect, ok class, ok discovery, ok access, ok identify, ok read"
        );
        assert!(status == 0 && last.contains("read 128 KiB of its 8 MiB"), "{last}");
    }
    let (status, steps, _) = steps(&format!("tcp://localhost:{}", target.port));
    assert!(status == 0 && steps.starts_with("ok name") && steps.ends_with("ok read"), "{steps}");
}

#[test]
fn the_only_io_is_one_read_and_its_failure_is_shown() {
    let fake = Fake::serving(&Drive::new(1, MIB, 512));
    // It has no discovery service, whose controllers alone ask for no keep-alive.
    fake.script(|asked, answer| {
        let connects =
            asked.queue == 0 && asked.command.fabrics_type() == Some(FabricsType::CONNECT);
        if connects && asked.command.arguments::<Connect>().keep_alive_ms == 0 {
            let (status, what) = (Status::CONNECT_INVALID_PARAMETERS, BadParameter::SUBSYSTEM);
            *answer = vec![Pdu::response(asked.id(), status, what.value().into())];
        }
    });
    let (status, steps, last) = steps(&fake.url());
    assert!(status == 0 && steps.contains("note discovery"), "{steps}: {last}");
    let io = fake.seen(|asked| asked.queue != 0 && !asked.connects_io_queue());
    assert!(matches!(io[..], [only] if only.is_io(IoOpcode::READ)), "{io:?}");
    stops(&fake.address(), "ok connect, ok class, fail discovery", "Name a subsystem");

    fake.script(|asked, answer| {
        if asked.is_io(IoOpcode::READ) {
            *answer = vec![Pdu::response(asked.id(), Status::ACCESS_DENIED, 0)];
        }
    });
    stops(&fake.url(), "ok identify, fail read", &Status::ACCESS_DENIED.to_string());
}

#[test]
fn a_closed_port_is_told_from_another_service() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("tcp://{}", listener.local_addr().unwrap());
    thread::scope(|scope| {
        let served = scope.spawn(|| {
            let mut stream = listener.accept().unwrap().0;
            stream.write_all(&b"HTTP/1.1 400 Bad Request\r\n".repeat(8)).unwrap();
            stream
        });
        stops(&address, "ok route, fail connect", "does not answer as an NVMe target");
        drop(served.join());
    });

    // A port that is ours, and on which nobody listens.
    use rustix::net::{AddressFamily, SocketType, bind, getsockname, socket};
    let closed = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&closed, &std::net::SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let at = std::net::SocketAddr::try_from(getsockname(&closed).unwrap()).unwrap();
    stops(&format!("tcp://{at}"), "ok route, fail connect", "nothing listens");
}

#[test]
fn a_wrong_name_or_a_reservation_stops_at_its_step() {
    let target = Target::new();
    stops(&format!("{}/{NQN}x", target.address()), "fail access", "no such subsystem");
    stops(&target.url(7), "ok access, fail identify", "Name one that it has: 1.");

    let holder = blocking::Namespace::from(connect(&target.url(1), &host(1)));
    holder.reserve(Action::Register { key: 1 }).unwrap();
    holder.reserve(Action::Acquire { key: 1, kind: Kind::ExclusiveAccess }).unwrap();
    stops(&target.url(1), "ok identify, fail read", "another host has reserved it");
}

#[test]
fn every_subsystem_is_tried_and_one_must_have_the_namespace() {
    let drives = [1, 2].map(|id| Drive::new(id, MIB, 512));
    let [a, b, c] = ["a", "b", "c"].map(|name| format!("{NQN}-{name}"));
    let target = Target::serving(&[(&a, &[&drives[0]]), (&b, &[]), (&c, &[&drives[1]])]);
    let (status, steps, _) = steps(&target.address());
    let each = "ok read, ok access, note identify, ok access, ok identify, ok read";
    assert!(status == 0 && steps.ends_with(each), "{steps}");
    let text = succeeded(farblock(&["doctor", &target.address()]).output().unwrap());
    assert_eq!(String::from_utf8(text).unwrap().matches(NQN).count(), 3);
    stops(&format!("{}/3", target.address()), "note identify, fail identify", "no subsystem has");
}

#[test]
fn a_seccomp_filter_is_named_whichever_error_it_gives() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    for errno in [libc::EPERM, libc::ENOSYS] {
        let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            step(BPF_JMP | BPF_JEQ, libc::SYS_io_uring_setup as u32, 1),
            step(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
            step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        ];
        let mut command = farblock(&["doctor"]);
        // SAFETY: the child only makes two system calls, and the kernel copies the program.
        #[expect(unsafe_code)]
        unsafe {
            command.pre_exec(move || {
                let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
                rustix::thread::set_no_new_privs(true)?;
                let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
                match libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                }
            })
        };
        let (status, names, checks) = examine(command);
        assert_eq!((status, &*names[0]), (1, "fail io_uring"));
        assert!(checks[0].to_string().contains("seccomp"), "{}", checks[0]);
    }
}
