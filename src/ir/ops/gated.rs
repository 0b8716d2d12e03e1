//! The end of a squeeze-and-excite block as one node.

use serde::{Deserialize, Serialize};

use super::{Conv, Epilogue, Window};
use crate::error::Result;
use crate::ir::{Builder, Inference, Operator, Placement, ValueId};
use crate::tensor::{Dim, Type};

/// A pointwise convolution of an image whose channels are first multiplied by gates, so that a backend need not write
/// that product out.
///
/// Inputs: those of the convolution, and then the gates `[N, 1, 1, C]`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GatedConv {
    pub epilogue: Epilogue,
}

impl GatedConv {
    pub fn conv(&self) -> Conv {
        Conv { window: Window::plain(&[1, 1]), groups: 1, epilogue: self.epilogue }
    }

    /// The position of the gates among the inputs.
    pub fn gates_input(&self) -> usize {
        2 + usize::from(self.epilogue.bias) + usize::from(self.epilogue.residual)
    }
}

impl Operator for GatedConv {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (result, x) = (self.conv().infer(cx)?, cx.tensor(0)?);
        let expected = [x.dims[0].clone(), Dim::ONE, Dim::ONE, x.dims[3].clone()];
        cx.same_shape("the shape of the gates", &cx.typed(self.gates_input(), x.dtype)?.dims, &expected)?;
        Ok(result)
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let gated = b.mul(inputs[0], inputs[self.gates_input()])?;
        Ok(vec![b.apply(self.conv(), &[&[gated], &inputs[1..self.gates_input()]].concat())?])
    }

    fn work(&self, inputs: &[&Type], outputs: &[&Type]) -> Dim {
        self.conv().work(inputs, outputs)
    }
}
