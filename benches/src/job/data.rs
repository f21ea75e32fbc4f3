//! The options that say what a job writes, and how it checks that.

use anyhow::{Context, Result, bail, ensure};

use super::given::{Given, Unsupported};
use super::options::listed;

/// The accepted `verify` methods. All compare every byte, which is at least as strict.
const CHECKSUMS: &str = "1 md5 crc64 crc32c crc32c-intel crc32 crc16 crc7 xxhash sha512 sha256 \
    sha1 sha3-224 sha3-256 sha3-384 sha3-512 meta";

const MAX_PATTERN_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Verify {
    #[default]
    Off,
    Checksum,
    /// The data is the pattern alone.
    Pattern,
}

#[derive(Clone, Debug)]
pub struct Data {
    verify: Option<Verify>,
    pub verify_pattern: Vec<u8>,
    verify_interval: u64,
    pub verify_backlog: u64,
    pub verify_backlog_batch: u64,
    pub verify_dump: bool,
    pub do_verify: bool,
    pub verify_only: bool,

    pub zero_buffers: bool,
    pub refill_buffers: bool,
    pub scramble_buffers: bool,
    pub buffer_pattern: Vec<u8>,
    pub compress_percentage: u64,
    pub compress_chunk: u64,
    pub dedupe_percentage: u64,
    /// Duplicates repeat any of the first writes, and not the last one.
    pub dedupes_working_set: bool,
    pub dedupe_working_set_percentage: u64,
    pub dedupe_global: bool,
}

impl Default for Data {
    fn default() -> Self {
        Self {
            verify: None,
            verify_pattern: Vec::new(),
            verify_interval: 0,
            verify_backlog: 0,
            verify_backlog_batch: 0,
            verify_dump: false,
            do_verify: true,
            verify_only: false,
            zero_buffers: false,
            refill_buffers: false,
            scramble_buffers: true,
            buffer_pattern: Vec::new(),
            compress_percentage: 0,
            compress_chunk: 512,
            dedupe_percentage: 0,
            dedupes_working_set: false,
            dedupe_working_set_percentage: 5,
            dedupe_global: false,
        }
    }
}

impl Data {
    pub(super) fn apply(&mut self, name: &str, given: Given) -> Result<()> {
        match name {
            "verify" => {
                self.verify = Some(match given.text()? {
                    "0" => Verify::Off,
                    "pattern" => Verify::Pattern,
                    method if listed(CHECKSUMS, method) => Verify::Checksum,
                    _ => bail!("that method is not supported. Use crc32c or another checksum"),
                })
            }
            "verify_pattern" => self.verify_pattern = pattern(given.text()?)?,
            "verify_interval" => self.verify_interval = given.number()?,
            "verify_backlog" => self.verify_backlog = given.number()?,
            "verify_backlog_batch" => self.verify_backlog_batch = given.number()?,
            "verify_dump" => self.verify_dump = given.switch()?,
            "do_verify" => self.do_verify = given.switch()?,
            "verify_only" => self.verify_only = given.switch()?,
            "zero_buffers" => self.zero_buffers = given.switch()?,
            "refill_buffers" => self.refill_buffers = given.switch()?,
            "scramble_buffers" => self.scramble_buffers = given.switch()?,
            "buffer_pattern" => self.buffer_pattern = pattern(given.text()?)?,
            "buffer_compress_percentage" => self.compress_percentage = given.within(0..=100)?,
            "buffer_compress_chunk" => self.compress_chunk = given.within(0..=1 << 30)?,
            "dedupe_percentage" => self.dedupe_percentage = given.within(0..=100)?,
            "dedupe_mode" => {
                ensure!(listed("repeat working_set", given.text()?), "give repeat or working_set");
                self.dedupes_working_set = given.text()? == "working_set";
            }
            "dedupe_working_set_percentage" => {
                self.dedupe_working_set_percentage = given.within(0..=100)?
            }
            "dedupe_global" => self.dedupe_global = given.switch()?,
            _ => bail!(Unsupported),
        }
        Ok(())
    }

    /// As in fio, a `verify_pattern` is verified with a checksum unless `verify` says otherwise.
    pub fn verify(&self) -> Verify {
        self.verify.unwrap_or(if self.verify_pattern.is_empty() {
            Verify::Off
        } else {
            Verify::Checksum
        })
    }

    pub fn verifies(&self) -> bool {
        self.verify() != Verify::Off
    }

    /// Whether a disk that compresses or deduplicates is meant to gain from it.
    pub fn is_reducible(&self) -> bool {
        self.compress_percentage > 0 || self.dedupe_percentage > 0
    }

    /// The patterns that it may write with no watermark.
    pub fn patterns(&self) -> impl Iterator<Item = &[u8]> {
        [&self.verify_pattern[..], &self.buffer_pattern].into_iter().filter(|it| !it.is_empty())
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            !self.verify_only || self.verifies(),
            "verify_only needs verify, as in verify=crc32c"
        );
        ensure!(!self.verify_only || self.do_verify, "verify_only with do_verify=0 checks nothing");
        if self.verify() == Verify::Pattern {
            let bytes = self.verify_pattern.len() as u64;
            ensure!(bytes > 0, "verify=pattern needs a verify_pattern");
            ensure!(
                self.verify_interval.is_multiple_of(bytes),
                "make verify_interval a multiple of the pattern's length, which is {bytes}"
            );
        }
        ensure!(
            self.dedupe_percentage == 0 || self.buffer_pattern.is_empty(),
            "dedupe_percentage is not supported with a buffer_pattern. Take out one"
        );
        ensure!(
            !self.verifies() || !self.is_reducible(),
            "verify writes data of its own, which cannot be made to compress or repeat. Take out one"
        );
        Ok(())
    }
}

/// Any run of hexadecimal numbers, decimal ones and "strings".
fn pattern(mut text: &str) -> Result<Vec<u8>> {
    let form = "give hexadecimal or decimal numbers or \"strings\", as in 0xdeadbeef. Files and %o \
                are not supported";
    let (mut bytes, end) = (Vec::new(), |text: &str, radix| {
        text.find(|c: char| !c.is_digit(radix)).unwrap_or(text.len())
    });
    while !text.is_empty() {
        if let Some(rest) = text.strip_prefix('"') {
            let string;
            (string, text) = rest.split_once('"').context(form)?;
            bytes.extend(string.bytes());
        } else if let Some(rest) = text.strip_prefix("0x").or(text.strip_prefix("0X")) {
            let mut length = end(rest, 16);
            length -= usize::from(length > 0 && rest[length - 1..].starts_with("0x"));
            ensure!(length > 0, form);
            let digits = format!("{:0>1$}", &rest[..length], length.next_multiple_of(2));
            for at in (0..digits.len()).step_by(2) {
                bytes.push(u8::from_str_radix(&digits[at..at + 2], 16)?);
            }
            text = &rest[length..];
        } else {
            let sign = usize::from(text.starts_with('-'));
            let (number, rest) = text.split_at(sign + end(&text[sign..], 10));
            let number: i32 = number.parse().ok().context(form)?;
            let used = 4 - (number.leading_zeros() as usize / 8).min(3);
            bytes.extend(&number.to_le_bytes()[..used]);
            text = rest;
        }
        ensure!(bytes.len() <= MAX_PATTERN_BYTES, "a pattern may have {MAX_PATTERN_BYTES} bytes");
    }
    ensure!(!bytes.is_empty(), form);
    Ok(bytes)
}
