//! The targets, each with one namespace that has been written beforehand.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use farblock_nvme::auth::Hash;
use farblock_nvme::tls::TlsKey;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::crowd::Crowd;
use crate::work::Backend;
use crate::{End, Setup, loads};

pub const NQN: &str = "nqn.2026-12.org.example:compare";
pub const HOST: &str = "nqn.2026-12.org.example:compare-host";
pub const OTHER_HOST: &str = "nqn.2026-12.org.example:compare-other-host";

/// How many hosts there are besides those two.
pub const FLEET: u8 = 16;

pub fn fleet_host(number: u8) -> String {
    format!("{HOST}-{number}")
}

const START_LIMIT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Server {
    Farblock,
    Spdk,
    Kernel,
    /// Farblock, with many idle connections.
    Crowded,
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Farblock => "farblockd",
            Self::Spdk => "nvmf_tgt",
            Self::Kernel => "kernel",
            Self::Crowded => "crowded farblockd",
        })
    }
}

/// A running target. Dropping it takes it down.
pub struct Served {
    pub server: Server,
    pub port: u16,
    pub crowd: Option<Crowd>,
    tls: bool,
    process: Option<Child>,
    /// The directories and links made in configfs, in the order of their creation.
    made: Vec<PathBuf>,
}

/// Makes the file that the targets and fio share, with every block allocated and written.
pub fn write_file(setup: &Setup) -> Result<()> {
    let (mut file, chunk) = (File::create(setup.file())?, vec![0x5a; 1 << 20]);
    (0..setup.namespace_bytes(Backend::File) >> 20).try_for_each(|_| file.write_all(&chunk))?;
    file.sync_all()?;
    Ok(rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?)
}

impl Served {
    fn new(server: Server) -> Self {
        Self {
            server,
            port: 14420 + server as u16,
            crowd: None,
            tls: false,
            process: None,
            made: Vec::new(),
        }
    }

    /// `farblockd` with these `[[subsystem]]` tables. It is not stopped between turns.
    pub fn with_subsystems(setup: &Setup, subsystems: &str) -> Result<Self> {
        let mut served = Self::new(Server::Farblock);
        served.launch_farblock(setup, subsystems).map(|()| served)
    }

    pub fn start(setup: &Setup, server: Server, backend: Backend) -> Result<Self> {
        let mut served = Self::new(server);
        match server {
            Server::Farblock | Server::Crowded => served.farblock(setup, backend),
            Server::Spdk => served.spdk(setup, backend),
            Server::Kernel => served.kernel(setup),
        }
        .with_context(|| format!("cannot start {server}"))?;
        if backend == Backend::Memory {
            served.while_running(|| loads::fill(setup, served.port))?;
        }
        if let (Server::Crowded, Some(process)) = (server, &served.process) {
            served.crowd =
                Some(served.while_running(|| Crowd::gather(setup, served.port, process.id()))?);
        }
        Ok(served)
    }

    /// A target with a namespace in memory, at a listener that requires TLS.
    pub fn with_tls(setup: &Setup, server: Server) -> Result<Self> {
        if !setup.tls_key_file().exists() {
            // SPDK takes a line break for a part of the key.
            let mut file = File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(setup.tls_key_file())?;
            file.write_all(TlsKey::generate(Hash::Sha256).reveal().as_bytes())?;
        }
        let mut served = Self::new(server);
        served.tls = true;
        match server {
            Server::Spdk => served.spdk(setup, Backend::Memory),
            _ => served.farblock(setup, Backend::Memory),
        }
        .with_context(|| format!("cannot start {server}"))?;
        served.while_running(|| loads::fill_with_tls(setup, served.port))?;
        Ok(served)
    }

    pub fn process_id(&self) -> Option<u32> {
        self.process.as_ref().map(Child::id)
    }

