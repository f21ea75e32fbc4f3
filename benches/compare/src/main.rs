//! Runs the contenders in turn, several rounds, and prints medians, spread and ratios.
//!
//! A target has one core and its initiator another. Only ratios within one run mean much.

#![forbid(unsafe_code)]

mod apis;
mod bare;
mod bindings;
mod costs;
mod crowd;
mod fuse;
mod hosts;
mod loads;
mod pacing;
mod queues;
mod sharing;
mod subsystems;
mod table;
mod targets;
mod volumes;
mod work;

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use farblock::WriteCache;
use farblock_fabric::cores;

use self::targets::{NQN, Served, Server};
use self::work::{Backend, Contest, Sample, Work};

/// Measures Farblock beside its peers.
#[derive(Parser)]
struct Arguments {
    /// The folder with farblockd, farblock and farblock-bench.
    binaries: PathBuf,
    /// A folder with SPDK's nvmf_tgt and spdk_nvme_perf.
    #[arg(long)]
    spdk: Option<PathBuf>,
    /// The source folder of a fio that is built there, to try Farblock's engine with. The stand-in
    /// needs one that was configured with --disable-rdma --disable-rados --disable-rbd.
    #[arg(long)]
    fio_source: Option<PathBuf>,
    /// Use RDMA, at this address of this machine. Needs root, for the kernel's target.
    #[arg(long, value_name = "IP")]
    rdma: Option<IpAddr>,
    /// Use RDMA on the stand-in card, which must be in LD_LIBRARY_PATH.
    #[arg(long, conflicts_with = "rdma")]
    stand_in: bool,
    /// Count each end's instructions instead, on the stand-in. Needs a recent valgrind.
    #[arg(long, requires = "stand_in")]
    costs: bool,
    /// List what two workers both write instead, on the stand-in. Needs valgrind and addr2line.
    #[arg(long, requires = "stand_in")]
    sharing: bool,
    /// How often each contender runs each work.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each of those runs is.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Only the works whose names have this in them. It can be repeated.
    #[arg(long, default_value = "")]
    only: Vec<String>,
    /// Measure caps and `max_depth` instead.
    #[arg(long)]
    limits: bool,
    /// Measure the threads, descriptors and memory of a mount of N subsystems instead.
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "1000")]
    subsystems: Option<usize>,
    /// Measure a volume's I/O, and what N volumes and N subsystems cost the daemon, instead.
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "10000", value_parser = clap::value_parser!(u32).range(50..))]
    volumes: Option<u32>,
    /// Make those volumes in this thin pool, and not in a folder.
    #[arg(long, value_name = "GROUP/POOL", requires = "volumes")]
    lvm: Option<String>,
    /// Where to put the file that is served.
    #[arg(long, default_value = ".")]
    folder: PathBuf,
}

