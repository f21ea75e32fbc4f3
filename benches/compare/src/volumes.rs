//! What very many volumes and subsystems cost the daemon, and what a volume costs an I/O.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{array, thread};

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use serde_json::Value;

use crate::targets::{HOST, NQN};
use crate::work::{Backend, Work};
use crate::{Setup, loads, table};

const PORT: u16 = 14430;
const METRICS: &str = "127.0.0.1:14431";
const START_LIMIT: Duration = Duration::from_secs(600);

/// CPU time comes in ticks of 10 ms, so each figure is the mean of this many changes, or of a
/// fifth as many where they are slow.
const CHANGES: usize = 50;
const SLOW_READERS: usize = 16;

/// `lvm` is a thin pool to use in place of a folder.
pub fn measure(setup: &Setup, count: usize, lvm: Option<&str>) -> Result<()> {
    let place = lvm.map_or("directory = 'pool'".into(), |it| format!("lvm = '{it}'"));
    let pool = format!("[[pool]]\nname = 'compare'\n{place}\n");
    fs::create_dir(setup.scratch.path().join("pool"))?;
    compare_io(setup, &pool)?;
    println!("\n| Among | Step | Time, ms | Daemon's CPU, ms | Resident, MiB |");
    println!("|---|---|--:|--:|--:|");
    among_volumes(setup, &pool, count)?;
    if lvm.is_none() {
        [count / 10, count].into_iter().try_for_each(|count| among_subsystems(setup, count))?;
    }
    Ok(())
}

/// One image, served in turn by its path and as a volume.
fn compare_io(setup: &Setup, pool: &str) -> Result<()> {
    let daemon = Daemon::start(setup, "volumes", pool)?;
    let size = setup.namespace_bytes(Backend::File);
    daemon.ask(&format!("volume create io --size {size} --allow-host {HOST}"))?;
    let volume: Value = serde_json::from_str(&daemon.ask("volume show io --json")?)?;
    let as_volume = format!("{}/io", setup.address(PORT));
    loads::fill_at(setup, &as_volume)?;
    drop(daemon);

    // The daemon serves no path within a pool that it has, so each has a turn of its own.
    let by_path = format!(
        "[[subsystem]]\nnqn = '{NQN}'\nhost = [{{ nqn = '{HOST}' }}]\n\
         namespace = [{{ id = 1, path = {}, block_size = {} }}]\n",
        volume["path"], volume["block_size"]
    );
    let contenders = [("by path", &*by_path, setup.namespace(PORT)), ("volume", pool, as_volume)];
    table::print_head();
    for (pattern, kib, depth) in [("randread", 4, 128), ("randwrite", 4, 128), ("read", 128, 32)] {
        let work = Work { backend: Backend::File, ..Work::new(pattern, kib, depth) };
        let mut results = contenders.each_ref().map(|it| (it.0.to_owned(), Vec::new()));
        for round in 0..setup.arguments.rounds as usize {
            for turn in [round % 2, 1 - round % 2] {
                let (name, tables, location) = &contenders[turn];
                let _daemon = Daemon::start(setup, name, tables)?;
                results[turn].1.push(loads::bench_at(setup, &work, location)?);
            }
        }
        table::print_rows(&work, &results);
    }
    Daemon::start(setup, "volumes", pool)?.ask("volume delete io").map(drop)
}

fn among_volumes(setup: &Setup, pool: &str, count: usize) -> Result<()> {
    let create = |number| format!("volume create v{number} --size 1G --allow-host {HOST}");
    let (among, changes) = (format!("{count} volumes"), CHANGES.min(count / 10));
    let daemon = Daemon::start(setup, "volumes", pool)?;
    (0..count).try_for_each(|number| daemon.ask(&create(number)).map(drop))?;
    drop(daemon);

    let daemon = Daemon::start(setup, "volumes", pool)?;
    daemon.print_start(&among)?;
    daemon.time(&among, "`volume create`", (count..count + changes).map(create))?;
    let delete = |number| format!("volume delete v{number}");
    daemon.time(&among, "`volume delete`", (count..count + changes).map(delete))?;
    daemon.time(&among, "`status`", (0..changes / 5).map(|_| "status".into()))?;
    daemon.read_metrics_slowly(&among)?;
    // A folder goes with the scratch folder, and a thin pool is the caller's.
    let left = if pool.contains("lvm =") { count } else { 0 };
    (0..left).try_for_each(|number| daemon.ask(&delete(number)).map(drop))
}

