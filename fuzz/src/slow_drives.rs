//! What the target does about a slow drive, in scenes that the simulator's checkers do not judge.

use std::time::Duration;

use farblock_nvme::nvm::{BlockRange, Control, IoOpcode};
use farblock_nvme::{Command, Status};
use farblock_sim::world::{BLOCK, Drive};
use farblock_sim::{NQN, namespace, subsystem};

use crate::stage::{HOST, Stage};

const BLOCKS: usize = 256;
const SECOND: Duration = Duration::from_secs(1);

/// Two workers. Each operation on namespace 1 takes `service_time`, and those on 2 take none.
fn stage(service_time: Duration) -> Stage {
    let drives = vec![Drive::new(BLOCKS).with_pipeline(256, service_time), Drive::new(BLOCKS)];
    Stage::new(1, drives, vec![subsystem(vec![namespace(1, 0, BLOCKS), namespace(2, 1, BLOCKS)])])
}

fn submit(stage: &mut Stage, line: usize, opcode: IoOpcode, nsid: u32, start: u64, blocks: usize) {
    let command =
        Command::new(opcode.0, nsid, BlockRange::new(start, blocks as u32, Control::new()));
    stage.lines[line].submit(command, (blocks * BLOCK) as u32, &[7], false);
}

#[test]
fn a_read_waits_for_the_write_that_a_closed_queue_left_on_its_blocks_and_for_no_other() {
    let mut stage = stage(5 * SECOND);
    let [lost, reader] = [1, 2].map(|id| stage.attach(HOST, id, NQN));
    submit(&mut stage, lost, IoOpcode::WRITE, 1, 0, 1);
    stage.run(SECOND / 2);
    stage.lines[lost].pipe.close(&mut stage.machine);
    stage.run(SECOND / 2);

    for (nsid, start) in [(1, 0), (1, 1), (2, 0)] {
        submit(&mut stage, reader, IoOpcode::READ, nsid, start, 1);
    }
    // The write lands 4 s from now, and a read then takes 5 s.
    for (seconds, expected) in [(1, (2, 0, 0)), (6, (1, 1, 0)), (3, (1, 0, 7))] {
        stage.run(seconds * SECOND);
        let reads = stage.lines[reader].answered.drain(..).map(|read| {
            let start = read.command.arguments::<BlockRange>().start;
            (read.command.nsid.get(), start.get(), read.data[0])
        });
        assert_eq!(Vec::from_iter(reads), [expected]);
    }
    stage.finish();
}

#[test]
fn every_command_at_or_behind_a_stalled_drive_fails_once_and_frees_its_slot() {
    let mut stage = stage(100 * SECOND);
    let lines = [1, 2, 3, 4].map(|id| stage.attach(HOST, id, NQN));
    // The first round wants 15 MiB and a worker has 2, so most of it times out waiting for memory.
    for (nsid, blocks, status) in
        [(1, BLOCKS, Status::INTERNAL_PATH_ERROR), (2, 1, Status::SUCCESS)]
    {
        for line in lines {
            (0..30).for_each(|_| submit(&mut stage, line, IoOpcode::READ, nsid, 0, blocks));
        }
        stage.run(26 * SECOND);
        for line in lines {
            let statuses = stage.lines[line].answered.drain(..).map(|it| it.completion.status());
            assert_eq!(Vec::from_iter(statuses), [status; 30]);
        }
    }
    stage.finish();
}
