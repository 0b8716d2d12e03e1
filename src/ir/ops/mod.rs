//! The core operators, one family a file. Each has its attributes, type rule and definition in one place, with the
//! [`Builder`](super::Builder) methods that make it.
//!
//! Axes are never negative here, and windowed operators work on channels-last data. Importers do the translating.

mod arg_pool;
mod attention;
mod bits;
mod branch;
mod chain;
mod conv;
mod cumulative;
mod determinant;
mod elementwise;
mod embedding;
mod epilogue;
mod fourier;
mod gather;
mod grid_sample;
mod interaction;
mod join;
mod matmul;
mod movement;
mod normalize;
mod optional;
mod pool;
mod quantize;
mod random;
mod recurrence;
mod reduce;
mod repeat;
mod resize;
mod roi;
mod scatter;
mod search;
mod separable;
mod sequence;
mod sizes;
mod strings;
mod suppression;
mod table;
mod vocabulary;
mod window;

pub use arg_pool::ArgMaxPool;
pub use attention::Attention;
pub use bits::BitCast;
pub use branch::If;
pub use chain::{Chain, Function, Step};
pub use conv::{Conv, ConvTranspose};
pub use cumulative::{Accumulation, Cumulative};
pub use determinant::Determinant;
pub use elementwise::{Binary, Cast, Select, Unary};
pub use embedding::{BagPart, Bags, EmbeddingBag, Lookup, LookupInputs, RowFormat, outside_table};
pub use epilogue::Epilogue;
pub use fourier::Fourier;
pub use gather::{Gather, wrap_index};
pub use grid_sample::{GridSample, GridUnits, Surround};
pub use interaction::PairwiseDots;
pub use join::{Concat, Pad, PadMode};
pub use matmul::MatMul;
pub use movement::{Broadcast, Reshape, Slice, Span, Strided, Transpose, view_through};
pub use normalize::{LayerNorm, Softmax};
pub use optional::MakeOptional;
pub use pool::{Pool, PoolKind};
pub use quantize::{Dequantize, Granularity, Quantize};
pub use random::{Distribution, Random};
pub use recurrence::{Cell, Direction, GateFunction, Recurrence};
pub use reduce::{ArgReduce, Reduce, Reduction};
pub use repeat::{Iteration, Loop};
pub use resize::{Alignment, Filter, Resize, ResizedAxis, Rounding};
pub use roi::{BinTaps, RoiMethod, RoiPool};
pub use scatter::{GatherElements, GatherND, ScatterElements, ScatterND};
pub use search::{NonZero, TopK, Unique};
pub use separable::SeparableConv;
pub use sequence::{MakeSequence, SequenceInsert, SequenceSplit};
pub use sizes::{Iota, ReadSizes, Sizes};
pub use strings::{
    FormatNumbers, FullMatch, LetterCase, ParseNumbers, Splitter, StringConcat, StringNormalize, StringSplit,
};
pub use suppression::NonMaxSuppression;
pub use vocabulary::{CountNgrams, Locate};
pub use window::Window;
