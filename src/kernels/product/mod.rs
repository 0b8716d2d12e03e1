//! What all products share, whatever their weights are made of.
//!
//! A product is `out[rows, columns] = left[rows, depth] × weights[depth, columns]`; a convolution's rows are pixels.
//! Weights are packed into *panels* a few vectors wide. A [`Microkernel`] sums one *tile*, a few rows by one panel, in
//! registers. The [`driver`] cuts the whole into [`Block`]s for threads and caches, and a [`Destination`] applies the
//! epilogue's [`PostOp`]s while the sums are still near. [`gemm`](super::gemm) brings float32 weights to this,
//! [`integer`](super::integer) bytes and 16 bits, and [`blocks`] codes with a scale for each block.

#![allow(unsafe_code, reason = "operands are strided, and their bounds are checked when they are made")]

pub mod blocks;
mod destination;
pub mod driver;
mod epilogue;
mod float_type;
mod matrix;
mod microkernel;
mod requantize;

pub use destination::Destination;
pub use driver::{Block, Workload};
pub use epilogue::{Grid, OutType, PostOp, load_codes};
pub use float_type::FloatType;
pub use matrix::{Matrix, extent};
pub use microkernel::{EntryPoint, LeftType, Microkernel};
pub use requantize::{ByteRounding, IntegerDestination, ResultLines, VectorRounding};
