//! A Ceph cluster from Debian's packages, on loopback, with cephx.

use std::env;
use std::net::TcpListener;
use std::path::PathBuf;

use crate::{Process, Run, Scratch, Signal, lab, wait_until};

const FSID: &str = "00000000-0000-4000-8000-000000000001";

/// A monitor and some OSDs, with the pool `rbd`. The user `farblock` has the rights that the manual
/// asks for.
pub struct Ceph {
    root: PathBuf,
    osds: Vec<Process>,
    others: Vec<Process>,
    scratch: Scratch,
}

impl Ceph {
    /// The folder of its programs and libraries. Call this before going into the guest.
    pub fn unpack() -> PathBuf {
        lab::unpack(&["ceph-osd", "ceph-mon", "ceph-mgr", "ceph-common"])
    }

    /// One OSD, in memory. This returns once the pool takes I/O.
    pub fn start() -> Self {
        Self::start_with(1, "memstore")
    }

    /// Three OSDs on BlueStore, each with a copy of everything, and a manager.
    pub fn start_replicated() -> Self {
        let mut ceph = Self::start_with(3, "bluestore");
        ceph.others.push(ceph.run("ceph-mgr -d -i x").spawn());
        ceph
    }

    fn start_with(osds: usize, store: &str) -> Self {
        let (root, scratch) = (Self::unpack(), Scratch::new());
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let (libraries, data) = (root.join("usr/lib/x86_64-linux-gnu"), scratch.path(""));
        let (libraries, monitor) = (libraries.display(), format!("[v2:127.0.0.1:{port}]"));
        let settings = format!(
            "[global]
            fsid = {FSID}
            mon host = {monitor}
            keyring = {data}/keyring
            plugin dir = {libraries}/ceph
            erasure code dir = {libraries}/ceph/erasure-code
            osd class dir = {libraries}/rados-classes
            run dir = {data}
            admin socket =
            crash dir = {data}
            log file = /dev/null
            mon cluster log file = /dev/null
            mon cluster log to stderr = false
            mon data = {data}/mon
            mon data avail crit = 0
            mgr data = {data}
            mgr module path = {data}/no-modules
            osd data = {data}/osd-$id
            osd objectstore = {store}
            bluestore block size = 8G
            osd memory target = 1G
            osd pool default size = {osds}
            osd pool default pg num = 8
            osd pool default pgp num = 8
            osd pool default pg autoscale mode = off
            osd crush chooseleaf type = 0
            crush location = root=default host=lab
            [mon]
            debug rocksdb = 0
            [osd]
            public addr = 127.0.0.1
            cluster addr = 127.0.0.1
            debug rocksdb = 0
            [mgr]
            public addr = 127.0.0.1\n"
        );
        // Ceph takes no indented section.
        scratch.file("ceph.conf", settings.replace("  ", ""));
        scratch.folder("no-modules");
        let mut ceph = Self { root, osds: Vec::new(), others: Vec::new(), scratch };
        ceph.make_keys(osds);

        let map = ceph.scratch.path("monmap");
        ceph.run(format!("monmaptool --create --addv a {monitor} --fsid {FSID} {map}")).succeeds();
        ceph.run(format!("ceph-mon --mkfs -i a --monmap {map}")).succeeds();
        ceph.others.push(ceph.run("ceph-mon -d -i a").spawn());
        for id in 0..osds {
            let uuid = format!("{}{id}", &FSID[..FSID.len() - 1]).replace("-8000", "-9000");
            ceph.scratch.folder(&format!("osd-{id}"));
            ceph.run(format!("ceph osd new {uuid}")).succeeds();
            ceph.run(format!("ceph-osd --mkfs -i {id} --osd-uuid {uuid}")).succeeds();
            ceph.osds.push(ceph.run(format!("ceph-osd -d -i {id}")).spawn());
        }
        ceph.run("ceph osd pool create rbd").succeeds();
        ceph.run("rbd pool init rbd").succeeds();
        ceph
    }

    fn make_keys(&self, osds: usize) {
        let daemon = |kind| format!("caps mon = \"allow profile {kind}\"\ncaps osd = \"allow *\"");
        let mut users = vec![
            ("mon.".to_owned(), "caps mon = \"allow *\"".to_owned()),
            ("mgr.x".into(), daemon("mgr")),
            ("client.admin".into(), "caps mon = \"allow *\"\ncaps osd = \"allow *\"".into()),
            (
                "client.farblock".into(),
                "caps mon = \"profile rbd\"\ncaps osd = \"profile rbd pool=rbd\"".into(),
            ),
        ];
        let osd = daemon("osd") + "\ncaps mgr = \"allow profile osd\"";
        users.extend((0..osds).map(|id| (format!("osd.{id}"), osd.clone())));
        let entry = |(name, rights): (String, String)| {
            format!(
                "[{name}]\nkey = {}\n{rights}\n",
                self.run("ceph-authtool --gen-print-key").succeeds().text()
            )
        };
        self.scratch.file("keyring", String::from_iter(users.into_iter().map(entry)));
    }

    /// Its configuration file.
    pub fn conf(&self) -> String {
        self.scratch.path("ceph.conf")
    }

    /// What a program needs as `LD_LIBRARY_PATH` to find librbd, after any card that it has.
    pub fn library_path(&self) -> String {
        let own = format!("{0}:{0}/ceph", self.root.join("usr/lib/x86_64-linux-gnu").display());
        env::var("LD_LIBRARY_PATH").map_or(own.clone(), |first| format!("{first}:{own}"))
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
            .env("CEPH_CONF", self.conf())
    }

    /// The lines of the blocklist: an address, and when its entry ends.
    #[track_caller]
    pub fn blocklist(&self) -> Vec<String> {
        self.run("ceph osd blocklist ls").succeeds().text().lines().map(str::to_owned).collect()
    }

    /// The OSD that answers for an object.
    #[track_caller]
    pub fn primary_of(&self, object: &str) -> usize {
        let place = self.run(format!("ceph osd map rbd {object} -f json")).succeeds().json();
        place["acting_primary"].as_u64().unwrap() as usize
    }

    /// Sends an OSD a signal.
    pub fn signal_osd(&mut self, id: usize, signal: Signal) {
        self.osds[id].signal(signal);
    }

    /// Starts an OSD that has been killed, and waits until it is up.
    #[track_caller]
    pub fn restart_osd(&mut self, id: usize) {
        self.osds[id].wait();
        self.osds[id] = self.run(format!("ceph-osd -d -i {id}")).spawn();
        wait_until("the OSD to be up", || {
            self.run("ceph osd stat -f json").succeeds().json()["num_up_osds"] == self.osds.len()
        });
    }
}
