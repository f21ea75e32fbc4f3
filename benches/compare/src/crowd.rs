//! A thousand idle connections that have each been busy once, and the memory that they cost.

use std::fmt;

use anyhow::Result;
use farblock_nvme::Command;
use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use procfs::process::Process;
use procfs::{Current, Meminfo};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Setup;
use crate::hosts::{DEPTH, Hosts};
use crate::targets::HOST;

const HOSTS: usize = 200;
const IO_QUEUES: u16 = 4;

pub struct Crowd {
    hosts: Hosts,
    /// The growth in KiB of the target's process, and of the kernel for both ends.
    growth_kib: [u64; 2],
}

/// In KiB: the target's resident memory, and the kernel's unreclaimable memory.
fn memory(target: u32) -> Result<[u64; 2]> {
    let (process, kernel) = (Process::new(target as i32)?.status()?, Meminfo::current()?);
    Ok([process.vmrss.unwrap_or(0), (kernel.s_unreclaim.unwrap_or(0) + kernel.vmalloc_used) >> 10])
}

impl Crowd {
    /// Connects to the target that has this port and process ID.
    pub fn gather(setup: &Setup, port: u16, target: u32) -> Result<Self> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let (mut hosts, before) = (Hosts::new(setup, port)?, memory(target)?);
        let blocks = BlockRange::new(0, 4096 / setup.block_bytes(), Control::new());
        let read = Command::new(IoOpcode::READ.0, 1, blocks);
        for _ in 0..HOSTS {
            for queue in hosts.add(HOST, [2; 16], IO_QUEUES)? {
                hosts.exchange(queue, read, &[0; 4096], DEPTH - 1)?;
            }
        }
        let after = memory(target)?;
        Ok(Self {
            hosts,
            growth_kib: [0, 1].map(|index| after[index].saturating_sub(before[index])),
        })
    }
}

impl fmt::Display for Crowd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.hosts.connections.len();
        let [target, kernel] = self.growth_kib.map(|kibibytes| kibibytes / count as u64);
        write!(
            f,
            "Each of the crowd's {count} connections takes {target} KiB in farblockd, and {kernel} KiB \
             in the kernel for its two ends."
        )
    }
}
