//! The problems that a vendor library may solve in place of a generated kernel. All tensors are dense float32.

use std::any::Any;

/// How coarsely the operands of a product may be rounded. Sums are always float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    Float32,
    Tf32,
    Float16,
    BFloat16,
}

/// `C = A B` for row-major matrices. Buffers: A, B, C, then the bias and the residual if there are any.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Whether each matrix of the batch has its own A, and its own B.
    pub batched: [bool; 2],
    /// Adds one value per column.
    pub bias: bool,
    /// Adds a tensor laid out as C.
    pub residual: bool,
    /// Applied last.
    pub relu: bool,
    pub precision: Precision,
}

/// One spatial axis of a convolution, padded equally on both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pad: usize,
}

/// Buffers: the input `[N, spatial..., C]`, weights `[O, kernel..., C / groups]`, the output `[N, spatial..., O]`,
/// then the bias and the residual if there are any.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub images: usize,
    pub channels: usize,
    pub filters: usize,
    pub groups: usize,
    pub axes: Vec<Axis>,
    pub bias: bool,
    pub residual: bool,
    pub relu: bool,
    pub precision: Precision,
}

/// Attention, which libraries fuse for 16-bit floats only, so here alone the tensors have the type of `precision`.
/// Buffers: Q `[batch, queries, heads, width]`, K and V `[batch, keys, key_heads, width]`, the output laid out as Q,
/// then the additive mask if there is one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FusedAttention {
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    /// The bits of a float32.
    pub scale: u32,
    /// Each size is 1 or that of `[batch, heads, queries, keys]`.
    pub mask: Option<[usize; 4]>,
    pub precision: Precision,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Problem {
    Product(Product),
    Convolution(Convolution),
    Attention(FusedAttention),
}

/// A library's plan for one [`Problem`]. Any number of queues may call it at once, also while they record.
pub trait Routine: Any + Send + Sync {
    /// The library's name, for traces.
    fn library(&self) -> &'static str;

    fn workspace_bytes(&self) -> usize;
}
