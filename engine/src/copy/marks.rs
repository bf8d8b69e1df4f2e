//! Finds the bytes that give a file its structure, 64 at a time.
//!
//! Fields are a few bytes long, so one search per field would spend its time starting up. Instead a
//! loop that the compiler vectorizes makes a bit mask of each stretch, and the bits are handed out.

const STRETCH_BYTES: usize = 64;

/// The positions, in order, of any of `N` ASCII bytes other than zero.
pub(super) struct Marks<'a, const N: usize> {
    bytes: &'a [u8],
    wanted: [u8; N],
    /// Where the current stretch starts, and which of its marks are still to come.
    start: usize,
    mask: u64,
}

impl<'a, const N: usize> Marks<'a, N> {
    pub fn new(bytes: &'a [u8], wanted: [u8; N]) -> Self {
        let mut marks = Self { bytes, wanted, start: 0, mask: 0 };
        marks.seek(0);
        marks
    }

    /// Skips any marks before `position`, which must not lie behind the last one returned.
    #[inline]
    pub fn skip_to(&mut self, position: usize) {
        match position.checked_sub(self.start) {
            Some(offset @ ..STRETCH_BYTES) => self.mask &= u64::MAX << offset,
            _ => self.seek(position),
        }
    }

    fn seek(&mut self, position: usize) {
        let rest = self.bytes.get(position..).unwrap_or_default();
        self.start = position;
        self.mask = match rest.first_chunk() {
            Some(stretch) => self.mask_of(stretch),
            None => self.mask_of(&std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0))),
        };
    }

    #[inline]
    fn mask_of(&self, stretch: &[u8; STRETCH_BYTES]) -> u64 {
        let mut flags = [0u8; STRETCH_BYTES];
        for wanted in self.wanted {
            for (flag, &byte) in flags.iter_mut().zip(stretch) {
                *flag |= u8::from(byte == wanted);
            }
        }
        // The product gathers the low bit of each of eight bytes into the top byte.
        let gather = |word: &[u8; 8]| u64::from_le_bytes(*word).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        flags.as_chunks().0.iter().rev().fold(0, |mask, word| mask << 8 | gather(word))
    }
}

impl<const N: usize> Iterator for Marks<'_, N> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        while self.mask == 0 {
            if self.start + STRETCH_BYTES >= self.bytes.len() {
                return None;
            }
            self.seek(self.start + STRETCH_BYTES);
        }
        let position = self.start + self.mask.trailing_zeros() as usize;
        self.mask &= self.mask - 1;
        Some(position)
    }
}
