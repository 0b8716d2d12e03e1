//! Reading the bits of one type as another.

use serde::{Deserialize, Serialize};

use crate::check;
use crate::error::Result;
use crate::ir::{Evaluation, Inference, Operator};
use crate::tensor::{DType, Tensor, Type, Value};

/// Gives each element's bits another type of the same width.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BitCast {
    pub to: DType,
}

impl Operator for BitCast {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (x, to) = (cx.tensor(0)?, self.to);
        check!(x.dtype.bits() == to.bits() && to.bits() > 0, InvalidModel, "cannot read {} as {to}", x.dtype)?;
        cx.one(to, x.dims.clone())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        let x = cx.tensor(0)?;
        let y = Tensor::build(self.to, x.shape(), |mut y| {
            // An element narrower than its byte fills the rest with its sign or with zeros.
            let spare = 8usize.saturating_sub(self.to.bits());
            for (to, &from) in y.bytes_mut().iter_mut().zip(x.bytes()) {
                *to = match self.to {
                    DType::Bool => (from != 0).into(),
                    _ if self.to.is_signed_integer() => ((from << spare) as i8 >> spare) as u8,
                    _ => from << spare >> spare,
                };
            }
            Ok(())
        })?;
        Ok(vec![y.into()])
    }
}
