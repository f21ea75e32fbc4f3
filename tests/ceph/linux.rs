//! Linux's multipath host in a guest, which writes to a volume of gateways outside it.
//!
//! The test that makes one is run again in the guest, and calls [`serve`] there.

use std::io::{self, BufRead, PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::{env, thread};

use farblock_tests::data::Direct;
use farblock_tests::{Gateways, HOST, Load, Process, Run, kernel, repository, wait_until};

pub struct LinuxHost {
    guest: Process,
    input: PipeWriter,
    asked: usize,
}

impl LinuxHost {
    /// Returns once its load is under way, with a path to each gateway.
    pub fn start(gateways: &Gateways, nqn: &str) -> Self {
        let (reader, input) = io::pipe().unwrap();
        let addresses =
            Vec::from_iter(gateways.iter().map(|it| it.tcp().replace("127.0.0.1", "192.0.2.2")));
        let guest = Run::new(repository().join("tests/lab/guest"))
            .args(["--loopback", "--stdin", "--cpus", "1", "--timeout", "1800", "env"])
            .arg(format!("PATHS={nqn} {}", addresses.join(" ")))
            .arg(env::current_exe().unwrap())
            .args([
                "--exact",
                thread::current().name().unwrap(),
                "--include-ignored",
                "--nocapture",
            ])
            .input_from(OwnedFd::from(reader).into())
            .spawn();
        let mut host = Self { guest, input, asked: 0 };
        host.wait_for_progress();
        host
    }

    #[track_caller]
    pub fn wait_for_progress(&mut self) {
        self.ask("go on");
    }

    /// Ends the load, and has what it wrote checked.
    #[track_caller]
    pub fn finish(mut self) {
        self.ask("finish");
        self.guest.wait().exited(0);
    }

    #[track_caller]
    fn ask(&mut self, line: &str) {
        writeln!(self.input, "{line}").unwrap();
        self.asked += 1;
        wait_until("Linux's load", || {
            let (is_running, output) = (self.guest.is_running(), self.guest.stdout());
            let output = String::from_utf8_lossy(&output);
            let is_done = output.matches("done\n").count() == self.asked;
            assert!(is_done || is_running, "the guest has ended:\n{output}");
            is_done
        });
    }
}

pub fn serve() {
    let paths = env::var("PATHS").unwrap();
    let (nqn, addresses) = paths.split_once(' ').unwrap();
    let connect = |address| {
        kernel::Host::connect_with(address, nqn, HOST, "--keep-alive-tmo=15 --ctrl-loss-tmo=-1")
    };
    let hosts = Vec::from_iter(addresses.split(' ').map(connect));
    let disk = hosts[0].disk(1);
    let load = Load::start(&disk);
    for _ in io::stdin().lock().lines().take_while(|line| line.as_ref().unwrap() != "finish") {
        load.wait_for_progress();
        println!("done");
    }
    Direct::open(&disk).assert_holds(0, &load.finish());
    println!("done");
}
