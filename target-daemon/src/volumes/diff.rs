//! Ceph's RBD diff format, version 1, and the trailer that Farblock adds.
//!
//! `rbd import-diff` stops reading at the end record, so it passes over the trailer.
//! `docs/internals/formats.md` gives the layout.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;

use uuid::Uuid;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const BANNER: &[u8; 12] = b"rbd diff v1\n";
const TRAILER_MAGIC: [u8; 12] = *b"farblock v1\n";

/// What `rbd` allows for the name of a snapshot.
const MAX_NAME_BYTES: u32 = 4096;

/// The most data in a record that is written, and in one piece that is read.
pub const PIECE_BYTES: usize = 4 << 20;

/// `rbd` takes the length of a range as a 32-bit number.
const MAX_ZERO_BYTES: u64 = 1 << 30;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Header {
    /// The name of the snapshot that the stream starts from, unless it starts from zeroes.
    pub from: Option<String>,
    pub to: Option<String>,
    pub size_bytes: u64,
}

/// The UUIDs are those of the contents of the two snapshots.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trailer {
    pub from: Option<Uuid>,
    pub to: Uuid,
    pub block_size: u32,
}

/// A CRC-32C of the whole stream follows it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RawTrailer {
    magic: [u8; 12],
    from: [u8; 16],
    to: [u8; 16],
    block_size: U32,
}

#[derive(Debug, PartialEq)]
pub enum Piece<'a> {
    Data { offset: u64, bytes: &'a [u8] },
    Zeroes(Range<u64>),
}

#[derive(Debug, thiserror::Error)]
pub enum StreamError {
    #[error("the stream is damaged: {0}")]
    Damaged(&'static str),
    #[error("this is not the output of `farblockd volume export` or `rbd export-diff`")]
    Foreign,
    #[error("cannot read the stream: {0}")]
    Io(io::Error),
}

use StreamError::Damaged;

impl From<io::Error> for StreamError {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof {
            Damaged("it is cut short")
        } else {
            Self::Io(error)
        }
    }
}

pub struct Writer<W: Write>(crc32c::Crc32cWriter<W>);

impl<W: Write> Writer<W> {
    pub fn new(output: W, header: &Header) -> io::Result<Self> {
        let mut output = crc32c::Crc32cWriter::new(output);
        output.write_all(BANNER)?;
        for (tag, name) in [(b"f", &header.from), (b"t", &header.to)] {
            if let Some(name) = name {
                output.write_all(
                    &[tag, &(name.len() as u32).to_le_bytes()[..], name.as_bytes()].concat(),
                )?;
            }
        }
        output.write_all(&[b"s", &header.size_bytes.to_le_bytes()[..]].concat())?;
        Ok(Self(output))
    }

    pub fn write(&mut self, piece: Piece<'_>) -> io::Result<()> {
        let mut record = |tag: &[u8; 1], offset: u64, length: u64| {
            self.0.write_all(&[&tag[..], &offset.to_le_bytes(), &length.to_le_bytes()].concat())
        };
        match piece {
            Piece::Data { offset, bytes } => {
                record(b"w", offset, bytes.len() as u64).and_then(|()| self.0.write_all(bytes))
            }
            Piece::Zeroes(range) => {
                (range.clone().step_by(MAX_ZERO_BYTES as usize)).try_for_each(|offset| {
                    record(b"z", offset, MAX_ZERO_BYTES.min(range.end - offset))
                })
            }
        }
    }

    pub fn finish(mut self, Trailer { from, to, block_size }: Trailer) -> io::Result<W> {
        let (from, to) = (from.unwrap_or_default().into_bytes(), to.into_bytes());
        let trailer = RawTrailer { magic: TRAILER_MAGIC, from, to, block_size: block_size.into() };
        self.0.write_all(&[b"e", trailer.as_bytes()].concat())?;
        self.0.write_all(&self.0.crc32c().to_le_bytes())?;
        self.0.flush()?;
        Ok(self.0.into_inner())
    }
}