/// What every contender is given.
struct Setup {
    arguments: Arguments,
    scratch: tempfile::TempDir,
    /// One, unless what workers share is measured.
    target_cores: Vec<usize>,
    initiator_core: usize,
    /// The end that runs under valgrind, and its options.
    valgrind: Option<(End, Vec<String>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum End {
    Target,
    Initiator,
}

impl Setup {
    fn transport(&self) -> &'static str {
        if self.arguments.rdma.is_some() || self.arguments.stand_in { "rdma" } else { "tcp" }
    }

    fn ip(&self) -> IpAddr {
        self.arguments.rdma.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// On the stand-in, memory is small enough for the cache, so that its copy hides little.
    fn namespace_bytes(&self, backend: Backend) -> u64 {
        match backend {
            Backend::Memory if self.arguments.stand_in => 4 << 20,
            _ if self.arguments.rdma.is_some() => 256 << 20,
            _ => 1 << 30,
        }
    }

    fn block_bytes(&self) -> u32 {
        if self.arguments.stand_in { 512 } else { 4096 }
    }

    fn command(&self, end: End, program: &Path) -> Command {
        let Some((_, options)) = self.valgrind.as_ref().filter(|(which, _)| *which == end) else {
            return Command::new(program);
        };
        let mut command = Command::new("valgrind");
        command.arg("--fair-sched=yes").args(options).arg(program);
        command
    }

    fn address(&self, port: u16) -> String {
        format!("{}://{}", self.transport(), SocketAddr::new(self.ip(), port))
    }

    fn namespace(&self, port: u16) -> String {
        format!("{}/{NQN}/1", self.address(port))
    }

    fn file(&self) -> PathBuf {
        self.scratch.path().join("disk.img")
    }

    fn tls_key_file(&self) -> PathBuf {
        self.scratch.path().join("host.tls")
    }

    fn fio(&self) -> PathBuf {
        self.arguments.fio_source.clone().unwrap_or_default().join("fio")
    }

    fn spdk(&self, program: &str) -> Result<PathBuf> {
        Ok(self.arguments.spdk.as_ref().context("no folder with SPDK was given")?.join(program))
    }

    /// The first contender is the baseline for the others.
    fn contenders(&self, work: &Work) -> Vec<Contender> {
        let (has_spdk, mut all) = (self.arguments.spdk.is_some(), Vec::new());
        match work.contest {
            Contest::Peers | Contest::Tls => {}
            Contest::Apis => return vec![Contender::Polled, Contender::Async],
            Contest::Bindings => {
                let python = [true, false].map(|is_registered| Contender::Python { is_registered });
                let readers = python.into_iter().filter(|_| !work.writes());
                return [Contender::Polled, Contender::C].into_iter().chain(readers).collect();
            }
            Contest::Engine => {
                let can_load = !self.arguments.stand_in || self.arguments.fio_source.is_some();
                let engine = can_load.then_some(Contender::FioEngine);
                let baselines = [Contender::Bench(Server::Farblock), Contender::FioNull];
                return baselines.into_iter().chain(engine).collect();
            }
            Contest::Flushes => {
                return [WriteCache::Back, WriteCache::Through].map(Contender::OnSpdk).into();
            }
            Contest::Fuse => return vec![Contender::EmptyFuse, Contender::Mount],
            Contest::Crowd => {
                return [Server::Farblock, Server::Crowded].map(Contender::Bench).into();
            }
            Contest::Queues => {
                return vec![Contender::OneQueue, Contender::ShallowQueues, Contender::DeepQueues];
            }
            Contest::Local => return vec![Contender::Fio, Contender::LocalBench],
        }
        if self.arguments.rdma.is_some() {
            all.extend(has_spdk.then_some(Contender::Bench(Server::Spdk)));
            all.extend([Server::Kernel, Server::Farblock].map(Contender::Bench));
            return all;
        }
        all.extend(has_spdk.then_some(Contender::Perf(Server::Spdk)));
        match work.backend {
            Backend::File => all.push(Contender::Fio),
            Backend::Memory if work.contest == Contest::Tls => {}
            Backend::Memory => all.extend((!self.arguments.stand_in).then_some(Contender::Sockets)),
        }
        all.push(Contender::Bench(Server::Farblock));
        all.extend(has_spdk.then_some(Contender::Perf(Server::Farblock)));
        all
    }
}

#[derive(Clone, Copy)]
enum Contender {
    Bench(Server),
    Perf(Server),
    Sockets,
    Fio,
    FioNull,
    FioEngine,
    LocalBench,
    OneQueue,
    ShallowQueues,
    DeepQueues,
    Polled,
    Async,
    C,
    Python { is_registered: bool },
    OnSpdk(WriteCache),
    EmptyFuse,
    Mount,
}

impl Contender {
    fn name(self) -> String {
        match self {
            Self::Bench(server) => format!("{server} + farblock-bench"),
            Self::Perf(server) => format!("{server} + spdk_nvme_perf"),
            Self::Sockets => "bare sockets".into(),
            Self::Fio => "local fio".into(),
            Self::FioNull => "fio's null engine".into(),
            Self::FioEngine => "farblockd + fio's engine".into(),
            Self::LocalBench => "local farblock-bench".into(),
            Self::OneQueue => "farblockd + 1 queue".into(),
            Self::ShallowQueues => "farblockd + 64 queues, 2 deep".into(),
            Self::DeepQueues => "farblockd + 64 queues, 16 deep".into(),
            Self::Polled => "farblockd + polled API".into(),
            Self::Async => "farblockd + tokio".into(),
            Self::C => "farblockd + C".into(),
            Self::Python { is_registered: true } => "farblockd + Python".into(),
            Self::Python { .. } => "farblockd + Python, unregistered".into(),
            Self::OnSpdk(WriteCache::Back) => "nvmf_tgt + tokio, write-back".into(),
            Self::OnSpdk(_) => "nvmf_tgt + tokio".into(),
            Self::EmptyFuse => "empty FUSE + fio".into(),
            Self::Mount => "farblockd + mount + fio".into(),
        }
    }

    fn run(self, setup: &Setup, work: &Work, served: &mut Vec<Served>) -> Result<Sample> {
        type Load = fn(&Setup, &Work, u16) -> Result<Sample>;
        if work.backend == Backend::File {
            // Or this run would pay for what earlier ones have left in the drive's cache.
            File::open(setup.file())?.sync_all()?;
        }
        let (server, load): (_, Load) = match self {
            Self::Sockets => return bare::exchange(setup, work),
            Self::Fio => return loads::fio(setup, work),
            Self::FioNull => return loads::fio_null(setup, work),
            Self::FioEngine => (Server::Farblock, loads::fio_engine),
            Self::LocalBench => return loads::local_bench(setup, work),
            Self::EmptyFuse => return fuse::empty(setup, work),
            Self::Bench(server) => (server, loads::bench),
            Self::Perf(server) => (server, loads::perf),
            Self::OneQueue => (Server::Farblock, queues::one),
            Self::ShallowQueues => (Server::Farblock, queues::many::<2>),
            Self::DeepQueues => (Server::Farblock, queues::many::<16>),
            Self::Polled => (Server::Farblock, apis::polled),
            Self::Async => (Server::Farblock, apis::on_tokio),
            Self::C => (Server::Farblock, bindings::c),
            Self::Python { is_registered: true } => {
                (Server::Farblock, bindings::python_reads::<true>)
            }
            Self::Python { .. } => (Server::Farblock, bindings::python_reads::<false>),
            Self::OnSpdk(WriteCache::Back) => (Server::Spdk, apis::on_tokio_with_write_back),
            Self::OnSpdk(_) => (Server::Spdk, apis::on_tokio),
            Self::Mount => (Server::Farblock, fuse::mount),
        };
        if !served.iter().any(|it| it.server == server) {
            served.push(match work.contest {
                Contest::Tls => Served::with_tls(setup, server)?,
                _ => Served::start(setup, server, work.backend)?,
            });
        }
        let target = served.iter().find(|it| it.server == server).expect("it has been started");
        target.while_running(|| load(setup, work, target.port))
    }
}

/// Keeps the calling thread, and those that it starts, on one core.
fn pin(core: usize) -> std::io::Result<()> {
    cores::pin([core])
}

/// Runs `work` on one core. Every thread that it starts shares that core.
fn on_core<T: Send>(core: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pinned = || pin(core).map_err(Into::into).and_then(|()| work());
    thread::scope(|scope| scope.spawn(pinned).join())
        .map_err(|_| anyhow!("a thread has panicked"))?
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let cores = Vec::from_iter(cores::allowed()?);
    ensure!(cores.len() >= 2, "this needs two cores, one for each end");
    let scratch =
        tempfile::tempdir_in(&arguments.folder).context("cannot make a scratch folder")?;
    let setup = Setup {
        arguments,
        scratch,
        target_cores: vec![cores[0]],
        initiator_core: cores[1],
        valgrind: None,
    };
    if setup.arguments.limits {
        return pacing::measure(&setup);
    } else if let Some(count) = setup.arguments.subsystems {
        return subsystems::measure(&setup, count);
    } else if let Some(count) = setup.arguments.volumes {
        return volumes::measure(&setup, count as usize, setup.arguments.lvm.as_deref());
    } else if setup.arguments.costs {
        return costs::measure(setup);
    } else if setup.arguments.sharing {
        return sharing::measure(setup);
    }
    let Arguments { rounds, seconds, only, rdma, spdk, stand_in, .. } = &setup.arguments;
    let mut works = match (stand_in, rdma) {
        (true, _) => work::on_the_stand_in(),
        (false, Some(_)) => work::over_rdma(),
        (false, None) => work::over_tcp(),
    };
    works.retain(|work| only.iter().any(|it| work.to_string().contains(it)));
    works.retain(|work| work.contest != Contest::Flushes || spdk.is_some());
    ensure!(!works.is_empty(), "no work has any of {only:?} in its name");

    let place = if *stand_in { "the stand-in card".into() } else { setup.ip().to_string() };
    println!("{} at {place}, write-back, {rounds} rounds of {seconds} s.\n", setup.transport());
    table::print_head();
    let mut notes = Vec::new();
    for group in works.chunk_by(|a, b| (a.backend, a.contest) == (b.backend, b.contest)) {
        if group[0].backend == Backend::File && !setup.file().exists() {
            targets::write_file(&setup)?;
        }
        let mut served = Vec::new();
        for work in group {
            let mut results: Vec<_> =
                setup.contenders(work).into_iter().map(|it| (it, Vec::new())).collect();
            for round in 0..*rounds as usize {
                // Rotate which contender goes first.
                let first = round % results.len();
                let (later, sooner) = results.split_at_mut(first);
                for (contender, samples) in sooner.iter_mut().chain(later) {
                    let sample = contender.run(&setup, work, &mut served);
                    samples.push(sample.with_context(|| format!("{}: {work}", contender.name()))?);
                }
            }
            let named: Vec<_> =
                results.into_iter().map(|(it, samples)| (it.name(), samples)).collect();
            table::print_rows(work, &named);
        }
        if let (Contest::Bindings, [target]) = (group[0].contest, &served[..]) {
            notes.push(target.while_running(|| bindings::growth(&setup, target.port))?);
        }
        notes.extend(served.iter().filter_map(|it| Some(it.crowd.as_ref()?.to_string())));
    }
    notes.iter().for_each(|note| println!("\n{note}"));
    Ok(())
}
