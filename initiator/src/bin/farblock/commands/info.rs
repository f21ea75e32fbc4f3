//! `farblock info`.

use farblock::polled::Subsystem;
use farblock_fabric::Size;
use serde_json::json;

use crate::attach::report::PathReport;
use crate::flags::Query;
use crate::output::{self, yes_or_no};

pub fn run(Query { paths, json, connection }: Query) -> anyhow::Result<()> {
    let (connected, id) = Subsystem::locate(&paths, &connection.one_shot_options()?)?;
    let (subsystem, namespace) = (connected.info(), connected.namespace(id)?);
    let paths = Vec::from_iter(connected.paths().into_iter().map(PathReport::from));
    let uuid = namespace.uuid.map(|uuid| uuid.to_string());
    let (nguid, eui64) = (namespace.nguid.map(hex), namespace.eui64.map(hex));
    if json {
        return output::json(&json!({
            "nqn": subsystem.nqn.as_str(),
            "nsid": id,
            "uuid": uuid,
            "nguid": nguid,
            "eui64": eui64,
            "serial": subsystem.serial,
            "model": subsystem.model,
            "firmware": subsystem.firmware,
            "size_bytes": namespace.size_bytes,
            "block_size": namespace.block_size,
            "physical_block_size": namespace.physical_block_size,
            "optimal_io_bytes": namespace.optimal_io_bytes,
            "discard_granularity": namespace.discard_granularity,
            "max_transfer_bytes": namespace.max_transfer_bytes,
            "read_only": namespace.read_only,
            "write_cache": namespace.write_cache,
            "can_discard": namespace.can_discard,
            "can_write_zeroes": namespace.can_write_zeroes,
            "max_compare_and_write_bytes": namespace.max_compare_and_write_bytes,
            "can_copy": namespace.can_copy,
            "can_verify": namespace.can_verify,
            "can_reserve": namespace.can_reserve,
            "can_persist_reservations": namespace.can_persist_reservations,
            "paths": paths,
        }));
    }
    let size = |bytes: u32| Some(Size(bytes.into()).to_string());
    let yes = |yes| Some(yes_or_no(yes));
    let max_compared = namespace.max_compare_and_write_bytes;
    let fields = [
        ("NQN", Some(subsystem.nqn.to_string())),
        ("NSID", Some(id.to_string())),
        ("Size", Some(format!("{} ({} bytes)", Size(namespace.size_bytes), namespace.size_bytes))),
        ("Block", size(namespace.block_size)),
        ("Physical block", size(namespace.physical_block_size)),
        ("Largest transfer", size(namespace.max_transfer_bytes)),
        ("Read-only", yes(namespace.read_only)),
        ("Volatile cache", yes(namespace.write_cache)),
        ("Discard", yes(namespace.can_discard)),
        ("Write zeroes", yes(namespace.can_write_zeroes)),
        ("Compare and write", if max_compared > 0 { size(max_compared) } else { yes(false) }),
        ("Copy", yes(namespace.can_copy)),
        ("Verify", yes(namespace.can_verify)),
        ("Reservations", yes(namespace.can_reserve)),
        ("UUID", uuid),
        ("NGUID", nguid),
        ("EUI-64", eui64),
        ("Model", Some(subsystem.model)),
        ("Serial", Some(subsystem.serial)),
        ("Firmware", Some(subsystem.firmware)),
    ];
    let paths = paths.iter().map(|path| ("Path", Some(path.to_string())));
    output::table(fields.into_iter().chain(paths).filter_map(|(name, it)| Some([name.into(), it?])))
}

fn hex<const N: usize>(bytes: [u8; N]) -> String {
    bytes.map(|byte| format!("{byte:02x}")).concat()
}
