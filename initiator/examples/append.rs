//! Writes each line of standard input to a block of its own, durably, with the polled API. It waits
//! on the queue's descriptor, as a program with an event loop of its own would.
//!
//! `cargo run --release --example append -- tcp://127.0.0.1 <lines`

use std::error::Error;
use std::io;

use farblock::polled::{Operation, Subsystem};
use farblock::{Memory, Options};
use rustix::event::{PollFd, PollFlags, poll};

const DEPTH: usize = 16;

fn main() -> Result<(), Box<dyn Error>> {
    let location = std::env::args().nth(1).ok_or("name a namespace")?.parse()?;
    let (subsystem, nsid) = Subsystem::locate(&[location], &Options::new())?;
    let block_size = subsystem.namespace(nsid)?.block_size as usize;
    let mut arena = Memory::new(vec![0; DEPTH * block_size]);
    subsystem.register(&arena)?;
    let mut free = Vec::from_iter((0..DEPTH).map(|_| vec![arena.split_to(block_size)]));
    let mut queue = subsystem.queue()?;
    let descriptor = queue.descriptor()?;

    let mut lines = (0..).zip(io::stdin().lines());
    loop {
        while !free.is_empty()
            && let Some((number, line)) = lines.next()
        {
            let (line, mut memory) = (line?, free.remove(0));
            memory[0].fill(0);
            memory[0]
                .get_mut(..line.len())
                .ok_or("a line is too long")?
                .copy_from_slice(line.as_bytes());
            let offset = number * block_size as u64;
            queue.submit(nsid, Operation::WriteFrom { offset, memory, durable: true }, number);
        }
        if free.len() == DEPTH {
            return Ok(());
        }
        queue.arm();
        poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None)?;
        queue.poll();
        while let Some(write) = queue.completion() {
            write.result.map_err(|error| format!("line {}: {error}", write.token + 1))?;
            free.push(write.memory);
        }
    }
}
