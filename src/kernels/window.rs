//! The geometry of a window that slides along one axis.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowAxis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Negative if the first window starts inside the input.
    pub pad_before: isize,
    pub pad_after: usize,
}

impl WindowAxis {
    /// Stands for an axis that a tensor of lower rank lacks.
    pub const UNIT: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };

    /// Whether the outputs are those that the window has on the padded input, and no position overflows.
    pub fn is_sound(&self) -> bool {
        let [input, kernel, stride, dilation] =
            [self.input, self.kernel, self.stride, self.dilation].map(|x| x as i128);
        let padded = input + self.pad_before as i128 + self.pad_after as i128;
        let travel = padded - (kernel - 1).saturating_mul(dilation) - 1;
        kernel.min(stride).min(dilation) > 0
            && self.pad_before >= 0
            && padded <= isize::MAX as i128
            && (0..stride).contains(&travel.saturating_sub((self.output as i128 - 1).saturating_mul(stride)))
            && self.output > 0
    }

    /// The input position under the first tap at `output`; negative in the padding.
    #[inline]
    pub fn origin(&self, output: usize) -> isize {
        (output * self.stride) as isize - self.pad_before
    }

    /// The input position under `tap` at `output`, unless it is padding.
    #[inline]
    pub fn input_at(&self, output: usize, tap: usize) -> Option<usize> {
        Some((self.origin(output) + (tap * self.dilation) as isize) as usize).filter(|&position| position < self.input)
    }

    /// The positions of the input and its padding.
    pub fn padded(&self) -> usize {
        (self.input + self.pad_after).saturating_add_signed(self.pad_before)
    }

    /// The taps that fall on the input at `output`.
    #[inline]
    pub fn taps(&self, output: usize) -> Range<usize> {
        let origin = self.origin(output);
        self.taps_before(-origin)..self.taps_before(self.input as isize - origin)
    }

    /// The input positions under the window at `output`.
    #[inline(always)]
    pub fn positions(self, output: usize) -> impl Iterator<Item = usize> {
        self.taps(output).map(move |tap| (self.origin(output) + (tap * self.dilation) as isize) as usize)
    }

    /// How many taps fall on the input or its padding at `output`.
    #[inline]
    pub fn padded_taps(&self, output: usize) -> usize {
        self.taps_before((self.input + self.pad_after) as isize - self.origin(output))
    }

    /// The outputs at which `tap` falls on the input.
    pub fn outputs_at(&self, tap: usize) -> Range<usize> {
        let offset = tap.saturating_mul(self.dilation);
        let first_at = |position: usize| position.saturating_sub(offset).div_ceil(self.stride).min(self.output);
        first_at(self.pad_before.max(0) as usize)..first_at(self.input.saturating_add_signed(self.pad_before))
    }

    /// How many positions so many neighbouring outputs read, from the first to the last and with the padding.
    #[inline]
    pub fn reach(&self, outputs: usize) -> usize {
        (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
    }

    /// The input positions from the first to the last that `outputs` read.
    pub fn inputs_of(&self, outputs: Range<usize>) -> Range<usize> {
        let end = self.origin(outputs.end - 1) + self.reach(1) as isize;
        let inside = |position: isize| position.clamp(0, self.input as isize) as usize;
        inside(self.origin(outputs.start))..inside(end)
    }

    /// The window that gives only `outputs`, from [their inputs](Self::inputs_of).
    pub fn part(&self, outputs: Range<usize>) -> Self {
        let (inputs, reach) = (self.inputs_of(outputs.clone()), self.reach(outputs.len()));
        let pad_before = (inputs.start as isize - self.origin(outputs.start)).clamp(0, reach as isize);
        let pad_after = reach - pad_before as usize - inputs.len();
        Self { input: inputs.len(), output: outputs.len(), pad_before, pad_after, ..*self }
    }

    #[inline]
    fn taps_before(&self, distance: isize) -> usize {
        let distance = distance.max(0) as usize;
        self.kernel.min(if self.dilation == 1 { distance } else { distance.div_ceil(self.dilation) })
    }
}
