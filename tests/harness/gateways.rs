//! Several `farblockd` that serve one pool in Ceph.

use std::env;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use serde_json::Value;

use crate::card::{self, Card, Profile};
use crate::fixtures::volumes::{pool, show};
use crate::{
    Ceph, Run, Scratch, Serve, Target, binaries, lab, repository, run, sh, wait_for, wait_until,
};

const ISOLATED_VARIABLE: &str = "FARBLOCK_ISOLATED";

/// The gateways of the pool `cluster`. The one at index 0 is gateway 1.
pub struct Gateways {
    all: Vec<Target>,
    /// Their cluster.
    pub ceph: Ceph,
    scratch: Scratch,
}

impl Gateways {
    /// Runs `case` on the stand-in card and in a network of its own, where gateways can be cut off,
    /// by running the calling test again. It must be all that the test does.
    pub fn isolated(case: impl FnOnce()) {
        if env::var_os(ISOLATED_VARIABLE).is_some() {
            Self::ip("link set lo up");
            return case();
        }
        Ceph::unpack();
        let test = Run::new("unshare")
            .args(["--map-root-user", "--net"])
            .arg(env::current_exe().unwrap())
            .args(["--exact", &lab::test_name(), "--include-ignored", "--nocapture"])
            .env(binaries::VARIABLE, binaries())
            .env(lab::CACHE_VARIABLE, lab::cache())
            .env(ISOLATED_VARIABLE, "1")
            .deadline(Duration::from_secs(1800));
        let card = Card::new(Profile::ConnectxRoce);
        let output = card.plug(test).succeeds().text();
        assert!(output.contains("ok. 1 passed"), "no test ran:\n{output}");
        println!("{output}");
    }

    /// Runs `ip` with the words of `line`, in an isolated test.
    #[track_caller]
    pub fn ip(line: &str) {
        assert!(env::var_os(ISOLATED_VARIABLE).is_some(), "this is the machine's own network");
        sh(format!("{}/tools/usr/bin/busybox ip {line}", lab::cache().display()));
    }

    /// Starts gateways that have these leases, in seconds.
    #[track_caller]
    pub fn start(ceph: Ceph, leases: &[u32]) -> Self {
        let mut gateways = Self { all: Vec::new(), ceph, scratch: Scratch::new() };
        leases.iter().for_each(|&lease| gateways.add(lease, &[]));
        gateways
    }

    /// Starts one more, at `listeners` if there are any, and waits until it serves.
    #[track_caller]
    pub fn add(&mut self, lease: u32, listeners: &[&str]) {
        let (index, conf) = (self.all.len(), self.ceph.conf());
        let mut wrapper =
            vec!["env".into(), format!("LD_LIBRARY_PATH={}", self.ceph.library_path())];
        if env::var_os(ISOLATED_VARIABLE).is_some() {
            let (source_file, library) =
                ("tests/harness/source_address.c", self.scratch.path(&format!("{index}.so")));
            run(format!("cc -Wall -Werror -shared -fPIC -o {library}"))
                .arg(repository().join(source_file))
                .succeeds();
            wrapper.extend([
                format!("LD_PRELOAD={library}"),
                format!("SOURCE_ADDRESS={}", source(index)),
            ]);
            self.reconnect(index);
        }
        let own = match lab::is_guest() {
            true => lab::TRANSPORTS.map(|it| format!("{it}://{}:{}", lab::IP, 4420 + index)).into(),
            false if card::is_plugged() => vec![card::ADDRESS.into(), "tcp://127.0.0.1:0".into()],
            false => Vec::new(),
        };
        let own = Vec::from_iter(own.iter().map(String::as_str));
        let mut serve = Serve::config(&format!(
            "[[pool]]\nname = 'cluster'\nrbd = 'rbd'\nceph_conf = '{conf}'\nceph_user = 'farblock'\nlease = {lease}\n"
        ));
        if let Some(listeners) = [listeners, &own].into_iter().find(|it| !it.is_empty()) {
            serve = serve.listen(listeners);
        }
        self.all.push(serve.through(&Vec::from_iter(wrapper.iter().map(String::as_str))).start());
        self.wait_until_serving(index);
    }

    /// Each of them.
    pub fn iter(&self) -> impl Iterator<Item = &Target> {
        self.all.iter()
    }

    /// What one of them says of the gateways and the groups.
    #[track_caller]
    pub fn cluster(&self, index: usize) -> Value {
        pool(&self[index])["cluster"].clone()
    }

    /// Waits until a gateway has joined, and has a lease.
    #[track_caller]
    pub fn wait_until_serving(&self, index: usize) {
        wait_until("the gateway to serve", || {
            let cluster = self.cluster(index);
            cluster["has_lease"] == true && cluster["gateways"][index]["state"] == "serving"
        });
    }

    /// The index of the gateway that serves a volume, by the word of the one at `witness`.
    #[track_caller]
    pub fn server_of(&self, witness: usize, volume: &str) -> usize {
        wait_for("a gateway to serve it", || show(&self[witness], volume)["gateway"].as_u64())
            as usize
            - 1
    }

    /// Waits until no gateway has two groups more than another, or is without a lease.
    #[track_caller]
    pub fn wait_until_even(&self) {
        (0..self.all.len()).for_each(|index| self.wait_until_serving(index));
        wait_until("the groups to be spread evenly", || {
            let cluster = self.cluster(0);
            let count = |it: &Value| it["groups"].as_array().unwrap().len();
            let counts = Vec::from_iter(cluster["gateways"].as_array().unwrap().iter().map(count));
            counts.iter().sum::<usize>() == count(&cluster)
                && counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1
        });
    }

    /// Stops all packets between a gateway and Ceph, with no sign of that at either end.
    #[track_caller]
    pub fn cut_off(&self, index: usize) {
        Self::ip(&format!("address del {}/32 dev lo", source(index)));
    }

    /// Undoes [`Gateways::cut_off`].
    #[track_caller]
    pub fn reconnect(&self, index: usize) {
        Self::ip(&format!("address add {}/32 dev lo", source(index)));
    }

    /// How much a gateway has written to its sockets that Ceph has not received.
    pub fn unsent_bytes(&self, index: usize) -> u32 {
        let own = procfs::net::tcp().unwrap().into_iter();
        own.filter(|it| it.local_address.ip().to_string() == source(index))
            .map(|it| it.tx_queue)
            .sum()
    }
}

/// The address from which a gateway reaches Ceph.
fn source(index: usize) -> String {
    format!("198.51.100.{}", index + 1)
}

impl Index<usize> for Gateways {
    type Output = Target;

    fn index(&self, index: usize) -> &Target {
        &self.all[index]
    }
}

impl IndexMut<usize> for Gateways {
    fn index_mut(&mut self, index: usize) -> &mut Target {
        &mut self.all[index]
    }
}
