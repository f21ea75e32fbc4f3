//! What a mount of very many subsystems costs.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use serde_json::Value;

use crate::targets::{HOST, NQN, Served};
use crate::{Setup, loads};

const READ_BYTES: usize = 128 << 10;

const MOUNT_TIMEOUT: Duration = Duration::from_secs(300);

/// Long enough for every unused buffer to go back to the kernel.
const IDLE_TIME: Duration = Duration::from_secs(12);

pub fn measure(setup: &Setup, count: usize) -> Result<()> {
    let subsystem = |number| {
        format!(
            "[[subsystem]]\nnqn = '{NQN}-{number}'\nhost = [{{ nqn = '{HOST}' }}]\n\
             namespace = [{{ id = 1, memory = '1M' }}]\n"
        )
    };
    let target = Served::with_subsystems(setup, &String::from_iter((0..count).map(subsystem)))?;
    let folder = setup.scratch.path().canonicalize()?.join("mount");
    fs::create_dir(&folder)?;
    println!("A mount of {count} subsystems over {}.\n", setup.transport());
    println!("| After | Time, s | CPU, s | Threads | Descriptors | Resident, MiB |");
    println!("|---|--:|--:|--:|--:|--:|");

    let (start, address) = (Instant::now(), setup.address(target.port));
    let mount = ["mount", "--background", "--host-nqn", HOST, &address];
    loads::output(farblock(setup).args(mount).arg(&folder))?;
    let used = use_mount(setup, &folder, count, start);
    let start = Instant::now();
    loads::output(farblock(setup).arg("disconnect").arg(&folder))?;
    println!("| Unmounting | {:.2} | | | | |", start.elapsed().as_secs_f64());
    used
}

fn farblock(setup: &Setup) -> Command {
    let mut command = Command::new(setup.arguments.binaries.join("farblock"));
    command.env("FARBLOCK_RUNTIME_DIR", setup.scratch.path().join("run"));
    command
}

fn use_mount(setup: &Setup, folder: &Path, count: usize, start: Instant) -> Result<()> {
    // A subsystem whose first attempt has failed comes later.
    while fs::read_dir(folder)?.count() < count {
        ensure!(start.elapsed() < MOUNT_TIMEOUT, "some subsystems were never attached");
        thread::sleep(Duration::from_millis(50));
    }
    let mounting = start.elapsed();
    let list: Value =
        serde_json::from_str(&loads::output(farblock(setup).args(["list", "--json"]))?)?;
    let mut attachments = list["attachments"].as_array().into_iter().flatten();
    let own = attachments.find(|it| it["path"].as_str() == folder.to_str());
    let pid = own.and_then(|it| it["pid"].as_i64()).context("the mount does not answer")?;
    let (process, mut last_ticks) = (Process::new(pid as i32)?, 0);
    let mut print_row = |step: &str, time: Duration| {
        let (stat, status) = (process.stat()?, process.status()?);
        let ticks = stat.utime + stat.stime;
        let cpu = (ticks - last_ticks) as f64 / procfs::ticks_per_second() as f64;
        last_ticks = ticks;
        let (threads, descriptors) = (status.threads, process.fd_count()?);
        let (time, resident) = (time.as_secs_f64(), status.vmrss.unwrap_or(0) >> 10);
        println!("| {step} | {time:.2} | {cpu:.2} | {threads} | {descriptors} | {resident} |");
        anyhow::Ok(())
    };
    print_row("Mounting", mounting)?;

    let (start, mut data) = (Instant::now(), vec![0; READ_BYTES]);
    for file in fs::read_dir(folder)? {
        File::open(file?.path())?.read_exact_at(&mut data, 0)?;
    }
    print_row(&format!("Reading {} KiB of each file", READ_BYTES >> 10), start.elapsed())?;
    thread::sleep(IDLE_TIME);
    print_row("Idling", IDLE_TIME)
}
