//! Numbers as the scripts take and return them: little-endian doubles, end to end.

use smallvec::SmallVec;

#[derive(Default)]
pub(super) struct Packed(pub(super) SmallVec<[u8; 128]>);

impl Packed {
    pub(super) fn reals(mut self, numbers: &[f64]) -> Self {
        numbers.iter().for_each(|number| self.0.extend_from_slice(&number.to_le_bytes()));
        self
    }

    /// Those above 2^53 are rounded.
    pub(super) fn whole(self, numbers: &[u64]) -> Self {
        numbers.iter().fold(self, |packed, number| packed.reals(&[*number as f64]))
    }

    /// As microseconds, and the nanoseconds after that.
    pub(super) fn time(self, nanos: u64) -> Self {
        self.whole(&[nanos / 1_000, nanos % 1_000])
    }

    /// As its high 44 bits and its low 20.
    pub(super) fn credit(self, credit: u64) -> Self {
        self.whole(&[credit >> 20, credit & 0xF_FFFF])
    }
}

/// Takes `N` numbers off the front of a reply.
pub(super) fn unpack<const N: usize>(bytes: &mut &[u8]) -> Option<[f64; N]> {
    let (numbers, _) = bytes.split_off(..N * size_of::<f64>())?.as_chunks();
    Some(std::array::from_fn(|index| f64::from_le_bytes(numbers[index])))
}

/// The reverse of [`Packed::time`].
pub(super) fn time(micros: f64, nanos: f64) -> u64 {
    (micros as u64).saturating_mul(1_000).saturating_add(nanos as u64)
}
