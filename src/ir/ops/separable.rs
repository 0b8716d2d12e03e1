//! A depthwise convolution together with the pointwise ones around it, as in MobileNets.

use serde::{Deserialize, Serialize};

use super::{Conv, Window};
use crate::check;
use crate::error::Result;
use crate::ir::{Builder, Inference, Operator, Placement, ValueId};
use crate::tensor::{Dim, Type};

/// Convolutions in a row: an optional pointwise one that expands the channels, a depthwise one, and an optional
/// pointwise one that projects them. A backend can then keep the wide tensors between them in its caches.
///
/// Inputs: the image, and then for each convolution the inputs after its first. Only the optimizer makes this
/// operator, from convolutions whose types have been checked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeparableConv {
    pub expand: Option<Conv>,
    pub depthwise: Conv,
    pub project: Option<Conv>,
}

impl SeparableConv {
    /// The three convolutions, each with the position of its weights among the inputs.
    pub fn stages(&self) -> [Option<(&Conv, usize)>; 3] {
        let mut next = 1;
        [self.expand.as_ref(), Some(&self.depthwise), self.project.as_ref()].map(|conv| {
            let (conv, weights) = (conv?, next);
            next += parameter_count(conv);
            Some((conv, weights))
        })
    }
}

fn parameter_count(conv: &Conv) -> usize {
    1 + usize::from(conv.epilogue.bias) + usize::from(conv.epilogue.residual)
}

impl Operator for SeparableConv {
    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        let is_pointwise = |conv: &Conv| conv.groups == 1 && conv.window == Window::plain(&[1, 1]);
        let mut is_block = self.depthwise.window.rank() == 2
            && self.expand.iter().chain(&self.project).all(is_pointwise)
            && self.expand.iter().chain([&self.depthwise]).all(|conv| !conv.epilogue.residual);
        for (conv, weights) in self.stages().into_iter().flatten() {
            cx.ty(weights + parameter_count(conv) - 1)?;
            let (dims, is_depthwise) = (&cx.tensor(weights)?.dims, std::ptr::eq(conv, &self.depthwise));
            is_block &= (weights..=weights + usize::from(conv.epilogue.bias)).all(|input| cx.is_weight(input))
                && (dims.len() == 4 && !dims.contains(&Dim::ZERO))
                && (!is_depthwise || dims[..2] == [conv.groups.into(), Dim::ONE]);
        }
        check!(is_block, InvalidModel, "these convolutions cannot be fused")
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        let (x, window) = (cx.float(0)?, &self.depthwise.window);
        let mut dims = x.dims.clone();
        for (axis, size) in window.spatial_dims(x)?.iter().enumerate() {
            dims[axis + 1] = window.travel(axis, size).floor_div(window.strides[axis]) + 1;
        }
        for (_, weights) in self.stages().into_iter().flatten() {
            dims[x.rank() - 1] = cx.tensor(weights)?.dims[0].clone();
        }
        cx.one(x.dtype, dims)
    }

    fn placement(&self) -> Placement {
        Placement::Composite
    }

    fn decompose(&self, b: &mut Builder, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        let apply = |x, (conv, weights): (&Conv, usize)| {
            b.apply(conv.clone(), &[&[x], &inputs[weights..][..parameter_count(conv)]].concat())
        };
        Ok(vec![self.stages().into_iter().flatten().try_fold(inputs[0], apply)?])
    }

    fn work(&self, inputs: &[&Type], outputs: &[&Type]) -> Dim {
        let pixels = |image: &Type| image.dims().iter().rev().skip(1).product::<Dim>();
        let stages = self.stages().into_iter().zip([inputs[0], outputs[0], outputs[0]]);
        let work = |(stage, image): (Option<(_, usize)>, _)| {
            Some(pixels(image) * inputs[stage?.1].dims().iter().product::<Dim>() * 2)
        };
        stages.filter_map(work).sum()
    }
}
