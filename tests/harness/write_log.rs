//! What a drive would hold had its power failed, by the kernel's `dm-log-writes`.
//!
//! That target logs a write only once a flush or its own FUA has made it durable, and a mark at once. So
//! the log up to a mark is the least that a drive must have kept at that moment.

use std::fs;

use crate::data::Direct;
use crate::device::{dmsetup, mapped};
use crate::{MIB, lab};

const SECTOR_BYTES: usize = 512;
const LOG_BYTES: usize = 16 * MIB;
const MAGIC: usize = 0x006a_7366_7773_6872;
const DISCARD: usize = 1 << 2;
const MARK: usize = 1 << 3;

/// A device whose durable writes are logged.
pub struct WriteLog {
    /// The device.
    pub path: String,
    log: String,
    image: Vec<u8>,
}

impl WriteLog {
    /// Puts the device on the first `bytes` of [`lab::DRIVE`], as they are now. The log goes behind them.
    #[track_caller]
    pub fn start(bytes: usize) -> Self {
        let (drive, sectors) = (lab::DRIVE, bytes / SECTOR_BYTES);
        let image = Direct::open(drive).read(0, bytes);
        let data = mapped("data", &format!("0 {sectors} linear {drive} 0"));
        let log =
            mapped("log", &format!("0 {} linear {drive} {sectors}", LOG_BYTES / SECTOR_BYTES));
        let path = mapped("logged", &format!("0 {sectors} log-writes {data} {log}"));
        Self { path, log, image }
    }

    /// Marks this moment.
    #[track_caller]
    pub fn mark(&self, number: usize) {
        dmsetup(&format!("message logged 0 mark {number}")).succeeds();
    }

    /// From now on the kernel drops every flush and FUA on its way to the device.
    pub fn lose_flushes(&self) {
        let name = self.path.strip_prefix("/dev/").unwrap();
        fs::write(format!("/sys/block/{name}/queue/write_cache"), "write through").unwrap();
    }

    /// Removes the device, and shows `look` the number of each mark and the drive's bytes at it.
    #[track_caller]
    pub fn replay(mut self, mut look: impl FnMut(usize, &[u8])) {
        // This completes the log.
        dmsetup("remove --retry logged").succeeds();
        let log = Direct::open(&self.log).read(0, LOG_BYTES);
        dmsetup("remove --retry log data").succeeds();

        let words = |at: usize| {
            [0, 8, 16, 24].map(|it| usize::from_le_bytes(log[at + it..][..8].try_into().unwrap()))
        };
        let [magic, version, entries, sector_bytes] = words(0);
        assert_eq!((magic, version, sector_bytes as u32), (MAGIC, 1, SECTOR_BYTES as u32));
        let mut at = SECTOR_BYTES;
        for _ in 0..entries {
            let [sector, sectors, flags, text_bytes] = words(at);
            let text = &log[at + 32..][..text_bytes];
            let blocks = &mut self.image[sector * SECTOR_BYTES..][..sectors * SECTOR_BYTES];
            at += SECTOR_BYTES;
            if flags & MARK != 0 {
                // The kernel sets a last mark of its own, which is no number.
                if let Ok(number) = String::from_utf8_lossy(text).parse() {
                    look(number, &self.image);
                }
            } else if flags & DISCARD != 0 {
                blocks.fill(0xdd);
            } else {
                blocks.copy_from_slice(&log[at..][..blocks.len()]);
                at += blocks.len();
            }
        }
    }
}