/// Nothing that this gives can be trusted before [`Reader::finish`] has succeeded.
pub struct Reader<R: Read> {
    input: crc32c::Crc32cReader<R>,
    size_bytes: u64,
    /// The tag of the next record, if it has been read.
    tag: Option<u8>,
    /// What is left of a record of data.
    unread: Range<u64>,
    buffer: Vec<u8>,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R) -> Result<(Header, Self), StreamError> {
        let input = crc32c::Crc32cReader::new(input);
        let mut reader = Self { input, size_bytes: 0, tag: None, unread: 0..0, buffer: Vec::new() };
        match &*reader.rest(BANNER.len())? {
            [] => return Err(Damaged("it is empty")),
            banner if banner != BANNER => return Err(StreamError::Foreign),
            _ => {}
        }
        let mut header = Header::default();
        loop {
            match reader.array()? {
                [b'f'] if header.from.is_none() => header.from = Some(reader.name()?),
                [b't'] if header.to.is_none() => header.to = Some(reader.name()?),
                [b's'] if header.size_bytes == 0 => {
                    header.size_bytes = u64::from_le_bytes(reader.array()?)
                }
                [tag] if header.size_bytes > 0 => {
                    (reader.tag, reader.size_bytes) = (Some(tag), header.size_bytes);
                    return Ok((header, reader));
                }
                _ => return Err(Damaged("it gives no size")),
            }
        }
    }

    /// `None` at the end record.
    pub fn piece(&mut self) -> Result<Option<Piece<'_>>, StreamError> {
        while self.unread.is_empty() {
            match self.tag.take().map_or_else(|| self.array(), |tag| Ok([tag]))? {
                [b'w'] => self.unread = self.range()?,
                [b'z'] => return Ok(Some(Piece::Zeroes(self.range()?))),
                [b'e'] => {
                    self.tag = Some(b'e');
                    return Ok(None);
                }
                _ => return Err(Damaged("a record is of an unknown kind")),
            }
        }
        let offset = self.unread.start;
        self.buffer.resize((self.unread.end - offset).min(PIECE_BYTES as u64) as usize, 0);
        self.input.read_exact(&mut self.buffer)?;
        self.unread.start += self.buffer.len() as u64;
        Ok(Some(Piece::Data { offset, bytes: &self.buffer }))
    }

    /// Reads to the end, and checks the whole stream. `None` if it has no trailer.
    pub fn finish(mut self) -> Result<Option<Trailer>, StreamError> {
        while self.piece()?.is_some() {}
        let bytes = self.rest(size_of::<RawTrailer>())?;
        if bytes.is_empty() {
            return Ok(None);
        }
        let trailer =
            RawTrailer::read_from_bytes(&bytes).map_err(|_| Damaged("it is cut short"))?;
        if self.input.crc32c().to_le_bytes() != self.array()? || trailer.magic != TRAILER_MAGIC {
            return Err(Damaged("its checksum is wrong"));
        } else if !self.rest(1)?.is_empty() {
            return Err(Damaged("more follows its end. Import one stream at a time"));
        }
        let from = Some(Uuid::from_bytes(trailer.from)).filter(|it| !it.is_nil());
        Ok(Some(Trailer {
            from,
            to: Uuid::from_bytes(trailer.to),
            block_size: trailer.block_size.get(),
        }))
    }

    fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map(|()| bytes)
    }

    /// The next bytes, which are fewer than `most` only at the end.
    fn rest(&mut self, most: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.input.by_ref().take(most as u64).read_to_end(&mut bytes).map(|_| bytes)
    }

    fn name(&mut self) -> Result<String, StreamError> {
        let length = Some(u32::from_le_bytes(self.array()?)).filter(|&it| it <= MAX_NAME_BYTES);
        let bytes = self.rest(length.ok_or(Damaged("a name is too long"))? as usize)?;
        String::from_utf8(bytes).map_err(|_| Damaged("a name is not text"))
    }

    fn range(&mut self) -> Result<Range<u64>, StreamError> {
        let (start, length) =
            (u64::from_le_bytes(self.array()?), u64::from_le_bytes(self.array()?));
        let end = start.checked_add(length).filter(|&end| end <= self.size_bytes);
        Ok(start..end.ok_or(Damaged("a record lies beyond the volume's end"))?)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    const TRAILER: Trailer =
        Trailer { from: Some(Uuid::max()), to: Uuid::from_u128(2), block_size: 512 };

    /// The 64 bytes of a volume that held only ones, after the stream.
    fn apply(stream: &[u8]) -> Result<(Header, Vec<u8>, Option<Trailer>), StreamError> {
        let ((header, mut reader), mut volume) = (Reader::new(stream)?, vec![1; 64]);
        while let Some(piece) = reader.piece()? {
            let (range, bytes) = match piece {
                Piece::Data { offset, bytes } => (offset..offset + bytes.len() as u64, bytes),
                Piece::Zeroes(range) => (range, &[0; 64][..]),
            };
            assert!(range.end <= header.size_bytes);
            volume
                .iter_mut()
                .skip(range.start as usize)
                .take(range.count())
                .zip(bytes)
                .for_each(|(to, from)| *to = *from);
        }
        Ok((header, volume, reader.finish()?))
    }

    #[test]
    fn a_stream_in_cephs_layout_is_read_and_has_no_trailer() {
        let number = |it: u64| it.to_le_bytes();
        let parts: [&[u8]; 9] = [
            b"rbd diff v1\nt\x01\0\0\0bs",
            &number(64),
            b"w",
            &number(1),
            &number(2),
            b"\x07\x08z",
            &number(3),
            &number(61),
            b"e",
        ];
        let (header, volume, trailer) = apply(&parts.concat()).unwrap();
        assert_eq!(
            (header, trailer),
            (Header { from: None, to: Some("b".into()), size_bytes: 64 }, None)
        );
        assert_eq!(volume, [&[1, 7, 8][..], &[0; 61]].concat());
    }

    proptest! {
        #[test]
        fn a_stream_gives_what_was_written_and_never_passes_once_it_is_altered_or_cut(
            records in prop::collection::vec((0..48_u64, 1..16_usize, any::<u8>()), 0..8),
            at: Index,
            flip in 1..=255_u8,
        ) {
            let header = Header { from: Some("a".into()), to: Some("b".into()), size_bytes: 64 };
            let (mut writer, mut model) = (Writer::new(Vec::new(), &header)?, vec![1; 64]);
            for (offset, length, fill) in records {
                let fill = fill % 3;
                model[offset as usize..][..length].fill(fill);
                let bytes = &vec![fill; length];
                writer.write(if fill == 0 { Piece::Zeroes(offset..offset + length as u64) } else { Piece::Data { offset, bytes } })?;
            }
            let mut stream = writer.finish(TRAILER)?;
            prop_assert_eq!(apply(&stream)?, (header, model, Some(TRAILER)));
            let at = at.index(stream.len());
            prop_assert!(!matches!(apply(&stream[..at]), Ok((.., Some(_)))));
            stream[at] ^= flip;
            prop_assert!(apply(&stream).is_err());
        }
    }
}
