//! Depthwise convolution of bytes.
//!
//! Its sums are short enough to be exact in `f32`. So without a kernel of dot products, it uses [the float
//! kernel](crate::kernels::depthwise): 3 x 3 windows convert in its registers, and for others bands are widened in the cache.

use super::convert::dequantize_part;
#[cfg(target_arch = "x86_64")]
use super::vnni_depthwise::{Image, VnniDepthwise};
use super::{Codes, IntegerFilters, sign_flip, value_of};
use crate::kernels::depthwise::{Depthwise, Ends};
use crate::kernels::product::{ByteRounding, Destination, IntegerDestination, Matrix, VectorRounding};
#[cfg(target_arch = "x86_64")]
use crate::kernels::walk::pieces;
use crate::kernels::window::WindowAxis;
use crate::machine;
use crate::pool;
use crate::simd::{self, Isa, MAX_LANES};

/// This many products of centered bytes stay below 2²⁴.
const MAX_TAPS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);

pub(super) struct IntegerDepthwise {
    filter: Depthwise,
    channels: usize,
    #[cfg(target_arch = "x86_64")]
    vnni: Option<VnniDepthwise>,
}

impl IntegerDepthwise {
    pub fn new(filters: &IntegerFilters<'_>) -> Option<Self> {
        let (&IntegerFilters { groups, kernel, signed, .. }, taps) = (filters, filters.taps());
        let is_depthwise = groups > 1 && filters.depth == 1 && !filters.zero_points.is_empty();
        (is_depthwise && kernel[0] == 1 && taps <= MAX_TAPS).then(|| {
            let centered = |(output, &zero_point): (usize, &u8)| {
                let weights = filters.bytes[output * filters.strides[0]..][..taps].iter();
                weights.map(move |&weight| value_of(weight, signed) - value_of(zero_point, signed))
            };
            let weights: Vec<i32> = filters.zero_points.iter().enumerate().flat_map(centered).collect();
            let floats = Vec::from_iter(weights.iter().map(|&weight| weight as f32));
            Self {
                filter: Depthwise::new(&floats, [kernel[1], kernel[2]], filters.zero_points.len() / groups),
                channels: groups,
                #[cfg(target_arch = "x86_64")]
                vnni: (kernel == [1, 3, 3]).then(|| VnniDepthwise::new(&weights)).flatten(),
            }
        })
    }

    pub fn run(
        &self,
        batch: usize,
        &[deep, down, across]: &[WindowAxis; 3],
        input: Codes<'_>,
        offsets: &[i32],
        out: Destination<'_>,
    ) {
        let (level, outputs, planes) = (simd::level(), offsets.len(), batch * deep.output);
        let (input_line, output_line) = (across.input * self.channels, across.output * outputs);
        assert_eq!(out.size(), [planes * down.output * across.output, outputs]);
        let out = IntegerDestination::new(out);
        let stays_exact = || offsets.iter().all(|offset| offset.unsigned_abs() < 1 << 23);
        let sliding = out.rounding().zip(self.filter.sliding_rows(level, &[down, across]));
        let sliding = sliding.filter(|_| (deep, outputs) == (WindowAxis::UNIT, self.channels));
        #[cfg(target_arch = "x86_64")]
        if let Some(((rounding, _), vnni)) = sliding.zip(self.vnni.as_ref())
            && VnniDepthwise::takes(level, &[down, across])
        {
            // Each vector of channels passes over a band, which should stay in the first-level cache.
            let (pairs, pair_bytes) = (down.output.div_ceil(2), 2 * (input_line * down.stride + output_line));
            let band_pairs = (simd::caches().l1 / 2 / pair_bytes).max(1);
            return pool::for_each_range(batch * pairs, machine::grain_of_bytes(2 * pair_bytes), |own| {
                for (image, within, _) in pieces(own, pairs) {
                    let input = Codes { bytes: &input.bytes[image * down.input * input_line..], ..input };
                    let first = image * down.output * across.output;
                    let image = Image { axes: [down, across], input, offsets, rounding, first };
                    let end = down.output.min(2 * within.end);
                    for top in (2 * within.start..end).step_by(2 * band_pairs) {
                        // SAFETY: the window slides, the destination has these rows, and tasks have different ones.
                        unsafe { vnni.run(level, &image, top..end.min(top + 2 * band_pairs)) };
                    }
                }
            });
        }
        if let Some((rounding, together)) = sliding
            && stays_exact()
        {
            let (pixels, padding) = (down.input * across.input, [input.zero_point as u8; MAX_LANES]);
            let images = Matrix::new(input.bytes, batch * pixels, outputs, outputs);
            let pairs = down.output.div_ceil(together);
            return pool::for_each_range(batch * pairs, machine::grain_of_bytes(8 * together * output_line), |own| {
                for (image, y) in own.map(|pair| (pair / pairs, pair % pairs * together)) {
                    let (bytes, first) =
                        (images.rows(image * pixels..(image + 1) * pixels), (image * down.output + y) * across.output);
                    let flip = sign_flip(input.signed).into();
                    let ends =
                        ByteEnds { bytes, flip, zero: input.zero_point + flip, padding, offsets, rounding, first };
                    // SAFETY: the image and the destination have these rows, and tasks have different ones.
                    unsafe { self.filter.slide(level, &[down, across], y..down.output.min(y + together), &ends) };
                }
            });
        }
        let line_bytes = (input_line * down.stride + output_line) * size_of::<f32>();
        let band_lines = (simd::caches().l2 / 4 / line_bytes).max(2);
        let grain = machine::grain_of_bytes(line_bytes).max(2);
        let sum_band = |plane: usize, first: usize, count: usize, sums: &mut [f32]| {
            let lines = down.inputs_of(first..first + count);
            let z = deep.input_at(plane % deep.output, 0);
            let Some(z) = z.filter(|_| lines.len() * input_line > 0) else { return sums.fill(0.0) };
            let band = down.part(first..first + count);
            let start = ((plane / deep.output * deep.input + z) * down.input + lines.start) * input_line;
            pool::with_scratch(lines.len() * input_line, |centered| {
                dequantize_part(level, Codes { bytes: &input.bytes[start..], ..input }, 1.0, centered);
                let pixels = Matrix::new(centered, lines.len() * across.input, self.channels, self.channels);
                self.filter.run(&[band, across], pixels, Destination::plain(sums, outputs));
            });
        };
        pool::for_each_range(planes * down.output, grain, |mut lines| {
            while !lines.is_empty() {
                let (plane, first) = (lines.start / down.output, lines.start % down.output);
                let count = band_lines.min(lines.len()).min(down.output - first);
                pool::with_scratch(count * output_line, |sums| {
                    simd::with_level(level, || sum_band(plane, first, count, sums));
                    simd::dispatch!(level, |isa| to_integers(isa, sums, offsets));
                    let rows = lines.start * across.output..(lines.start + count) * across.output;
                    // SAFETY: tasks have different lines.
                    unsafe { out.store(level, rows, 0..outputs, bytemuck::cast_slice_mut(sums), outputs) };
                });
                lines.start += count;
            }
        });
    }
}

