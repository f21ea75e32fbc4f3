//! One host leaves its data in every buffer of a worker, and a host of another subsystem looks for
//! it wherever a buffer might be used without having been filled.

use std::fs::{self, File};

use farblock_nvme::log::LogId;
use farblock_nvme::nvm::IoOpcode;
use farblock_nvme::tcp::{CommandPdu, PduKind, ResponsePdu, Transfer};
use farblock_nvme::{Sgl, Status};
use farblock_tests::data::{assert_same, pattern};
use farblock_tests::fixtures::recycling::{Owner, SECRET, serve, write};
use farblock_tests::raw::{self, Controller, Data, Queue, Reply};
use farblock_tests::raw::{block_command, command, copy_sources, fused};
use farblock_tests::{KIB, MIB, Scratch, Target, wait_until};

struct Setup {
    owner: Owner,
    controller: Controller,
    queue: Queue,
    path: String,
    /// What the file must hold.
    model: Vec<u8>,
    target: Target,
    _scratch: Scratch,
}

impl Setup {
    fn new() -> Self {
        let (scratch, model) = (Scratch::new(), pattern(1, 2 * MIB));
        let path = scratch.file("disk", &model);
        let target = serve(&path);
        let (owner, controller) = (Owner::connect(&target), raw::Host::new(target.tcp()).connect());
        let queue = controller.queue(1, 16);
        Self { owner, controller, queue, path, model, target, _scratch: scratch }
    }

    /// Runs an I/O command in buffers that the owner has just had.
    #[track_caller]
    fn execute(&mut self, command: farblock_nvme::Command, data: Data) -> Reply {
        self.owner.stain();
        clean(self.queue.execute(command, data))
    }

    #[track_caller]
    fn check_file(&self) {
        assert_same(&fs::read(&self.path).unwrap(), &self.model);
    }
}

#[track_caller]
fn clean(reply: Reply) -> Reply {
    assert!(!reply.data.windows(4).any(|it| it == [SECRET; 4]), "another host's bytes");
    assert!(reply.status().is_success() || reply.data.is_empty(), "data with an error");
    reply
}

#[test]
fn a_file_that_has_shrunk_gives_errors_for_what_it_has_lost() {
    // False if the daemon has taken the file offline before all of the commands have come.
    let try_with = |end: usize| {
        let mut setup = Setup::new();
        File::options().write(true).open(&setup.path).unwrap().set_len(end as u64).unwrap();
        setup.model.truncate(end);
        for (start, blocks) in [(2040, 16), (2048, 1), (3000, 8), (1024, 2048)] {
            let bytes = blocks as usize * 512;
            // What a buffer would hold if the read were taken for whole.
            let mut guess = setup.model.get(start as usize * 512..).unwrap_or_default().to_vec();
            guess.resize(bytes, SECRET);
            let sources = copy_sources(&[(start, blocks.min(64))]);
            let mut commands = vec![
                (block_command(IoOpcode::READ, start, blocks), Data::Expect(bytes)),
                (block_command(IoOpcode::COMPARE, start, blocks), Data::OnRequest(&guess)),
            ];
            if blocks <= 64 {
                commands.push((command(IoOpcode::COPY.0, 1, &[]), Data::InCapsule(&sources)));
            }
            for (command, data) in commands {
                match setup.execute(command, data).status() {
                    Status::ANA_INACCESSIBLE => return false,
                    status => assert_eq!(status, Status::UNRECOVERED_READ_ERROR),
                }
            }
        }
        setup.check_file();
        true
    };
    // In the middle of a block, and at the end of one.
    for end in [MIB + 100, MIB] {
        wait_until("the commands to reach a short file", || try_with(end));
    }
}

