//! Random I/O on one queue, and on 64 queues of 16 hosts that share a reservation. It needs RDMA.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, bail};
use farblock_fabric::host::HostEvent;
use farblock_fabric::{Buf, Timestamp};
use farblock_nvme::Command;
use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use farblock_nvme::reservation::{Keys, ReservationType, Reserve};
use zerocopy::IntoBytes;

use crate::hosts::{DEPTH, Hosts};
use crate::targets::{FLEET, HOST, fleet_host};
use crate::work::{Sample, Work};
use crate::{Setup, on_core};

const QUEUES_OF_A_HOST: u16 = 4;

pub fn one(setup: &Setup, work: &Work, port: u16) -> Result<Sample> {
    on_core(setup.initiator_core, || {
        let mut hosts = Hosts::new(setup, port)?;
        let queues = hosts.add(HOST, [2; 16], 1)?;
        run(&mut hosts, &queues, work.depth.min(usize::from(DEPTH) - 1), setup, work)
    })
}

/// Each queue has `DEPTH_OF_A_QUEUE` commands in flight.
pub fn many<const DEPTH_OF_A_QUEUE: usize>(
    setup: &Setup,
    work: &Work,
    port: u16,
) -> Result<Sample> {
    on_core(setup.initiator_core, || {
        let (mut hosts, mut queues) = (Hosts::new(setup, port)?, Vec::new());
        let reserve =
            |hosts: &mut Hosts, queue, opcode: IoOpcode, action, [current, other]: [u64; 2]| {
                let arguments =
                    Reserve::new(action, ReservationType::EXCLUSIVE_ACCESS_ALL_REGISTRANTS);
                let keys = Keys { current: current.into(), other: other.into() };
                hosts.exchange(queue, Command::new(opcode.0, 1, arguments), keys.as_bytes(), 1)
            };
        for number in 1..=FLEET {
            let own = hosts.add(&fleet_host(number), [number; 16], QUEUES_OF_A_HOST)?;
            let keys = [0, number.into()];
            reserve(&mut hosts, own[0], IoOpcode::RESERVATION_REGISTER, Reserve::REGISTER, keys)?;
            queues.extend(own);
        }
        reserve(&mut hosts, queues[0], IoOpcode::RESERVATION_ACQUIRE, Reserve::ACQUIRE, [1, 0])?;
        let sample = run(&mut hosts, &queues, DEPTH_OF_A_QUEUE, setup, work)?;
        let clear = Reserve::new(Reserve::CLEAR, ReservationType(0));
        let keys = Keys { current: 1.into(), other: 0.into() };
        let clear = Command::new(IoOpcode::RESERVATION_RELEASE.0, 1, clear);
        hosts.exchange(queues[0], clear, keys.as_bytes(), 1)?;
        Ok(sample)
    })
}

/// Keeps `depth` commands in flight on each of `queues`.
pub fn run(
    hosts: &mut Hosts,
    queues: &[usize],
    depth: usize,
    setup: &Setup,
    work: &Work,
) -> Result<Sample> {
    let opcode = if work.writes() { IoOpcode::WRITE } else { IoOpcode::READ };
    let blocks = work.bytes as u32 / setup.block_bytes();
    let (places, mut random) =
        (setup.namespace_bytes(work.backend) / work.bytes as u64, fastrand::Rng::new());
    let mut submit = |hosts: &mut Hosts, queue: usize, buffer: Option<Buf>| {
        let range =
            BlockRange::new(random.u64(..places) * u64::from(blocks), blocks, Control::new());
        let command = Command::new(opcode.0, 1, range);
        hosts.connections[queue].submit(
            &mut hosts.io,
            queue as u64,
            command,
            buffer,
            Timestamp::NEVER,
        );
    };
    let mut outstanding = queues.len() * depth;
    for &queue in queues.iter().cycle().take(outstanding) {
        let buffer = hosts.buffer(work.bytes)?;
        submit(hosts, queue, Some(buffer));
    }
    let seconds = setup.arguments.seconds;
    let until = Timestamp::now() + Duration::from_secs(seconds.into());
    let (mut events, mut done) = (VecDeque::new(), 0u64);
    while outstanding > 0 {
        hosts.poll(Timestamp::default(), &mut events);
        let goes_on = Timestamp::now() < until;
        while let Some(event) = events.pop_front() {
            match event {
                HostEvent::Completed(queue, cqe, buffer) if cqe.status().is_success() => {
                    done += 1;
                    if goes_on { submit(hosts, queue as usize, buffer) } else { outstanding -= 1 }
                }
                event => bail!("a command has failed: {event:?}"),
            }
        }
    }
    Ok(Sample { iops: done as f64 / f64::from(seconds), p99_micros: None })
}
