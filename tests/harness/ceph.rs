//! A Ceph cluster from Debian's packages, on loopback, outside the guest.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

use crate::{Process, Run, Scratch, lab};

/// One monitor and one OSD in memory, with the pool `rbd`.
pub struct Ceph {
    root: PathBuf,
    _daemons: Vec<Process>,
    scratch: Scratch,
}

impl Ceph {
    /// Returns once the pool takes I/O.
    pub fn start() -> Self {
        const FSID: &str = "00000000-0000-4000-8000-000000000001";
        let (root, scratch) =
            (lab::unpack(&["ceph-osd", "ceph-mon", "ceph-common"]), Scratch::new());
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (libraries, data) = (root.join("usr/lib/x86_64-linux-gnu"), scratch.path(""));
        let (libraries, monitor) = (libraries.display(), format!("[v2:127.0.0.1:{port}]"));
        let settings = format!(
            "[global]
            fsid = {FSID}
            mon host = {monitor}
            public addr = 127.0.0.1
            auth cluster required = none
            auth service required = none
            auth client required = none
            ms mon client mode = crc
            plugin dir = {libraries}/ceph
            erasure code dir = {libraries}/ceph/erasure-code
            osd class dir = {libraries}/rados-classes
            run dir = {data}
            admin socket =
            crash dir = {data}
            log file = /dev/null
            mon cluster log file = /dev/null
            mon data = {data}/mon
            mon data avail crit = 0
            osd data = {data}/osd
            osd objectstore = memstore
            osd pool default size = 1
            osd pool default pg num = 8
            osd pool default pgp num = 8
            osd crush chooseleaf type = 0\n"
        );
        scratch.file("ceph.conf", settings);
        let mut ceph = Self { root, _daemons: Vec::new(), scratch };
        let map = ceph.scratch.path("monmap");
        ceph.run(format!("monmaptool --create --addv a {monitor} --fsid {FSID} {map}")).succeeds();
        ceph.run(format!("ceph-mon --mkfs -i a --monmap {map}")).succeeds();
        ceph._daemons.push(ceph.run("ceph-mon -d -i a").spawn());
        fs::create_dir(ceph.scratch.path("osd")).unwrap();
        ceph.run(format!("ceph osd new {FSID}")).succeeds();
        ceph.run(format!("ceph-osd --mkfs -i 0 --osd-uuid {FSID}")).succeeds();
        ceph._daemons.push(ceph.run("ceph-osd -d -i 0").spawn());
        ceph.run("ceph osd pool create rbd").succeeds();
        ceph.run("rbd pool init rbd").succeeds();
        ceph
    }

    /// One of Ceph's programs for this cluster, with the words of `line`.
    pub fn run(&self, line: impl AsRef<str>) -> Run {
        let mut words = line.as_ref().split_whitespace();
        let [libraries, python] = ["x86_64-linux-gnu", "python3/dist-packages"]
            .map(|it| self.root.join("usr/lib").join(it));
        let program = self.root.join("usr/bin").join(words.next().expect("a program"));
        // `ceph` is a script for Debian's Python, which is unpacked only if this machine lacks it.
        let interpreters = [self.root.join("usr/bin/python3"), "/usr/bin/python3".into()];
        let run = match program.ends_with("ceph") {
            true => Run::new(interpreters.iter().find(|it| it.exists()).unwrap()).arg(program),
            false => Run::new(program),
        };
        run.args(words)
            .env("LD_LIBRARY_PATH", format!("{0}:{0}/ceph", libraries.display()))
            .env("PYTHONPATH", python)
            .env("CEPH_CONF", self.scratch.path("ceph.conf"))
    }
}