/// From bytes to bytes without a trip through memory.
struct ByteEnds<'a> {
    bytes: Matrix<'a, u8>,
    /// What makes a byte unsigned, and the zero point then.
    flip: i32,
    zero: i32,
    padding: [u8; MAX_LANES],
    offsets: &'a [i32],
    rounding: ByteRounding<'a>,
    /// The destination's row for the first pixel.
    first: usize,
}

impl Ends for ByteEnds<'_> {
    type Element = u8;
    type Channels<I: Isa> = VectorRounding<I>;

    #[inline(always)]
    fn input(&self) -> Matrix<'_, u8> {
        self.bytes
    }
    #[inline(always)]
    fn padding(&self) -> *const u8 {
        self.padding.as_ptr()
    }
    #[inline(always)]
    unsafe fn read<I: Isa>(&self, isa: I, from: *const u8) -> I::F32 {
        // SAFETY: the caller vouches for the vector.
        let codes = isa.load_u8(unsafe { std::slice::from_raw_parts(from, I::LANES) });
        isa.to_f32(isa.sub_i32(isa.xor(codes, isa.splat_i32(self.flip)), isa.splat_i32(self.zero)))
    }
    #[inline(always)]
    unsafe fn channels<I: Isa>(&self, isa: I, first: usize) -> (I::F32, VectorRounding<I>) {
        // SAFETY: the caller vouches for the channels.
        (isa.to_f32(isa.load_i32(&self.offsets[first..])), unsafe { self.rounding.vector(isa, self.first, first) })
    }
    #[inline(always)]
    unsafe fn write<I: Isa>(&self, isa: I, channels: VectorRounding<I>, pixel: usize, sum: I::F32) {
        // SAFETY: the caller vouches for the pixel.
        unsafe { channels.store(isa, pixel, sum) }
    }
}

/// Replaces whole numbers with the bits of integers, each plus its column's offset.
#[inline(always)]
fn to_integers<I: Isa>(isa: I, sums: &mut [f32], offsets: &[i32]) {
    use crate::kernels::lanes::{for_vectors, load, store};
    for pixel in sums.chunks_exact_mut(offsets.len()) {
        for_vectors!(I, offsets.len(), |at, count| {
            let offset = isa.to_bits(load(isa, bytemuck::cast_slice(offsets), at, count));
            let sum = isa.add_i32(isa.to_i32(load(isa, pixel, at, count)), offset);
            store(isa, pixel, at, count, isa.with_bits(sum));
        });
    }
}