    /// SPDK spins, so every target is stopped except during its own turn.
    pub fn while_running<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<T> {
        let signal = |signal| {
            self.process.iter().try_for_each(|it| kill_process(Pid::from_child(it), signal))
        };
        signal(Signal::CONT)?;
        let outcome = load();
        signal(Signal::STOP)?;
        outcome
    }

    fn farblock(&mut self, setup: &Setup, backend: Backend) -> Result<()> {
        let medium = match backend {
            Backend::Memory => format!("memory = '{}'", setup.namespace_bytes(backend)),
            Backend::File => "path = 'disk.img'".into(),
        };
        let block_size = setup.block_bytes();
        let hosts = (1..=FLEET).map(fleet_host).chain([HOST, OTHER_HOST].map(String::from));
        let key = if self.tls { ", tls_key_file = 'host.tls'" } else { "" };
        let hosts = Vec::from_iter(hosts.map(|nqn| format!("{{ nqn = '{nqn}'{key} }}"))).join(", ");
        let subsystem = format!(
            "[[subsystem]]\nnqn = '{NQN}'\nhost = [{hosts}]\n\
             [[subsystem.namespace]]\nid = 1\n{medium}\nblock_size = {block_size}\nwrite_cache = 'back'\n"
        );
        self.launch_farblock(setup, &subsystem)
    }

    fn launch_farblock(&mut self, setup: &Setup, subsystems: &str) -> Result<()> {
        let (port, cores, address) = (self.port, &setup.target_cores, setup.address(self.port));
        let tls = if self.tls { "tls = true\n" } else { "" };
        let config = format!(
            "state_dir = 'state-{port}'\ncores = {cores:?}\n\
             [[listener]]\naddress = '{address}'\n{tls}{subsystems}"
        );
        let mut command = setup.command(End::Target, &setup.arguments.binaries.join("farblockd"));
        self.launch(setup, command.args(["serve", "--config"]), &config, "listening on")
    }

    fn spdk(&mut self, setup: &Setup, backend: Backend) -> Result<()> {
        let call = |method: &str, params| json!({ "method": method, "params": params });
        let block_size = setup.block_bytes();
        let disk = match backend {
            Backend::Memory => {
                let blocks = setup.namespace_bytes(backend) / u64::from(block_size);
                call(
                    "bdev_malloc_create",
                    json!({ "name": "disk", "block_size": block_size, "num_blocks": blocks }),
                )
            }
            Backend::File => call(
                "bdev_aio_create",
                json!({ "name": "disk", "block_size": block_size, "filename": setup.file() }),
            ),
        };
        let family = if setup.ip().is_ipv4() { "IPv4" } else { "IPv6" };
        let (trtype, trsvcid) = (setup.transport(), self.port.to_string());
        let address =
            json!({ "trtype": trtype, "adrfam": family, "traddr": setup.ip(), "trsvcid": trsvcid });
        let (mut host, mut keys) = (json!({ "nqn": NQN, "host": HOST }), Vec::new());
        if self.tls {
            host["psk"] = "key".into();
            let path = fs::canonicalize(setup.tls_key_file())?;
            keys.push(call("keyring_file_add_key", json!({ "name": "key", "path": path })));
        }
        let fabric = [
            call("nvmf_create_transport", json!({ "trtype": trtype, "max_queue_depth": 256 })),
            call("nvmf_create_subsystem", json!({ "nqn": NQN })),
            call("nvmf_subsystem_add_host", host),
            call(
                "nvmf_subsystem_add_ns",
                json!({ "nqn": NQN, "namespace": { "nsid": 1, "bdev_name": "disk" } }),
            ),
            call(
                "nvmf_subsystem_add_listener",
                json!({ "nqn": NQN, "listen_address": address, "secure_channel": self.tls }),
            ),
        ];
        let config = json!({ "subsystems": [
            { "subsystem": "keyring", "config": keys },
            { "subsystem": "bdev", "config": [disk] },
            { "subsystem": "nvmf", "config": fabric },
        ] });
        // SPDK registers all of its memory, and on Soft-RoCE that fails with 1280 MiB.
        let spare = if setup.arguments.rdma.is_some() { 704 } else { 1024 };
        let megabytes = ((setup.namespace_bytes(backend) >> 20) + spare).to_string();
        let mut command = Command::new(setup.spdk("nvmf_tgt")?);
        command.args(["--no-huge", "--no-pci", "--no-rpc-server", "--disable-cpumask-locks"]);
        command.args(["--num-trace-entries", "0", "-s", &megabytes]);
        command.args(["-m", &format!("[{}]", setup.target_cores[0]), "-c"]);
        self.launch(setup, &mut command, &config.to_string(), "Listening on")
    }

