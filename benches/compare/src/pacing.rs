//! How closely caps are met, and how `max_depth` shares a saturated target between two hosts.

use std::process::Command;
use std::thread;

use anyhow::{Result, anyhow};

use crate::table::{median, sorted};
use crate::targets::{HOST, NQN, OTHER_HOST, Served, Server};
use crate::work::{Backend, Work};
use crate::{Setup, loads, targets};

/// A `max_depth` that never binds.
const UNLIMITED: &str = "65535";

pub fn measure(setup: &Setup) -> Result<()> {
    let memory = Served::start(setup, Server::Farblock, Backend::Memory)?;
    if setup.arguments.only.iter().all(String::is_empty) {
        memory.while_running(|| caps(setup, &memory))?;
    }

    println!("\n| Saturated | Work | Depths | `max_depth` | Shallow over deep | Total |");
    println!("|---|---|--:|--:|--:|--:|");
    memory.while_running(|| {
        ask(setup, &memory, &["namespace", "limit", NQN, "1", "--max-iops=20000"])?;
        shares(setup, &memory, "A cap", ("randread", 4), [4, 128], &["default"])?;
        ask(setup, &memory, &["namespace", "limit", NQN, "1", "--max-iops=none"])?;
        shares(setup, &memory, "A core", ("randread", 4), [32, 128], &["default", "56"])?;
        shares(setup, &memory, "A core", ("randwrite", 4), [32, 256], &["default", "56"])
    })?;
    drop(memory);

    targets::write_file(setup)?;
    let file = Served::start(setup, Server::Farblock, Backend::File)?;
    let max_depths = ["default", "56", "40"];
    file.while_running(|| {
        shares(setup, &file, "A drive", ("randread", 128), [8, 64], &max_depths)?;
        shares(setup, &file, "A drive", ("randread", 4), [16, 128], &max_depths)?;
        shares(setup, &file, "A drive", ("randread", 4), [32, 128], &max_depths)?;
        shares(setup, &file, "A drive", ("randwrite", 4), [32, 128], &max_depths)
    })
}

fn ask(setup: &Setup, served: &Served, words: &[&str]) -> Result<()> {
    let mut command = Command::new(setup.arguments.binaries.join("farblockd"));
    let state_dir = setup.scratch.path().join(format!("state-{}", served.port));
    loads::output(command.args(words).arg("--state-dir").arg(state_dir)).map(drop)
}

/// The IOPS of each host, all at once.
fn together(setup: &Setup, served: &Served, loads: &[(&str, Work)]) -> Result<Vec<f64>> {
    let port = served.port;
    thread::scope(|scope| {
        let run = |(host, work)| scope.spawn(move || loads::bench_as(setup, &work, port, host));
        let running = Vec::from_iter(loads.iter().copied().map(run));
        running
            .into_iter()
            .map(|it| Ok(it.join().map_err(|_| anyhow!("a load has panicked"))??.iops))
            .collect()
    })
}

fn caps(setup: &Setup, served: &Served) -> Result<()> {
    println!("| Cap | Work | Hosts | Least | Median | Most |\n|---|---|--:|--:|--:|--:|");
    let (namespace, host) = (["namespace", "limit", NQN, "1"], ["host", "limit", NQN, HOST]);
    for (capped, flag, value, iops, work, hosts) in [
        (namespace, "--max-iops", "1000", 1000.0, Work::new("randread", 4, 1), 1),
        (namespace, "--max-iops", "50000", 50_000.0, Work::new("randwrite", 4, 128), 2),
        (namespace, "--max-bandwidth", "200M", 1600.0, Work::new("read", 128, 32), 2),
        (host, "--max-iops", "20000", 20_000.0, Work::new("randread", 4, 128), 1),
        (host, "--max-bandwidth", "500M", 4000.0, Work::new("write", 128, 32), 1),
    ] {
        ask(setup, served, &[&capped[..], &[flag, value]].concat())?;
        let loads = &[(HOST, work), (OTHER_HOST, work)][..hosts];
        let round = |_| Ok(together(setup, served, loads)?.iter().sum::<f64>() / iops);
        let parts =
            sorted((0..setup.arguments.rounds).map(round).collect::<Result<Vec<_>>>()?.into_iter());
        let (least, middle, most) = (parts[0], median(&parts), parts[parts.len() - 1]);
        println!(
            "| {} `{flag} {value}` | {work} | {hosts} | {least:.3} | {middle:.3} | {most:.3} |",
            capped[0]
        );
        ask(setup, served, &[&capped[..], &[flag, "none"]].concat())?;
    }
    Ok(())
}

/// Prints, for each of `max_depths`, what the shallow host gets of what the deep one gets, and their
/// total over their total with no limit in the same round.
fn shares(
    setup: &Setup,
    served: &Served,
    saturated: &str,
    (pattern, kib): (&'static str, usize),
    depths: [usize; 2],
    max_depths: &[&str],
) -> Result<()> {
    if !setup.arguments.only.iter().any(|text| saturated.contains(text)) {
        return Ok(());
    }
    let [shallow, deep] = depths.map(|depth| Work::new(pattern, kib, depth));
    let max_depths = [&[UNLIMITED], max_depths].concat();
    let run = |max_depth| {
        ask(setup, served, &["namespace", "limit", NQN, "1", "--max-depth", max_depth])?;
        let iops = together(setup, served, &[(HOST, shallow), (OTHER_HOST, deep)])?;
        Ok((iops[0] / iops[1], iops[0] + iops[1]))
    };
    let mut rounds = Vec::new();
    for _ in 0..setup.arguments.rounds {
        rounds.push(max_depths.iter().copied().map(run).collect::<Result<Vec<_>>>()?);
    }
    for (index, max_depth) in max_depths.iter().enumerate() {
        let shares = sorted(rounds.iter().map(|round| round[index].0));
        let totals = sorted(rounds.iter().map(|round| round[index].1 / round[0].1));
        println!(
            "| {saturated} | {kib} KiB {pattern} | {} and {} | {max_depth} | {} | {} |",
            depths[0],
            depths[1],
            median_and_range(&shares),
            median_and_range(&totals)
        );
    }
    Ok(())
}

fn median_and_range(sorted: &[f64]) -> String {
    format!("{:.2} ({:.2} to {:.2})", median(sorted), sorted[0], sorted[sorted.len() - 1])
}
