//! Prints the CRC32C of a namespace, with several async reads in flight on registered memory.
//!
//! `cargo run --release --example concurrent -- tcp://127.0.0.1`

use std::collections::VecDeque;
use std::error::Error;

use farblock::{Memory, Namespace};

const READS: usize = 8;
const READ_BYTES: usize = 1 << 20;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let disk = Namespace::connect(&std::env::args().nth(1).ok_or("name a namespace")?).await?;
    let size = disk.info()?.size_bytes;
    let mut arena = Memory::new(vec![0; READS * READ_BYTES]);
    disk.register(&arena)?;
    let mut free = Vec::from_iter((0..READS).map(|_| arena.split_to(READ_BYTES)));

    let (mut reads, mut offset, mut checksum) = (VecDeque::new(), 0, 0);
    loop {
        while offset < size
            && let Some(mut piece) = free.pop()
        {
            let (disk, piece) =
                (disk.clone(), piece.split_to(READ_BYTES.min((size - offset) as usize)));
            reads.push_back(tokio::spawn(async move { disk.read_into(offset, piece).await }));
            offset += READ_BYTES as u64;
        }
        let Some(oldest) = reads.pop_front() else { break };
        let (outcome, piece) = oldest.await?;
        outcome?;
        checksum = crc32c::crc32c_append(checksum, &piece);
        free.push(piece);
    }
    println!("{checksum:08x}");
    Ok(())
}
