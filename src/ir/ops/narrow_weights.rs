//! Float32 products whose weights a kernel keeps in fewer bits. Only the optimizer makes these operators.

use serde::{Deserialize, Serialize};

use super::{Granularity, MatMul};
use crate::check;
use crate::error::Result;
use crate::ir::{Builder, Inference, Operator, Placement, ValueId};
use crate::tensor::{DType, Dim, Type};

/// The product with a matrix that is quantized in blocks along its depth. Inputs: the left side, and those of the
/// matrix's `Dequantize`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockMatMul {
    pub transpose_b: bool,
    pub block: usize,
}

impl Operator for BlockMatMul {
    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        let (x, codes) = (cx.tensor(0)?, cx.integer(1)?);
        check!(x.rank() >= 2 && codes.rank() == 2, InvalidModel, "expected matrices, found {x} and {codes}")?;
        cx.typed(3, codes.dtype).map(drop)
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let x = cx.typed(0, DType::F32)?;
        let columns = cx.axis(cx.integer(1)?, usize::from(!self.transpose_b))?;
        cx.one(DType::F32, [&x.dims[..x.rank() - 1], std::slice::from_ref(columns)].concat())
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let by = Granularity::Blocks { axis: self.transpose_b.into(), size: self.block };
        let weights = b.dequantize(inputs[1], inputs[2], inputs[3], by)?;
        Ok(vec![b.apply(MatMul { transpose_b: self.transpose_b, ..MatMul::default() }, &[inputs[0], weights])?])
    }

    fn work(&self, inputs: &[&Type], outputs: &[&Type]) -> Dim {
        MatMul::default().work(inputs, outputs)
    }
}

/// A product that may round its operands to 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoundedMatMul(pub MatMul);

impl Operator for RoundedMatMul {
    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.typed(0, DType::F32).map(drop)
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        self.0.infer(cx)
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        Ok(vec![b.apply(self.0, inputs)?])
    }

    fn work(&self, inputs: &[&Type], outputs: &[&Type]) -> Dim {
        self.0.work(inputs, outputs)
    }
}