    /// Starts `command` with a file that holds `config`, and waits until it has logged `ready`.
    fn launch(
        &mut self,
        setup: &Setup,
        command: &mut Command,
        config: &str,
        ready: &str,
    ) -> Result<()> {
        let path = |kind| setup.scratch.path().join(format!("{}.{kind}", self.server));
        let (config_path, log_path) = (path("config"), path("log"));
        fs::write(&config_path, config)?;
        let log = File::create(&log_path)?;
        let process = self
            .process
            .insert(command.arg(config_path).stdout(log.try_clone()?).stderr(log).spawn()?);
        let start = Instant::now();
        loop {
            let log = fs::read_to_string(&log_path)?;
            if log.contains(ready) {
                return Ok(());
            }
            if let Some(status) = process.try_wait()? {
                bail!("it ended with {status}, and logged:\n{log}");
            }
            ensure!(start.elapsed() < START_LIMIT, "it did not get ready, and logged:\n{log}");
            thread::sleep(Duration::from_millis(50));
        }
    }

    /// Configures nvmet, which chooses its own cores. Its disk is a memory-backed null_blk device.
    fn kernel(&mut self, setup: &Setup) -> Result<()> {
        for module in [&["nvmet-rdma"][..], &["null_blk", "nr_devices=0"]] {
            ensure!(Command::new("modprobe").args(module).status()?.success(), "modprobe failed");
        }
        let megabytes = (setup.namespace_bytes(Backend::Memory) >> 20).to_string();
        let disk =
            [("size", &*megabytes), ("blocksize", "4096"), ("memory_backed", "1"), ("power", "1")];
        self.make("nullb/compare", &disk)?;
        let (subsystem, port) =
            (format!("nvmet/subsystems/{NQN}"), format!("nvmet/ports/{}", self.port));
        let host = self.make(&format!("nvmet/hosts/{HOST}"), &[])?;
        let folder = self.make(&subsystem, &[])?;
        self.link(host, folder.join("allowed_hosts").join(HOST))?;
        self.make(
            &format!("{subsystem}/namespaces/1"),
            &[("device_path", "/dev/compare"), ("enable", "1")],
        )?;
        let (ip, service) = (setup.ip().to_string(), self.port.to_string());
        let family = if setup.ip().is_ipv4() { "ipv4" } else { "ipv6" };
        let address = [
            ("addr_trtype", "rdma"),
            ("addr_adrfam", family),
            ("addr_traddr", &ip),
            ("addr_trsvcid", &service),
        ];
        let port = self.make(&port, &address)?;
        self.link(folder, port.join("subsystems").join(NQN))
    }

    fn make(&mut self, name: &str, settings: &[(&str, &str)]) -> Result<PathBuf> {
        let folder = PathBuf::from("/sys/kernel/config").join(name);
        fs::create_dir(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        self.made.push(folder.clone());
        for (key, value) in settings {
            fs::write(folder.join(key), value).with_context(|| format!("cannot set {key}"))?;
        }
        Ok(folder)
    }

    fn link(&mut self, to: PathBuf, at: PathBuf) -> Result<()> {
        symlink(to, &at)?;
        self.made.push(at);
        Ok(())
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            _ = process.kill().and_then(|()| process.wait());
        }
        for path in self.made.iter().rev() {
            _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}
