//! Products and convolutions of narrow integers, with sums that are exact in 32 bits on every processor.
//!
//! `panels` lays weights out for a microkernel, and `block` takes one of the driver's blocks through its tiles. A tile
//! reads each of its rows as a few runs of bytes straight from the image, so a convolution copies no windows.
//! `winograd` takes the large 3 x 3 layers with fewer multiplications, and `rounded` runs float products on 16 bits.

#![allow(unsafe_code, reason = "tiles address strided memory whose bounds are checked once per product")]

#[cfg(target_arch = "aarch64")]
pub mod arm;
mod block;
mod convert;
mod convolution;
mod depthwise;
mod dynamic;
mod panels;
mod rounded;
#[cfg(test)]
mod tests;
mod tile;
#[cfg(target_arch = "x86_64")]
mod vnni_depthwise;
mod winograd;
#[cfg(target_arch = "x86_64")]
pub mod x86;

pub use convert::{dequantize, quantize, quantize_by_range, requantize};
pub use convolution::{IntegerAlgorithms, IntegerConvolution, IntegerFilters};
pub use dynamic::DynamicWeights;
pub use rounded::RoundedWeights;
pub use tile::{PORTABLE_MICROKERNELS, Tiles};

/// Quantized values of one byte each.
#[derive(Clone, Copy, Debug)]
pub struct Codes<'a> {
    pub bytes: &'a [u8],
    pub signed: bool,
    pub zero_point: i32,
}

/// The number that a byte stands for.
#[inline(always)]
pub fn value_of(byte: u8, signed: bool) -> i32 {
    // Without a branch, loops over this stay vectorized.
    let flip = sign_flip(signed);
    i32::from(byte ^ flip) - i32::from(flip)
}

/// What to xor with a byte so that it compares as an unsigned one.
#[inline(always)]
fn sign_flip(signed: bool) -> u8 {
    u8::from(signed) << 7
}

/// The low bits of the integer nearest to `x`, which is below 2²² in size. Unlike `as`, it vectorizes.
#[inline(always)]
fn nearest(x: f32) -> u32 {
    const WHOLE_NUMBERS_ONLY: f32 = (3 << 22) as f32;
    (x + WHOLE_NUMBERS_ONLY).to_bits()
}
