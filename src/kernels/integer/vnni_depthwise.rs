//! The 3 x 3 depthwise convolution of bytes on AVX-512 VNNI, in half the operations that floats take.
//!
//! A lane holds one channel's bytes from four input rows, so one dot product applies a whole column of the filter. At
//! stride 1, the same lanes serve a second output row, whose weights lie one byte higher.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::hint::black_box;
use std::ops::Range;

use super::{Codes, sign_flip};
use crate::kernels::product::{ByteRounding, Matrix};
use crate::kernels::window::WindowAxis;
use crate::simd::{Avx512, Isa, Level};

const LANES: usize = Avx512::LANES;

pub(super) struct VnniDepthwise {
    /// `[column][channel]`, each with its three rows from the lowest byte up.
    columns: [Vec<i32>; 3],
}

/// One image, and where its results go.
pub(super) struct Image<'a> {
    pub axes: [WindowAxis; 2],
    pub input: Codes<'a>,
    pub offsets: &'a [i32],
    pub rounding: ByteRounding<'a>,
    /// The destination's row for the image's first pixel.
    pub first: usize,
}

impl VnniDepthwise {
    /// Takes the nine centered weights of each channel, if they all fit a byte.
    pub fn new(weights: &[i32]) -> Option<Self> {
        let fits = weights.len() >= 9 * LANES && weights.iter().all(|&weight| i8::try_from(weight).is_ok());
        let column =
            |own: &[i32], at: usize| i32::from_le_bytes([own[at], own[at + 3], own[at + 6], 0].map(|x| x as u8));
        (fits && is_x86_feature_detected!("avx512vnni"))
            .then(|| Self { columns: from_fn(|at| weights.chunks_exact(9).map(|own| column(own, at)).collect()) })
    }

    pub fn takes(level: Level, [height, width]: &[WindowAxis; 2]) -> bool {
        matches!(level, Level::Avx512(_)) && height.input > 0 && width.input > 0
    }

    /// Computes `rows` of the result.
    ///
    /// # Safety
    /// [`Self::takes`] must hold, for a window without dilation whose stride along the rows is 1 or 2. The destination
    /// must have these rows and the filter's channels, and no other thread may touch them.
    pub unsafe fn run(&self, level: Level, image: &Image<'_>, rows: Range<usize>) {
        let Level::Avx512(isa) = level else { unreachable!("the caller has asked `takes`") };
        // SAFETY: `new` has found VNNI, the token vouches for the other features, and the caller for the rest.
        unsafe {
            match image.axes.map(|along| along.stride) {
                [1, 1] => self.slide::<1, 2>(isa, image, rows),
                [_, 1] => self.slide::<1, 1>(isa, image, rows),
                _ => self.slide::<2, 1>(isa, image, rows),
            }
        }
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512vnni")]
    unsafe fn slide<const STRIDE: usize, const ROWS: usize>(&self, isa: Avx512, image: &Image<'_>, rows: Range<usize>) {
        let (&Image { axes: [height, width], input, .. }, channels) = (image, self.columns[0].len());
        let pixels = Matrix::new(input.bytes, height.input * width.input, channels, channels);
        let flip = _mm512_set1_epi8(sign_flip(input.signed) as i8);
        let padding = isa.xor(_mm512_set1_epi8(input.zero_point as i8), flip);
        // A 4 x 4 transposition of words, and then of the bytes in each quarter. If the compiler knew these, it would
        // take seven shuffles in place of two.
        let orders = black_box([
            _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
            _mm512_broadcast_i32x4(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)),
        ]);
        // The last vector overlaps the one before.
        for channel in (0..channels).step_by(LANES).map(|start| start.min(channels - LANES)) {
            let columns: [_; 3] = from_fn(|at| isa.load_i32(&self.columns[at][channel..]));
            let offsets = isa.load_i32(&image.offsets[channel..]);
            // SAFETY: a vector of channels exists from `channel` on.
            let out = unsafe { image.rounding.vector(isa, image.first, channel) };
            for y in rows.clone().step_by(ROWS) {
                // A row in the padding reads the nearest one of the image, and gets no weight.
                let wanted: [isize; 4] = from_fn(|row| height.origin(y) + row as isize);
                let nearest = wanted.map(|row| row.clamp(0, height.input as isize - 1));
                let lines = nearest.map(|row| pixels.at(row as usize * width.input, channel));
                let is_inside = i32::from_le_bytes(from_fn(|row| if nearest[row] == wanted[row] { 0xFF } else { 0 }));
                let weights: [[_; 3]; ROWS] = from_fn(|row| {
                    from_fn(|at| isa.and(isa.shift_left(columns[at], 8 * row as u32), isa.splat_i32(is_inside)))
                });
                let add = |sums: [__m512i; ROWS], x: __m512i, at: usize| -> [_; ROWS] {
                    from_fn(|row| _mm512_dpbusd_epi32(sums[row], x, weights[row][at]))
                };
                let blank = add(add(add([isa.splat_i32(0); ROWS], padding, 0), padding, 1), padding, 2);
                let initial: [_; ROWS] = from_fn(|row| isa.sub_i32(offsets, blank[row]));

                let mut column = width.origin(0) - 1;
                let mut read = || {
                    column += 1;
                    if column as usize >= width.input {
                        return padding;
                    }
                    // SAFETY: the pixels lie on the image, and have a vector of channels from `channel` on.
                    isa.xor(unsafe { interleave::<ROWS>(lines, column as usize * channels, orders) }, flip)
                };
                // The sums of the next output pixel and, at stride 1, of the one after it.
                let (mut next, mut later) = (add(initial, read(), 0), initial);
                if STRIDE == 1 {
                    let x = read();
                    (next, later) = (add(next, x, 1), add(initial, x, 0));
                }
                let has_second_row = ROWS == 2 && y + 1 < rows.end;
                for pixel in y * width.output..(y + 1) * width.output {
                    if STRIDE == 2 {
                        next = add(next, read(), 1);
                    }
                    let x = read();
                    let (done, fresh) = (add(next, x, 2), add(initial, x, 0));
                    (next, later) = (if STRIDE == 1 { add(later, x, 1) } else { fresh }, fresh);
                    // SAFETY: these pixels are in `rows`.
                    unsafe {
                        out.store(isa, pixel, isa.to_f32(done[0]));
                        if has_second_row {
                            out.store(isa, pixel + width.output, isa.to_f32(done[ROWS - 1]));
                        }
                    }
                }
            }
        }
    }
}

/// Makes a lane of the bytes at each place in the lines that `ROWS` output rows need.
///
/// # Safety
/// Each line must have 16 bytes from `at` on.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn interleave<const ROWS: usize>(lines: [*const u8; 4], at: usize, [words, bytes]: [__m512i; 2]) -> __m512i {
    // SAFETY: the caller vouches for the bytes.
    let line = |row: usize| unsafe { _mm_loadu_si128(lines[row].add(at).cast()) };
    let three = _mm512_inserti32x4::<2>(_mm512_inserti32x4::<1>(_mm512_broadcast_i32x4(line(0)), line(1)), line(2));
    let all = if ROWS == 2 { _mm512_inserti32x4::<3>(three, line(3)) } else { three };
    _mm512_shuffle_epi8(_mm512_permutexvar_epi32(words, all), bytes)
}