#[test]
fn a_write_whose_data_falls_short_stores_nothing() {
    let mut setup = Setup::new();
    for (declared, carried) in [(4096, 512), (512, 512), (4096, 0)] {
        setup.owner.stain();
        let mut command = write(0, 4096);
        (command.id, command.sgl) = (1.into(), Sgl::in_capsule(declared));
        let connection = &mut setup.queue.connection;
        let header = CommandPdu { command, ..CommandPdu::default() };
        connection.send(&connection.encode(PduKind::COMMAND, false, &header, &vec![1; carried]));
        let answer: ResponsePdu = connection.receive().unwrap().header();
        assert_eq!(answer.completion.status().kind(), Status::SGL_LENGTH_INVALID);
    }
    let short = Data::OnRequest(&[1; 512]);
    assert_eq!(setup.execute(write(0, 4096), short).status(), Status::SGL_LENGTH_INVALID);

    // Only the start, flagged as the last. Then only the end.
    for (queue_id, offset) in [(2, 0), (3, 63 * KIB)] {
        setup.owner.stain();
        let mut queue = setup.controller.queue(queue_id, 16);
        let id = queue.submit(write(0, 64 * KIB), Data::OnRequest(&[1; 64 * KIB]));
        let connection = &mut queue.connection;
        let request: Transfer = connection.receive().unwrap().header();
        let header = Transfer::new(id, request.tag.get(), offset, KIB);
        connection.send(&connection.encode(PduKind::HOST_DATA, true, &header, &[1; KIB]));
        connection.finish();
        connection.expect_close();
        setup.check_file();
        // The controller may have gone with that queue.
        setup.controller = raw::Host::new(setup.target.tcp()).connect();
    }
    let mut queue = setup.controller.queue(1, 16);
    assert_same(&queue.read(0, 64 * KIB).into_data(), &setup.model[..64 * KIB]);
}

#[test]
fn copies_and_fused_pairs_store_only_their_own_bytes() {
    let mut setup = Setup::new();
    let sources = [(8, 1), (100, 600), (20, 3), (30, 64)];
    let copy = command(IoOpcode::COPY.0, 1, &[2048, 0, sources.len() as u32 - 1]);
    setup.execute(copy, Data::InCapsule(&copy_sources(&sources))).result();
    let part =
        |(start, blocks): (u64, u32)| &setup.model[start as usize * 512..][..blocks as usize * 512];
    let copied = sources.map(part).concat();
    setup.model[MIB..][..copied.len()].copy_from_slice(&copied);

    setup.owner.stain();
    let (old, new) = (setup.model[..KIB].to_vec(), pattern(2, KIB));
    let statuses = setup.queue.statuses([
        (fused(1, block_command(IoOpcode::COMPARE, 0, 2)), Data::InCapsule(&old)),
        (fused(2, write(0, KIB)), Data::OnRequest(&new)),
    ]);
    assert_eq!(statuses, [0, 0]);
    setup.model[..KIB].copy_from_slice(&new);
    setup.check_file();
}

#[test]
fn answers_that_are_shorter_than_their_buffers_are_padded_or_refused() {
    let mut setup = Setup::new();
    for bytes in [4, 4 * KIB, 16 * KIB, 64 * KIB] {
        let report = command(IoOpcode::RESERVATION_REPORT.0, 1, &[bytes as u32 / 4 - 1, 1]);
        assert_eq!(setup.execute(report, Data::Expect(bytes)).into_data().len(), bytes);
        let mut logs = 0;
        for log in (0..=0x10).chain([0x70, 0x80]) {
            setup.owner.stain();
            logs += clean(setup.controller.log(LogId(log), 0, bytes)).data.len() / bytes;
        }
        assert!(logs >= 3, "only {logs} logs could be read in {bytes} bytes");
        // Identify, Get Log Page for one dword, and Get Features with no data and with some.
        let others =
            (0..8).map(|subject| (0x06, subject)).chain([(0x02, 2), (0x0a, 7), (0x0a, 0x81)]);
        for (opcode, dword) in others {
            setup.owner.stain();
            clean(
                setup.controller.admin.execute(command(opcode, 1, &[dword]), Data::Expect(bytes)),
            );
        }
    }
}