fn among_subsystems(setup: &Setup, count: usize) -> Result<()> {
    let table = |number| {
        format!(
            "[[subsystem]]\nnqn = '{NQN}-{number}'\nhost = [{{ nqn = '{HOST}' }}]\n\
             namespace = [{{ id = 1, memory = '64K' }}]\n"
        )
    };
    let allow = |number| format!("host add {NQN}-0 {HOST}-{number}");
    let (name, among) = (format!("{count}-subsystems"), format!("{count} subsystems"));
    let tables = String::from_iter((0..count).map(table));
    drop(Daemon::start(setup, &name, &tables)?);
    let daemon = Daemon::start(setup, &name, &tables)?;
    daemon.print_start(&among)?;
    daemon.time(&among, "`host add`", (0..CHANGES / 5).map(allow))?;
    daemon.time(&among, "`check`", (0..CHANGES / 5).map(|_| "check".into()))?;
    daemon.read_metrics_slowly(&among)?;
    drop(daemon);
    let daemon = Daemon::start(setup, &name, &table(0))?;
    daemon.time(&format!("{count} deleted subsystems"), "`host add`", (0..CHANGES / 5).map(allow))
}

/// Dropping it stops it.
struct Daemon<'a> {
    setup: &'a Setup,
    config: Box<Path>,
    child: Child,
    start_time: Duration,
}

impl<'a> Daemon<'a> {
    /// `name` chooses its state folder.
    fn start(setup: &'a Setup, name: &str, tables: &str) -> Result<Self> {
        let [config, log] =
            ["toml", "log"].map(|it| setup.scratch.path().join(name).with_extension(it));
        let (cores, address) = (&setup.target_cores, setup.address(PORT));
        fs::write(
            &config,
            format!(
                "state_dir = '{name}'\ncores = {cores:?}\nmetrics_address = '{METRICS}'\n\
                 [[listener]]\naddress = '{address}'\n{tables}"
            ),
        )?;
        let (start, mut command) = (Instant::now(), farblockd(setup, "serve", &config));
        let child = command.stderr(File::create(&log)?).spawn()?;
        let mut daemon = Self { setup, config: config.into(), child, start_time: Duration::ZERO };
        while !fs::read_to_string(&log)?.contains("listening on") {
            let is_starting = daemon.child.try_wait()?.is_none() && start.elapsed() < START_LIMIT;
            ensure!(is_starting, "farblockd did not start:\n{}", fs::read_to_string(&log)?);
            thread::sleep(Duration::from_millis(20));
        }
        // It answers once its pools are served.
        daemon.ask("pool list")?;
        daemon.start_time = start.elapsed();
        Ok(daemon)
    }

    fn ask(&self, line: &str) -> Result<String> {
        loads::output(&mut farblockd(self.setup, line, &self.config))
    }

    /// Its CPU time so far, and its resident memory in MiB.
    fn usage(&self) -> Result<(Duration, u64)> {
        let process = Process::new(self.child.id() as i32)?;
        let (stat, status) = (process.stat()?, process.status()?);
        let cpu = Duration::from_secs(stat.utime + stat.stime) / procfs::ticks_per_second() as u32;
        Ok((cpu, status.vmrss.context("farblockd has ended")? >> 10))
    }

    fn print_start(&self, among: &str) -> Result<()> {
        self.print(among, "Start", self.start_time, Duration::ZERO, 1)
    }

    fn time(&self, among: &str, step: &str, lines: impl Iterator<Item = String>) -> Result<()> {
        let (start, (cpu, _), lines) = (Instant::now(), self.usage()?, Vec::from_iter(lines));
        lines.iter().try_for_each(|line| self.ask(line).map(drop))?;
        self.print(among, step, start.elapsed(), cpu, lines.len())
    }

    /// Each reader takes the first byte of its answer, and no more.
    fn read_metrics_slowly(&self, among: &str) -> Result<()> {
        let (start, (cpu, _)) = (Instant::now(), self.usage()?);
        let readers: [Result<TcpStream>; SLOW_READERS] = array::from_fn(|_| {
            let mut reader = TcpStream::connect(METRICS)?;
            reader.write_all(b"GET /metrics HTTP/1.1\r\nHost: farblock\r\n\r\n")?;
            reader.read_exact(&mut [0])?;
            Ok(reader)
        });
        let _readers = readers.into_iter().collect::<Result<Vec<_>>>()?;
        self.print(among, &format!("{SLOW_READERS} slow metrics readers"), start.elapsed(), cpu, 1)
    }

    fn print(
        &self,
        among: &str,
        step: &str,
        time: Duration,
        cpu_before: Duration,
        times: usize,
    ) -> Result<()> {
        let (cpu, resident) = self.usage()?;
        let [time, cpu] = [time, cpu - cpu_before].map(|it| it.as_secs_f64() * 1e3 / times as f64);
        println!("| {among} | {step} | {time:.0} | {cpu:.1} | {resident} |");
        Ok(())
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        let pid = rustix::process::Pid::from_child(&self.child);
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            _ = rustix::process::kill_process(pid, rustix::process::Signal::TERM);
            _ = self.child.wait();
        }
    }
}

fn farblockd(setup: &Setup, line: &str, config: &Path) -> Command {
    let mut command = Command::new(setup.arguments.binaries.join("farblockd"));
    command.args(line.split(' ')).arg("--config").arg(config);
    command
}
