//! The tuned arithmetic of the CPU device: slices in, slices out.
//!
//! A kernel takes its sizes on each call, splits large jobs over the [`pool`](crate::pool) itself, and takes working
//! memory from the pool's scratch space, so a steady run does not allocate. Sizes that do not fit the slices are a
//! fault of the caller and panic.

pub mod activation;
pub mod lanes;
pub mod math;
#[cfg(test)]
pub mod testing;
