//! Inputs that are lists of steps. Steps have one size, so a mutation leaves the others whole.

use fastrand::Rng;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::pipe::Pdu;

/// One step. Each fuzz target gives the fields their meaning, and takes any value in them.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Step {
    pub kind: u8,
    pub who: u8,
    pub how: u8,
    pub count: u8,
    pub number: U32,
    pub body: [u8; 64],
}

/// With this in its kind, the next step follows before anything has had a turn.
pub const HURRY: u8 = 0x80;

const BYTES: usize = size_of::<Step>();

impl Step {
    pub fn new(kind: u8, who: u8, how: u8) -> Self {
        Self { kind, who, how, ..Self::new_zeroed() }
    }

    pub fn count(self, count: u8) -> Self {
        Self { count, ..self }
    }

    pub fn number(self, number: u32) -> Self {
        Self { number: number.into(), ..self }
    }

    pub fn body(mut self, bytes: &[u8]) -> Self {
        self.body[..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Puts 1 to 32 bytes of the body into `bytes`, at the place that the number gives.
    pub fn patch(&self, bytes: &mut [u8]) {
        let place = self.number.get() as usize % bytes.len().max(1);
        let new = &self.body[..=usize::from(self.count % 32)];
        bytes[place..].iter_mut().zip(new).for_each(|(old, new)| *old = *new);
    }

    /// The bytes of `pdu`, with a patch in the part that `how` gives.
    pub fn damage(&self, mut pdu: Pdu) -> Vec<u8> {
        match self.how % 3 {
            HEADER => self.patch(&mut pdu.header),
            DATA => self.patch(&mut pdu.data),
            _ => {}
        }
        let mut bytes = pdu.encode();
        if self.how % 3 == WIRE {
            self.patch(&mut bytes);
        }
        bytes
    }
}

/// The parts that can be damaged. Only after damage on the wire are the digests wrong.
pub const HEADER: u8 = 0;
pub const DATA: u8 = 1;
pub const WIRE: u8 = 2;

/// The first byte of an input sets the stage, and the steps follow.
pub fn read(input: &[u8]) -> (u8, &[Step]) {
    let (&setting, rest) = input.split_first().unwrap_or((&0, &[]));
    (setting, <[Step]>::ref_from_prefix(rest).expect("any bytes are steps").0)
}

pub fn write(setting: u8, steps: &[Step]) -> Vec<u8> {
    [&[setting], steps.as_bytes()].concat()
}

/// Changes the `size` bytes at the start of `data`, and gives their new size. `scramble` changes
/// bytes in place, and the steps of `seeds` may be spliced in.
pub fn mutate(
    data: &mut [u8],
    size: usize,
    chance: u32,
    seeds: &[Vec<u8>],
    scramble: impl Fn(&mut [u8]),
) -> usize {
    let mut rng = Rng::with_seed(chance.into());
    let (mut setting, steps) = read(&data[..size]);
    let mut steps = steps.to_vec();
    let (place, other) = (rng.usize(..steps.len().max(1)), rng.usize(..=steps.len()));
    match if steps.is_empty() { 0 } else { rng.u8(..20) } {
        0..3 => {
            let (_, donor) = read(&seeds[rng.usize(..seeds.len())]);
            let taken = donor.iter().skip(rng.usize(..donor.len())).take(rng.usize(1..=3));
            steps.splice(other..other, taken.copied());
        }
        3 => steps.insert(other, steps[place]),
        4 => {
            let step = steps.remove(place);
            steps.insert(other.min(steps.len()), step);
        }
        5 | 6 => _ = steps.drain(place..steps.len().min(place + rng.usize(1..=4))),
        7 => setting = rng.u8(..),
        8..12 => scramble(&mut steps[place].as_mut_bytes()[..8]),
        12..15 => scramble(&mut steps[place].body[..24]),
        _ => scramble(steps[place].as_mut_bytes()),
    }
    steps.truncate(data.len().saturating_sub(1) / BYTES);
    let bytes = write(setting, &steps);
    data[..bytes.len()].copy_from_slice(&bytes);
    bytes.len()
}
