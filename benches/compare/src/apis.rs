//! The same random I/O through the polled API and through the async one, on the initiator's core.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use farblock::polled::{Operation, Subsystem};
use farblock::{Bytes, Host, Location, Namespace, Options, WriteCache};
use tokio::task::JoinSet;

use crate::targets::HOST;
use crate::work::{Sample, Work};
use crate::{Setup, on_core};

struct Run {
    paths: [Location; 1],
    options: Options,
    work: Work,
    blocks: u64,
    span: Duration,
}

fn random_offset(work: &Work, blocks: u64) -> u64 {
    fastrand::u64(..blocks) * work.bytes as u64
}

/// Runs `count`, which returns how many I/Os it did.
fn measure(setup: &Setup, work: &Work, port: u16, count: fn(Run) -> Result<u64>) -> Result<Sample> {
    let run = Run {
        paths: [setup.namespace(port).parse()?],
        options: Options::new().host(Host::new(HOST.parse()?, [1; 16])).queues(1),
        work: *work,
        blocks: setup.namespace_bytes(work.backend) / work.bytes as u64,
        span: Duration::from_secs(setup.arguments.seconds.into()),
    };
    let seconds = run.span.as_secs_f64();
    let done = on_core(setup.initiator_core, || count(run))?;
    Ok(Sample { iops: done as f64 / seconds, p99_micros: None })
}

pub fn polled(setup: &Setup, work: &Work, port: u16) -> Result<Sample> {
    measure(setup, work, port, |Run { paths, options, work, blocks, span }| {
        let (subsystem, nsid) = Subsystem::locate(&paths, &options)?;
        let mut queue = subsystem.queue()?;
        let operation = |buffer| match (work.writes(), random_offset(&work, blocks)) {
            (true, offset) => Operation::Write { offset, buffer, durable: false },
            (false, offset) => Operation::Read { offset, buffer },
        };
        for _ in 0..work.depth {
            let buffer = queue.buffer(work.bytes).context("the pool is too small")?;
            queue.submit(nsid, operation(buffer), 0);
        }
        let (until, mut done, mut outstanding) = (Instant::now() + span, 0, work.depth);
        while outstanding > 0 {
            queue.wait(None);
            let goes_on = Instant::now() < until;
            while let Some(completed) = queue.completion() {
                completed.result?;
                done += 1;
                match completed.buffer.filter(|_| goes_on) {
                    Some(buffer) => queue.submit(nsid, operation(buffer), 0),
                    None => outstanding -= 1,
                }
            }
        }
        Ok(done)
    })
}

/// One task for each I/O in flight.
pub fn on_tokio(setup: &Setup, work: &Work, port: u16) -> Result<Sample> {
    measure(setup, work, port, tasks)
}

pub fn on_tokio_with_write_back(setup: &Setup, work: &Work, port: u16) -> Result<Sample> {
    measure(setup, work, port, |run| {
        tasks(Run { options: run.options.write_cache(WriteCache::Back), ..run })
    })
}

fn tasks(Run { paths, options, work, blocks, span }: Run) -> Result<u64> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        let disk = Namespace::connect_with(&paths, &options).await?;
        let (until, mut tasks) = (Instant::now() + span, JoinSet::new());
        for _ in 0..work.depth {
            let (disk, data) = (disk.clone(), Bytes::from(vec![1; work.bytes]));
            tasks.spawn(async move {
                let mut done = 0u64;
                // The polled loop too reads the clock once for many I/Os.
                while !done.is_multiple_of(16) || Instant::now() < until {
                    match (work.writes(), random_offset(&work, blocks)) {
                        (true, offset) => disk.write_at(offset, data.clone()).await?,
                        (false, offset) => drop(disk.read_at(offset, work.bytes).await?),
                    }
                    done += 1;
                }
                anyhow::Ok(done)
            });
        }
        tasks.join_all().await.into_iter().sum()
    })
}
