//! What is taken from an application's own command, on admin and I/O queues alike.

use farblock_nvme::{Command, Direction};

/// Its opcode and dwords, for `nsid`. The flags, the ID and the descriptor are the queue's to set.
pub(crate) fn cleaned(raw: &Command, nsid: u32) -> Command {
    let mut command = Command::new(raw.opcode, nsid, raw.dwords);
    command.dwords_2_3 = raw.dwords_2_3;
    command
}

/// Whether it can move `bytes` of data, where a command moves at most `most`.
pub(crate) fn can_carry(command: &Command, bytes: usize, most: usize) -> bool {
    let has_data = matches!(command.direction(), Direction::ToHost | Direction::ToTarget);
    bytes <= most && (has_data || bytes == 0)
}
