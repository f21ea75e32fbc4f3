//! The cache lines that two workers both write during steady I/O.
//!
//! Valgrind's lackey lists every store of `farblockd`, while one host keeps a queue busy on each of
//! two workers. They use one namespace, so they have all in common that two workers can.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use procfs::process::{MMapPath, MemoryMaps, Process};
use rustix::fs::{CWD, Mode, mkfifoat};

use crate::hosts::Hosts;
use crate::targets::{self, HOST, Served, Server};
use crate::work::{Backend, Work};
use crate::{End, Setup, loads, queues};

/// Processors fetch lines in pairs.
const LINE_BYTES: u64 = 128;

/// For each thread, how often each instruction has written to each line.
#[derive(Default)]
struct Stores(HashMap<u32, HashMap<(u64, u64), u64>>);

impl Stores {
    /// Reads a trace to its end, and keeps what comes while `is_wanted`.
    fn read(trace: impl BufRead, is_wanted: &AtomicBool) -> Result<Self> {
        let (mut stores, mut thread, mut instruction) = (Self::default(), 0, 0);
        let address = |text: &str| u64::from_str_radix(text.split(',').next()?, 16).ok();
        for line in trace.lines() {
            match line?.split_at_checked(3) {
                Some(("I  ", rest)) => instruction = address(rest).unwrap_or(0),
                Some((" S " | " M ", rest)) if is_wanted.load(Relaxed) => {
                    let line = address(rest).unwrap_or(0) / LINE_BYTES;
                    *stores.0.entry(thread).or_default().entry((line, instruction)).or_default() +=
                        1;
                }
                Some((_, rest)) if rest.contains("acquired lock") => {
                    thread =
                        rest.split(['[', ']']).nth(1).context("no thread is named")?.parse()?;
                }
                _ => {}
            }
        }
        Ok(stores)
    }

    /// All stores of the two busiest threads, and by instruction those to lines that both write.
    fn shared(&self) -> Result<(u64, BTreeMap<u64, u64>)> {
        let mut threads = Vec::from_iter(self.0.values().map(|it| (it.values().sum::<u64>(), it)));
        threads.sort_by_key(|(count, _)| *count);
        let Some(&[(fewer, first), (more, second)]) = threads.last_chunk() else {
            return Err(anyhow!("fewer than two threads have run"));
        };
        ensure!(fewer * 4 > more, "only one worker was busy");
        let mut shared = BTreeMap::new();
        for (own, other) in [(first, second), (second, first)] {
            let lines = HashSet::<_>::from_iter(other.keys().map(|(line, _)| line));
            for ((_, instruction), count) in
                own.iter().filter(|((line, _), _)| lines.contains(line))
            {
                *shared.entry(*instruction).or_default() += count;
            }
        }
        Ok((fewer + more, shared))
    }
}

/// The innermost of Farblock's functions at an address, or else the file that it lies in.
fn function_at(maps: &MemoryMaps, address: u64) -> Result<String> {
    let map = maps.iter().find(|it| (it.address.0..it.address.1).contains(&address));
    let Some(path @ MMapPath::Path(file)) = map.map(|it| &it.pathname) else {
        return Ok("unknown".into());
    };
    let base = maps.iter().find(|it| it.pathname == *path).map_or(0, |it| it.address.0);
    let mut command = Command::new("addr2line");
    command.args(["-Cfip", "-e"]).arg(file).arg(format!("{:#x}", address - base));
    let frames = loads::output(&mut command)?;
    let own = frames.lines().find(|it| !it.contains("/rustc/") && !it.contains("/registry/"));
    let own = own.map(|it| it.trim_start_matches(" (inlined by) "));
    Ok(own.map_or_else(|| file.display().to_string(), Into::into))
}

pub fn measure(mut setup: Setup) -> Result<()> {
    targets::write_file(&setup)?;
    let trace = setup.scratch.path().join("trace");
    mkfifoat(CWD, &trace, Mode::RUSR | Mode::WUSR)?;
    let options = ["--tool=lackey", "--trace-mem=yes", "--trace-sched=yes", "--basic-counts=no"];
    let log = format!("--log-file={}", trace.display());
    setup.valgrind =
        Some((End::Target, options.map(String::from).into_iter().chain([log]).collect()));
    setup.target_cores.push(setup.initiator_core);

    let is_steady = AtomicBool::new(false);
    let (maps, stores) = thread::scope(|scope| {
        let reader = scope.spawn(|| Stores::read(BufReader::new(File::open(&trace)?), &is_steady));
        let maps = run(&setup, &is_steady);
        (maps, reader.join().unwrap_or_else(|_| Err(anyhow!("a thread has panicked"))))
    });
    let (maps, (total, shared)) = (maps?, stores?.shared()?);
    let mut by_function = BTreeMap::<String, u64>::new();
    for (instruction, count) in shared {
        *by_function.entry(function_at(&maps, instruction)?).or_default() += count;
    }
    println!("Of the two workers' {total} stores, these go to a line that both write:\n");
    by_function.iter().for_each(|(function, count)| println!("{count:8}  {function}"));
    Ok(())
}

/// Runs reads and writes twice, the second time with `is_steady` set. Gives the target's mappings.
fn run(setup: &Setup, is_steady: &AtomicBool) -> Result<MemoryMaps> {
    let target = Served::start(setup, Server::Farblock, Backend::File)?;
    target.while_running(|| {
        let mut hosts = Hosts::new(setup, target.port)?;
        let queues = hosts.add(HOST, [2; 16], 2)?;
        for is_warm in [false, true] {
            is_steady.store(is_warm, Relaxed);
            for pattern in ["randread", "randwrite"] {
                let work = Work { backend: Backend::File, ..Work::new(pattern, 4, 32) };
                queues::run(&mut hosts, &queues, work.depth, setup, &work)?;
            }
        }
        is_steady.store(false, Relaxed);
        Ok(Process::new(target.process_id().context("it has no process")? as i32)?.maps()?)
    })
}

#[test]
fn a_line_is_shared_only_if_both_threads_write_to_it() {
    let trace = "--1--   SCHED[2]:  acquired lock (x)\nI  10,4\n S 1000,8\n S 2000,8\n L 3000,8\n\
                 --1--   SCHED[3]:  acquired lock (x)\nI  20,4\n M 1078,8\n L 2000,8\n S 3000,8\n";
    let stores = Stores::read(trace.as_bytes(), &true.into()).unwrap();
    assert_eq!(stores.shared().unwrap(), (4, [(0x10, 1), (0x20, 1)].into()));
}
