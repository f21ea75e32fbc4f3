//! How closely caps are met, and how evenly two hosts share a saturated target.

use std::process::Command;
use std::thread;

use anyhow::{Result, anyhow};

use crate::table::{median, sorted};
use crate::targets::{HOST, NQN, OTHER_HOST, Served, Server};
use crate::work::{Backend, Work};
use crate::{Setup, loads, targets};

pub fn measure(setup: &Setup) -> Result<()> {
    let memory = Served::start(setup, Server::Farblock, Backend::Memory)?;
    memory.while_running(|| caps(setup, &memory))?;

    println!("\n| Saturated | Work | Depths | As one host | As two hosts | Their total |");
    println!("|---|---|--:|--:|--:|--:|");
    memory.while_running(|| {
        ask(setup, &memory, &["namespace", "limit", NQN, "1", "--max-iops=20000"])?;
        shares(setup, &memory, "A cap", ("randread", 4), [4, 128])?;
        ask(setup, &memory, &["namespace", "limit", NQN, "1", "--max-iops=none"])?;
        shares(setup, &memory, "A core", ("randread", 4), [16, 128])?;
        shares(setup, &memory, "A core", ("randwrite", 4), [32, 256])
    })?;
    drop(memory);

    targets::write_file(setup)?;
    let file = Served::start(setup, Server::Farblock, Backend::File)?;
    file.while_running(|| {
        shares(setup, &file, "A drive", ("randread", 128), [8, 64])?;
        shares(setup, &file, "A drive", ("randwrite", 4), [16, 128])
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

/// What the shallow load gets of what the deep one gets. Under one name the two are not evened out,
/// which shows what the target would do otherwise, and what evening them out costs.
fn shares(
    setup: &Setup,
    served: &Served,
    what: &str,
    (pattern, kib): (&'static str, usize),
    depths: [usize; 2],
) -> Result<()> {
    let ([shallow, deep], mut rounds) =
        (depths.map(|depth| Work::new(pattern, kib, depth)), Vec::new());
    for _ in 0..setup.arguments.rounds {
        let run = |second| together(setup, served, &[(HOST, shallow), (second, deep)]);
        let (one, two) = (run(HOST)?, run(OTHER_HOST)?);
        rounds.push([one[0] / one[1], two[0] / two[1], (two[0] + two[1]) / (one[0] + one[1])]);
    }
    let [one, two, total] =
        [0, 1, 2].map(|column| sorted(rounds.iter().map(|round| round[column])));
    println!(
        "| {what} | {kib} KiB {pattern} | {} and {} | {:.2} | {:.2} ({:.2} to {:.2}) | {:.2} |",
        depths[0],
        depths[1],
        median(&one),
        median(&two),
        two[0],
        two[two.len() - 1],
        median(&total)
    );
    Ok(())
}
