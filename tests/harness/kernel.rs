//! The kernel's NVMe-oF host and target, in the guest.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use farblock_fabric::Address;
use serde_json::Value;

use crate::initiator::host_id;
use crate::{HOST, NQN, Output, Run, Transport, lab, run, sh, wait_for, wait_until};

/// The discovery log's entries, as `nvme discover` shows them to `host`.
#[track_caller]
pub fn discover(address: &str, host: &str) -> Vec<Value> {
    let log = fabrics("discover -o json", address, host).succeeds().json();
    log["records"].as_array().unwrap().clone()
}

/// `nvme connect`, for a test that expects it to fail.
pub fn connect_command(address: &str, nqn: &str, host: &str) -> Run {
    // Under emulation a healthy target can miss the default timeouts.
    fs::write("/sys/module/nvme_core/parameters/io_timeout", "150").unwrap();
    fabrics(&format!("connect -n {nqn} --reconnect-delay=1 --keep-alive-tmo=60"), address, host)
}

fn fabrics(verb: &str, address: &str, host: &str) -> Run {
    let address: Address = address.parse().unwrap();
    let (transport, ip, port) = (address.transport(), address.host(), address.port());
    run(format!("nvme {verb} -t {transport} -a {ip} -s {port} -q {host} -I {}", host_id(host)))
}

/// A controller of the kernel's host. Dropping it disconnects.
pub struct Host {
    name: String,
    nqn: String,
    reconnects: usize,
}

impl Host {
    /// Connects to [`NQN`] as [`HOST`].
    #[track_caller]
    pub fn connect(address: &str) -> Self {
        Self::connect_with(address, NQN, HOST, "")
    }

    /// Connects with further options of `nvme connect`.
    #[track_caller]
    pub fn connect_with(address: &str, nqn: &str, host: &str, options: &str) -> Self {
        let before = names("/sys/class/nvme");
        connect_command(address, nqn, host).args(options.split_whitespace()).succeeds();
        let name = names("/sys/class/nvme").difference(&before).next().unwrap().clone();
        Self { reconnects: reconnects(&name), name, nqn: nqn.to_owned() }
    }

    /// The controller's device, such as `/dev/nvme1`.
    pub fn device(&self) -> String {
        format!("/dev/{}", self.name)
    }

    /// One of the controller's attributes in sysfs.
    pub fn attribute(&self, name: &str) -> String {
        attribute(format!("/sys/class/nvme/{}/{name}", self.name)).unwrap()
    }

    /// The block device of a namespace, once it has appeared.
    #[track_caller]
    pub fn disk(&self, nsid: u32) -> String {
        let is_it = |name: &String| {
            let has = |key, value: &str| {
                attribute(format!("/sys/block/{name}/{key}")).is_some_and(|found| found == value)
            };
            has("hidden", "0")
                && has("nsid", &nsid.to_string())
                && has("device/subsysnqn", &self.nqn)
        };
        wait_for("the namespace's disk", || {
            let path = format!("/dev/{}", names("/sys/block").into_iter().find(is_it)?);
            fs::File::open(&path).is_ok().then_some(path)
        })
    }

    /// Waits until the kernel has this ANA state for its path to its first namespace.
    #[track_caller]
    pub fn wait_for_ana_state(&self, state: &str) {
        let folder = format!("/sys/class/nvme/{}", self.name);
        wait_until(&format!("{} to be {state}", self.name), || {
            let state_of = |name| attribute(format!("{folder}/{name}/ana_state"));
            names(&folder).into_iter().find_map(state_of).is_some_and(|found| found == state)
        });
    }

    /// Runs `nvme VERB CONTROLLER OPTIONS...`, given `VERB OPTIONS...`.
    pub fn nvme(&self, line: &str) -> Run {
        let (verb, options) = line.split_once(' ').unwrap_or((line, ""));
        run(format!("nvme {verb} {} {options}", self.device()))
    }

    /// Runs a command like [`Self::nvme`], and gives its report as JSON.
    #[track_caller]
    pub fn report(&self, line: &str) -> Value {
        self.nvme(line).args(["-o", "json"]).succeeds().json()
    }

    /// Expects that the kernel never had to reconnect, which would hide a fault from its users.
    #[track_caller]
    pub fn assert_undisturbed(&self) {
        assert_eq!(reconnects(&self.name), self.reconnects, "the kernel had to reconnect");
        assert_eq!(self.attribute("state"), "live");
    }

    /// Waits until the controller is connected, as after a restart of its target.
    #[track_caller]
    pub fn wait_until_live(&self) {
        wait_until("the kernel to reconnect", || self.attribute("state") == "live");
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // A controller that is stuck would block this for ever, and hide every log.
            let stuck = "for task in $(grep -l ') D ' /proc/[0-9]*/stat); do cat ${task%stat}{comm,stack}; done";
            return eprintln!("--- blocked tasks\n{}", run("bash -c").arg(stuck).output().text());
        }
        let _ = fs::write(format!("/sys/class/nvme/{}/delete_controller", self.name), "1");
    }
}

fn reconnects(controller: &str) -> usize {
    run("dmesg").succeeds().text().matches(&format!("{controller}: Reconnecting")).count()
}

