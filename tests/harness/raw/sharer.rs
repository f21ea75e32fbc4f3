//! The reservation commands, from the standard's numbers and not from the product's layouts.

use super::{Controller, Data, Host, Queue, command};

/// A host that shares namespace 1, with a controller and one I/O queue.
///
/// The methods that send a reservation command return its status code.
pub struct Sharer {
    /// Its host ID.
    pub id: [u8; 16],
    /// Its controller.
    pub controller: Controller,
    /// I/O queue 1.
    pub queue: Queue,
}

/// What Reservation Report says.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// GEN.
    pub generation: u32,
    /// RTYPE.
    pub kind: u8,
    /// PTPLS.
    pub persistent: bool,
    /// The key of each registrant and whether it holds the reservation, in ascending order.
    pub keys: Vec<(u64, bool)>,
}

impl Sharer {
    /// Connects as the host that has this short name.
    #[track_caller]
    pub fn connect(address: &str, name: &str) -> Self {
        let host = Host::named(address, name);
        let controller = host.connect();
        Self { id: host.id(), queue: controller.queue(1, 16), controller }
    }

    /// Sends a reservation command with this dword 10 and these keys.
    #[track_caller]
    pub fn send(&mut self, opcode: u8, dword: u32, keys: &[u64]) -> u16 {
        let data = Vec::from_iter(keys.iter().flat_map(|key| key.to_le_bytes()));
        self.queue.execute(command(opcode, 1, &[dword]), Data::InCapsule(&data)).code()
    }

    /// Registers, and leaves persistence as it is.
    pub fn register(&mut self, key: u64) -> u16 {
        self.send(0x0d, 0, &[0, key])
    }

    /// Unregisters.
    pub fn unregister(&mut self, key: u64) -> u16 {
        self.send(0x0d, 1, &[key, 0])
    }

    /// Takes a reservation of this type.
    pub fn acquire(&mut self, key: u64, kind: u8) -> u16 {
        self.send(0x11, u32::from(kind) << 8, &[key, 0])
    }

    /// Preempts the hosts that have the key `victim`.
    pub fn preempt(&mut self, key: u64, kind: u8, victim: u64) -> u16 {
        self.send(0x11, u32::from(kind) << 8 | 1, &[key, victim])
    }

    /// Preempts the hosts that have the key `victim`, and aborts their commands.
    pub fn preempt_and_abort(&mut self, key: u64, kind: u8, victim: u64) -> u16 {
        self.send(0x11, u32::from(kind) << 8 | 2, &[key, victim])
    }

    /// Gives a reservation up.
    pub fn release(&mut self, key: u64, kind: u8) -> u16 {
        self.send(0x15, u32::from(kind) << 8, &[key])
    }

    /// Removes the reservation and every registrant.
    pub fn clear(&mut self, key: u64) -> u16 {
        self.send(0x15, 1, &[key])
    }

    /// The first `length` bytes of the extended report.
    #[track_caller]
    pub fn report_bytes(&mut self, length: usize) -> Vec<u8> {
        let report = command(0x0e, 1, &[length as u32 / 4 - 1, 1]);
        self.queue.execute(report, Data::Expect(length)).into_data()
    }

    /// What Reservation Report says now.
    #[track_caller]
    pub fn report(&mut self) -> Report {
        Report::parse(&self.report_bytes(4096))
    }

    /// Empties its notification log, and gives the type of each record.
    #[track_caller]
    pub fn notifications(&mut self) -> Vec<u8> {
        std::iter::repeat_with(|| self.notification()[8]).take_while(|&kind| kind != 0).collect()
    }

    /// Takes one record from the reservation notification log.
    #[track_caller]
    pub fn notification(&mut self) -> Vec<u8> {
        self.controller.log(farblock_nvme::log::LogId(0x80), 0, 64).into_data()
    }
}

impl Report {
    /// Reads the extended form.
    pub fn parse(bytes: &[u8]) -> Self {
        let count = u16::from_le_bytes([bytes[5], bytes[6]]).into();
        let entry = |it: &[u8]| (u64::from_le_bytes(it[8..16].try_into().unwrap()), it[2] & 1 == 1);
        let mut keys = Vec::from_iter(bytes[64..].chunks(64).take(count).map(entry));
        keys.sort_unstable();
        let generation = u32::from_le_bytes(bytes[..4].try_into().unwrap());
        Self { generation, kind: bytes[4], persistent: bytes[9] == 1, keys }
    }
}
