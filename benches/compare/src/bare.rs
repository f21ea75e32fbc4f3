//! The bytes of NVMe/TCP between two spinning threads, with no protocol and no storage.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use crate::Setup;
use crate::work::{Sample, Work};

/// The most messages in one write, so that the other end can start on them.
const BATCH: usize = 32;

struct End {
    stream: TcpStream,
    core: usize,
    sends: usize,
    receives: usize,
}

impl End {
    /// Sends `head_start` messages, and one more for each received. Returns how many were received.
    fn run(mut self, head_start: usize, until: Instant) -> io::Result<usize> {
        crate::pin(self.core)?;
        self.stream.set_nodelay(true)?;
        self.stream.set_nonblocking(true)?;
        let room = |message: usize| vec![1; (message * BATCH).min(256 << 10)];
        let (outgoing, mut incoming) = (room(self.sends), room(self.receives));
        let (mut sent, mut received) = (0, 0);
        while Instant::now() < until {
            let owed = (head_start + received / self.receives) * self.sends - sent;
            if owed > 0 {
                sent += moved(self.stream.write(&outgoing[..owed.min(outgoing.len())]))?;
            }
            received += moved(self.stream.read(&mut incoming))?;
        }
        Ok(received / self.receives)
    }
}

/// The bytes that were transferred. The peer may close a moment before this end's time is up.
fn moved(result: io::Result<usize>) -> io::Result<usize> {
    use ErrorKind::{BrokenPipe, ConnectionReset, WouldBlock};
    match result {
        Err(error) if matches!(error.kind(), WouldBlock | BrokenPipe | ConnectionReset) => Ok(0),
        other => other,
    }
}

pub fn exchange(setup: &Setup, work: &Work) -> Result<Sample> {
    let (request, response) =
        if work.writes() { (72 + work.bytes, 24) } else { (72, 24 + work.bytes) };
    let listener = TcpListener::bind((setup.ip(), 0))?;
    let stream = TcpStream::connect(listener.local_addr()?)?;
    let client = End { stream, core: setup.initiator_core, sends: request, receives: response };
    let stream = listener.accept()?.0;
    let server = End { stream, core: setup.target_cores[0], sends: response, receives: request };
    let (seconds, depth) = (setup.arguments.seconds, work.depth);
    let until = Instant::now() + Duration::from_secs(seconds.into());
    let ends = [
        thread::spawn(move || server.run(0, until)),
        thread::spawn(move || client.run(depth, until)),
    ];
    let [served, answered] =
        ends.map(|end| end.join().map_err(|_| anyhow!("a thread has panicked")));
    served??;
    Ok(Sample { iops: answered?? as f64 / f64::from(seconds), p99_micros: None })
}
