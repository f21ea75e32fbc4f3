//! An application's own commands, on admin and I/O queues alike.

use farblock_nvme::{Command, Direction, Nsid};

/// The answer to a raw command.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Response {
    /// Dwords 0 and 1 of the completion.
    pub result: u64,
    /// The command's data, filled in if the opcode says that it comes from the target.
    pub data: Vec<u8>,
}

/// Keeps a raw command's opcode and dwords. The flags, the CID and the SGL are the queue's to set.
pub(crate) fn sanitize(raw: &Command, nsid: Nsid) -> Command {
    let mut command = Command::new(raw.opcode, nsid.0, raw.dwords);
    command.dwords_2_3 = raw.dwords_2_3;
    command
}

/// Whether a command can carry so many bytes of data.
pub(crate) fn can_carry(command: &Command, bytes: usize, mdts_bytes: usize) -> bool {
    let has_data = matches!(command.direction(), Direction::ToHost | Direction::ToTarget);
    bytes <= mdts_bytes && (has_data || bytes == 0)
}
