//! The tuned arithmetic of the CPU device: slices in, slices out.
//!
//! A kernel takes its sizes on each call, splits large jobs over the [`pool`](crate::pool) itself, and takes working
//! memory from the pool's scratch space, so a steady run does not allocate. Sizes that do not fit the slices are a
//! fault of the caller and panic.

mod accuracy;
pub mod activation;
pub mod arg_reduce;
pub mod attention;
pub mod cache;
pub mod constants;
pub mod conv;
pub mod copy;
pub mod depthwise;
pub mod doubles;
pub mod elementwise;
pub mod embedding;
pub mod fold;
pub mod gather;
pub mod gemm;
#[cfg(test)]
mod hard_data;
#[cfg(test)]
mod hard_sums;
pub mod integer;
pub mod interaction;
pub mod lanes;
mod long_sums;
pub mod math;
pub mod max_pool;
pub mod moments;
pub mod norm;
pub mod overlap_add;
pub mod pad;
pub mod places;
pub mod pooling;
pub mod product;
pub mod recurrent;
pub mod reduce;
pub mod resample;
pub mod rotary;
pub mod scalar;
pub mod scan;
pub mod separable;
pub mod softmax;
pub mod strided;
#[cfg(test)]
pub mod testing;
pub mod top_k;
pub mod walk;
pub mod window;

/// In which order a kernel adds up its terms, which decides the last bits of a result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// Whichever is fastest for the sizes and the threads at hand, by any algorithm that keeps the accuracy contract.
    #[default]
    Fastest,
    /// That of a plain algorithm, and the same whatever the batch size and the thread count.
    Fixed,
}
