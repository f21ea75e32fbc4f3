//! Counts the blocks of a namespace that are not all zeroes, with the polled API.
//!
//! `cargo run --release --example scan -- tcp://127.0.0.1`

use std::error::Error;

use farblock::Options;
use farblock::polled::{Operation, Subsystem};

const DEPTH: usize = 32;
const READ_BYTES: u64 = 128 << 10;

fn main() -> Result<(), Box<dyn Error>> {
    let location = std::env::args().nth(1).ok_or("name a namespace")?.parse()?;
    let (subsystem, nsid) = Subsystem::locate(&[location], &Options::new())?;
    let namespace = subsystem.namespace(nsid)?;
    let (size, block_size) = (namespace.size_bytes, namespace.block_size as usize);
    let mut queue = subsystem.queue()?;

    let (mut offset, mut in_flight, mut used) = (0, 0, 0);
    while offset < size || in_flight > 0 {
        while offset < size
            && in_flight < DEPTH
            && let Some(buffer) = queue.buffer(READ_BYTES.min(size - offset) as usize)
        {
            queue.submit(nsid, Operation::Read { offset, buffer }, offset);
            offset += READ_BYTES;
            in_flight += 1;
        }
        queue.wait(None);
        while let Some(read) = queue.completion() {
            read.result.map_err(|error| format!("at offset {}: {error}", read.token))?;
            let blocks = read.buffer.iter().flat_map(|buffer| buffer.chunks(block_size));
            used += blocks.filter(|block| block.iter().any(|&byte| byte != 0)).count();
            in_flight -= 1;
        }
    }
    println!("{used} of {} blocks hold data", size / block_size as u64);
    Ok(())
}