/// The NVMe status, without its flags, with which a command of `nvme` failed.
#[track_caller]
pub fn status_of(output: &Output) -> u16 {
    let status = output.stderr.split_once("NVMe status").and_then(|(_, rest)| {
        let (digits, _) = rest.rsplit_once("(0x")?.1.split_once(')')?;
        u16::from_str_radix(digits, 16).ok()
    });
    status.unwrap_or_else(|| panic!("expected an NVMe status from {output}")) & 0x7ff
}

/// An attribute of a block device in sysfs, such as `queue/write_cache`.
#[track_caller]
pub fn disk_attribute(disk: &str, name: &str) -> String {
    let disk = fs::canonicalize(disk).unwrap();
    attribute(Path::new("/sys/block").join(disk.file_name().unwrap()).join(name)).unwrap()
}

fn attribute(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

fn names(folder: &str) -> BTreeSet<String> {
    fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect()
}

/// The kernel's target, with one namespace, at [`lab::address`] on both transports.
pub struct Target(());

impl Target {
    const ROOT: &str = "/sys/kernel/config/nvmet";

    /// Serves a drive or file as namespace 1 of [`NQN`], to any host.
    #[track_caller]
    pub fn start(path: &str) -> Self {
        Self::start_at(path, &lab::TRANSPORTS.map(lab::address))
    }

    /// Like [`Self::start`], at these addresses. They become its ports 0, 1 and so on.
    #[track_caller]
    pub fn start_at(path: &str, addresses: &[String]) -> Self {
        sh("modprobe -a nvmet nvmet-rdma nvmet-tcp");
        let target = Self(());
        Self::make(&format!("subsystems/{NQN}"), &[("attr_allow_any_host", "1")]);
        target.add_namespace(1, path);
        for (port, address) in addresses.iter().enumerate() {
            let address: Address = address.parse().unwrap();
            let settings = [
                ("addr_trtype", &*address.transport().to_string()),
                ("addr_adrfam", "ipv4"),
                ("addr_traddr", address.host()),
                ("addr_trsvcid", &address.port().to_string()),
            ];
            Self::make(&format!("ports/{port}"), &settings);
            target.open_port(port);
        }
        target
    }

    /// Serves one more drive or file.
    pub fn add_namespace(&self, id: u32, path: &str) {
        let folder = format!("subsystems/{NQN}/namespaces/{id}");
        Self::make(&folder, &[("device_path", path), ("enable", "1")]);
    }

    /// Stops serving a namespace.
    pub fn remove_namespace(&self, id: u32) {
        fs::remove_dir(format!("{}/subsystems/{NQN}/namespaces/{id}", Self::ROOT)).unwrap();
    }

    /// Sets an attribute of the subsystem, such as `namespaces/1/revalidate_size`.
    pub fn set(&self, name: &str, value: &str) {
        fs::write(format!("{}/subsystems/{NQN}/{name}", Self::ROOT), value).unwrap();
    }

    /// Lets only [`HOST`] in from now on.
    pub fn allow_only_the_host(&self) {
        self.set("attr_allow_any_host", "0");
        Self::make(&format!("hosts/{HOST}"), &[]);
        let link = format!("{}/subsystems/{NQN}/allowed_hosts/{HOST}", Self::ROOT);
        symlink(format!("{}/hosts/{HOST}", Self::ROOT), link).unwrap();
    }

    /// Sets an attribute of [`HOST`], such as `dhchap_key`.
    #[track_caller]
    pub fn set_for_host(&self, name: &str, value: &str) {
        fs::write(format!("{}/hosts/{HOST}/{name}", Self::ROOT), value).unwrap();
    }

    /// Sets the ANA state of every namespace at a port, such as `non-optimized`.
    pub fn set_ana_state(&self, port: usize, state: &str) {
        fs::write(format!("{}/ports/{port}/ana_groups/1/ana_state", Self::ROOT), state).unwrap();
    }

    /// Makes a port require TLS, or with `treq` as `not required` only offer it.
    pub fn set_tls(&self, port: usize, treq: &str) {
        self.close_port(port);
        for (name, value) in [("addr_tsas", "tls1.3"), ("addr_treq", treq)] {
            fs::write(format!("{}/ports/{port}/{name}", Self::ROOT), value).unwrap();
        }
        self.open_port(port);
    }

    /// Stops listening at a port, and ends its connections.
    pub fn close_port(&self, port: usize) {
        fs::remove_file(format!("{}/ports/{port}/subsystems/{NQN}", Self::ROOT)).unwrap();
    }

    /// Listens at a port that was closed.
    pub fn open_port(&self, port: usize) {
        let link = format!("{}/ports/{port}/subsystems/{NQN}", Self::ROOT);
        symlink(format!("{}/subsystems/{NQN}", Self::ROOT), link).unwrap();
    }

    /// Its namespace, as `farblock` names it.
    pub fn namespace(&self, transport: Transport) -> String {
        format!("{}/{NQN}/1", lab::address(transport))
    }

    fn make(folder: &str, settings: &[(&str, &str)]) {
        let folder = Path::new(Self::ROOT).join(folder);
        fs::create_dir(&folder).unwrap();
        for (name, value) in settings {
            fs::write(folder.join(name), value).unwrap_or_else(|error| panic!("{name}: {error}"));
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        let script = "rm ports/*/subsystems/* subsystems/*/allowed_hosts/*
             rmdir ports/* subsystems/*/namespaces/* subsystems/* hosts/*";
        run("bash -c").arg(script).within(Self::ROOT).output();
    }
}
