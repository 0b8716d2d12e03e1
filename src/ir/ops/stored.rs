//! The operators that compiled files store as they are, and their names there.
//!
//! A new operator that importers make derives `Serialize` and `Deserialize` and gets its name in the table below. From
//! then on, the names of its fields and variants are part of the format. One that only the optimizer makes is never
//! stored, and one that both make has a record in `loader::compiled`.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Result;
use crate::ir::Operator;

/// How a format turns fields into bytes.
pub trait Encoder {
    fn encode(fields: &impl Serialize) -> Result<Vec<u8>>;
}

/// How a format turns bytes into fields.
pub trait Decoder {
    fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T>;
}

macro_rules! operators {
    ($($module:ident: $($name:ident),+;)+) => {
        /// An operator's name and its fields, without regions; `None` if it is not in the table.
        pub fn encode<E: Encoder>(op: &dyn Operator) -> Option<(&'static str, Result<Vec<u8>>)> {
            $($(if let Some(op) = op.downcast::<super::$module::$name>() {
                return Some((stringify!($name), E::encode(op)));
            })+)+
            None
        }

        /// The operator that [`encode`] was given, with empty regions; `None` if the name is not in the table.
        pub fn decode<D: Decoder>(name: &str, fields: &[u8]) -> Option<Result<Arc<dyn Operator>>> {
            match name {
                $($(stringify!($name) => Some(D::decode::<super::$module::$name>(fields).map(|op| Arc::new(op) as _)),)+)+
                _ => None,
            }
        }

        pub const NAMES: &[&str] = &[$($(stringify!($name)),+),+];
    };
}

operators! {
    alignment: WarpingPath, Bifurcation;
    arg_pool: ArgMaxPool;
    bits: BitCast;
    blocks: MatMulBlocks;
    branch: If, Refuse;
    cache: UpdateCache, BoundedAttention;
    coupling: CouplePairs;
    cumulative: Cumulative;
    determinant: Determinant;
    elementwise: Unary, Binary, Select, Cast;
    forest: Forest;
    fourier: Fourier;
    gather: Gather;
    gguf: DecodeBlocks;
    grid_sample: GridSample;
    hash: MurmurHash;
    inverse: Inverse;
    join: Concat, Pad;
    map: MapEntries;
    movement: Reshape, Transpose, Slice, Broadcast;
    normalize: Softmax, LayerNorm;
    optional: MakeOptional, HasContent, Content;
    overlap_add: OverlapAdd;
    packing: PackCodes, UnpackCodes;
    placeholder: Placeholder;
    pool: Pool;
    quantize: Quantize, QuantizeByRange, Dequantize, SubtractZeroPoint;
    quantized_recurrence: QuantizedRecurrence;
    ragged: BagMembers, SearchSorted, NonNegative;
    random: Random;
    recurrence: Recurrence;
    reduce: Reduce, ArgReduce;
    repeat: Loop;
    resize: Resize;
    roi: RoiPool;
    rotate: Rotate;
    scatter: GatherElements, GatherND, ScatterElements, ScatterND;
    search: TopK, NonZero, Unique;
    sequence: MakeSequence, SequenceInsert, SequenceErase, SequenceAt, SequenceLength, SequenceConcat, SequenceSplit;
    sizes: Sizes, ReadSizes, Iota;
    strings: StringConcat, FullMatch, StringSplit, StringNormalize, ParseNumbers, FormatNumbers;
    strings: FormatDecimals;
    suppression: NonMaxSuppression;
    vocabulary: Locate, CountNgrams;
}
