//! Convolution of channels-last signals, images and volumes, as matrix products.
//!
//! Activations are `[batch, depth, height, width, channels]`; a tensor of lower rank has [`Slide::UNIT`] for its
//! leading axes. Weights come as ONNX lays them out and are packed once. Depthwise convolution has
//! [a kernel of its own](super::depthwise).

mod direct;
#[cfg(test)]
mod tests;
mod transposed;
mod windows;
mod winograd;

pub use transposed::TransposedConvolution;
pub use windows::Axis;

use super::gemm::{Addend, Epilogue, Usage};
use super::slide::Slide;
use crate::error::Result;
use direct::Direct;
use winograd::Winograd;

/// Weights and the attributes that do not depend on the input's size.
#[derive(Clone, Copy, Debug)]
pub struct Filters<'a> {
    /// Native `f32` values at any alignment: `[outputs, inputs / groups, kernel...]`, or
    /// `[inputs, outputs / groups, kernel...]` for a transposed convolution.
    pub bytes: &'a [u8],
    /// Channels, of all groups together.
    pub inputs: usize,
    pub outputs: usize,
    pub groups: usize,
    pub kernel: [usize; 3],
    pub strides: [usize; 3],
    pub dilations: [usize; 3],
}

impl Filters<'_> {
    fn taps(&self) -> usize {
        self.kernel.iter().product()
    }
}

/// The size of a typical output. It only steers the choice of algorithm.
#[derive(Clone, Copy, Debug)]
pub struct ExpectedOutput {
    pub batch: usize,
    pub size: [usize; 3],
}

impl ExpectedOutput {
    fn pixels(&self) -> usize {
        self.size.iter().fold(self.batch, |pixels, &size| pixels.saturating_mul(size))
    }
}

/// An algorithm that is to be used whatever it costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pin {
    Direct,
    Winograd,
}

/// Packed weights, and the algorithm that they were packed for.
#[derive(Debug)]
pub struct Convolution(Algorithm);

#[derive(Debug)]
enum Algorithm {
    Direct(Direct),
    Winograd(Box<Winograd>),
}

impl Convolution {
    pub fn new(filters: &Filters<'_>, expected: Option<ExpectedOutput>) -> Result<Self> {
        Self::pinned(filters, expected, None)
    }

    /// Like [`Self::new`], with the algorithm that the user has chosen, if any.
    pub fn pinned(filters: &Filters<'_>, expected: Option<ExpectedOutput>, pin: Option<Pin>) -> Result<Self> {
        let unfit = || crate::error!(InvalidOption, "no Winograd algorithm fits this convolution");
        let plan = match pin {
            None => winograd::Plan::choose(filters, expected),
            Some(Pin::Direct) => None,
            Some(Pin::Winograd) => Some(winograd::Plan::cheapest(filters, expected).ok_or_else(unfit)?.1),
        };
        Ok(Self(match plan {
            Some(plan) => Algorithm::Winograd(Winograd::new(filters, plan, expected)?.into()),
            None => Algorithm::Direct(Direct::new(filters, Usage::Often(expected.map(|size| size.pixels())))?),
        }))
    }

    /// For weights that are used once, where the quickest packing wins.
    pub fn for_one_run(filters: &Filters<'_>) -> Result<Self> {
        Ok(Self(Algorithm::Direct(Direct::new(filters, Usage::Once)?)))
    }

    /// Fills `out`, whose length gives the batch size. `slides` must agree with the filters, and the epilogue's addend
    /// cannot be the output. It fails only for lack of memory.
    pub fn run(&self, slides: &[Slide; 3], input: &[f32], out: &mut [f32], epilogue: &Epilogue<'_>) -> Result<()> {
        assert!(!matches!(epilogue.addend, Addend::Output));
        match &self.0 {
            _ if out.is_empty() => {}
            Algorithm::Direct(direct) => direct.run(slides, input, out, epilogue),
            Algorithm::Winograd(winograd) => winograd.run(slides, input, out, epilogue)?,
        }
        Ok(())
    }

    /// The algorithm's name, for traces.
    pub fn algorithm(&self) -> &'static str {
        match &self.0 {
            Algorithm::Direct(_) => "direct",
            Algorithm::Winograd(_) => "Winograd",
        }
    }
}
