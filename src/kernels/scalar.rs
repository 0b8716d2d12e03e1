//! The arithmetic of one element, for kernels that serve every numeric type.
//!
//! Such a kernel is a plain loop under [`dispatch!`](crate::simd::dispatch), which the compiler vectorizes. Integers
//! wrap, and NaN is passed on.

#![allow(clippy::unnecessary_cast, reason = "one body serves every type")]

use std::hint::black_box;

use crate::simd::Isa;
use crate::tensor::{DType, Element};

/// A float of 32 or 64 bits, or an integer of 8 to 64.
pub trait Scalar: Element + Default + PartialOrd {
    const ONE: Self;
    const LEAST: Self;
    const GREATEST: Self;
    /// An unsigned integer that is wide enough for [`Self::ascending_key`].
    type Key: Element + Ord;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// `self + a * b`.
    fn plus_product<I: Isa>(self, a: Self, b: Self) -> Self;
    /// Keys are in the order of their numbers, with NaN last. Both zeros have one key.
    fn ascending_key(self) -> Self::Key;
    fn to_f64(self) -> f64;
    /// The nearest value of the type.
    fn nearest(x: f64) -> Self;

    #[inline(always)]
    #[allow(clippy::eq_op, reason = "comparing with itself finds a NaN in any type")]
    fn is_nan(self) -> bool {
        self != self
    }

    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if (self < other) | self.is_nan() { self } else { other }
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if (self > other) | self.is_nan() { self } else { other }
    }
}

macro_rules! floats {
    ($($type:ident: $key:ty, $signed:ty);*) => {$(
        impl Scalar for $type {
            const ONE: Self = 1.0;
            const LEAST: Self = $type::NEG_INFINITY;
            const GREATEST: Self = $type::INFINITY;
            type Key = $key;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn plus_product<I: Isa>(self, a: Self, b: Self) -> Self {
                if I::FUSES { a.mul_add(b, self) } else { self + a * b }
            }
            #[inline(always)]
            fn ascending_key(self) -> $key {
                let (bits, sign) = ((self + 0.0).to_bits(), <$key>::BITS - 1);
                if self.is_nan() { <$key>::MAX } else { bits ^ ((bits as $signed >> sign) as $key | 1 << sign) }
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
            #[inline(always)]
            fn nearest(x: f64) -> Self {
                x as Self
            }
        }
    )*};
}
floats!(f32: u32, i32; f64: u64, i64);

macro_rules! integers {
    ($($type:ident: $key:ty),*) => {$(
        impl Scalar for $type {
            const ONE: Self = 1;
            const LEAST: Self = $type::MIN;
            const GREATEST: Self = $type::MAX;
            type Key = $key;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn plus_product<I: Isa>(self, a: Self, b: Self) -> Self {
                self.plus(a.times(b))
            }
            #[inline(always)]
            fn ascending_key(self) -> $key {
                (self as $key).wrapping_sub($type::MIN as $key)
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
            #[inline(always)]
            fn nearest(x: f64) -> Self {
                /// Adding it leaves the rounded number in the low bits. Unlike a cast, that has vector instructions.
                const SHIFTER: f64 = (3u64 << 51) as f64;
                match Self::BITS {
                    64 => x.round_ties_even() as Self,
                    _ if x.is_nan() => 0,
                    _ => (x.clamp(Self::MIN as f64, Self::MAX as f64) + SHIFTER).to_bits() as Self,
                }
            }
        }
    )*};
}
integers!(i8: u32, i16: u32, i32: u32, i64: u64, u8: u32, u16: u32, u32: u32, u64: u64);

/// `Some($body)`, with `$type` naming the Rust type that the list gives for `$dtype`, or `None` if it gives none.
macro_rules! with_type {
    ($dtype:expr, [$($($variant:ident)|+ => $rust:ty),*], |$type:ident| $body:expr) => {
        match $dtype {
            $($($crate::tensor::DType::$variant)|+ => {
                type $type = $rust;
                Some($body)
            })*
            _ => None,
        }
    };
}
pub(crate) use with_type;

/// [`with_type!`] for every [`Scalar`].
macro_rules! with_scalar {
    ($dtype:expr, |$type:ident| $body:expr) => {
        $crate::kernels::scalar::with_type!(
            $dtype,
            [F32 => f32, F64 => f64, I8 => i8, I16 => i16, I32 => i32, I64 => i64, U8 => u8, U16 => u16, U32 => u32, U64 => u64],
            |$type| $body
        )
    };
}
pub(crate) use with_scalar;

/// [`with_type!`] for the integers.
macro_rules! with_integer {
    ($dtype:expr, |$type:ident| $body:expr) => {
        $crate::kernels::scalar::with_type!(
            $dtype,
            [I8 => i8, I16 => i16, I32 => i32, I64 => i64, U8 => u8, U16 => u16, U32 => u32, U64 => u64],
            |$type| $body
        )
    };
}
pub(crate) use with_integer;

/// [`with_scalar!`] for sums and products, in which integers of one size behave alike and so can share their code.
macro_rules! with_ring {
    ($dtype:expr, |$type:ident| $body:expr) => {
        $crate::kernels::scalar::with_type!(
            $dtype,
            [F32 => f32, F64 => f64, I8 | U8 => u8, I16 | U16 => u16, I32 | U32 => u32, I64 | U64 => u64],
            |$type| $body
        )
    };
}
pub(crate) use with_ring;

pub fn is_scalar(dtype: DType) -> bool {
    with_scalar!(dtype, |T| T::ONE.to_f64()).is_some()
}

/// Folds a run of values in many independent chains.
#[inline(always)]
pub fn fold<T: Copy>(values: &[T], empty: T, merge: impl Fn(T, T) -> T) -> T {
    /// Below this length, merging many chains takes longer than running them.
    const LONG: usize = 192;
    if values.len() < LONG { fold_in::<T, 8>(values, empty, merge) } else { fold_in::<T, 32>(values, empty, merge) }
}

#[inline(always)]
fn fold_in<T: Copy, const CHAINS: usize>(values: &[T], empty: T, merge: impl Fn(T, T) -> T) -> T {
    let ((groups, rest), mut total) = (values.as_chunks::<CHAINS>(), empty);
    if let [first, others @ ..] = groups {
        let mut chains = *first;
        for group in others {
            for (chain, &x) in chains.iter_mut().zip(group) {
                *chain = merge(*chain, x);
            }
            // Without this, the compiler vectorizes across the groups, with gathers that take ten times as long.
            black_box(());
        }
        // The compiler keeps the chains in vectors only if it must store them side by side.
        let mut chains = black_box(chains);
        for half in [16, 8, 4, 2, 1] {
            for at in 0..if half < CHAINS { half } else { 0 } {
                chains[at] = merge(chains[at], chains[at + half]);
            }
        }
        total = merge(total, chains[0]);
    }
    rest.iter().fold(total, |total, &x| merge(total, x))
}
