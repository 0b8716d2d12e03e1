//! Visits the positions of a shape while keeping an offset for each of several strided operands.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

/// Distances in elements, one per axis.
pub type Strides = SmallVec<[isize; 8]>;

/// The strides of a row-major tensor, with a sign.
pub fn contiguous_strides(shape: &[usize]) -> Strides {
    crate::tensor::strides(shape).into_iter().map(usize::cast_signed).collect()
}

/// One axis, with the stride of each of `N` operands along it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis<const N: usize> {
    pub len: usize,
    pub strides: [isize; N],
}

/// Axes from outermost to innermost, without those of length one, and merged wherever every operand allows.
#[derive(Clone, Debug, Default)]
pub struct Walk<const N: usize> {
    pub axes: SmallVec<[Axis<N>; 6]>,
}

impl<const N: usize> Walk<N> {
    /// Adds an axis inside the present ones.
    #[inline]
    pub fn push(&mut self, axis: Axis<N>) {
        match self.axes.last_mut() {
            _ if axis.len == 1 => {}
            Some(outer) if outer.strides == axis.strides.map(|stride| stride * axis.len as isize) => {
                *outer = Axis { len: outer.len * axis.len, ..axis };
            }
            _ => self.axes.push(axis),
        }
    }

    /// Removes the innermost axis, or gives one of length one.
    #[inline]
    pub fn pop(&mut self) -> Axis<N> {
        self.axes.pop().unwrap_or(Axis { len: 1, strides: [0; N] })
    }

    pub fn positions(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    /// Calls `visit` with the operands' offsets at each of `positions`, which count in row-major order.
    #[inline(always)]
    pub fn visit(&self, positions: Range<usize>, mut visit: impl FnMut([isize; N])) {
        let mut index: SmallVec<[usize; 8]> = smallvec![0; self.axes.len()];
        let (mut offsets, mut rest) = ([0; N], positions.start);
        for (at, axis) in index.iter_mut().zip(&self.axes).rev() {
            if rest > 0 {
                (*at, rest) = (rest % axis.len, rest / axis.len);
                axis.advance(&mut offsets, *at as isize);
            }
        }
        for _ in positions {
            visit(offsets);
            for (at, axis) in index.iter_mut().zip(&self.axes).rev() {
                *at += 1;
                if *at < axis.len {
                    axis.advance(&mut offsets, 1);
                    break;
                }
                *at = 0;
                axis.advance(&mut offsets, 1 - axis.len as isize);
            }
        }
    }
}

impl<const N: usize> Axis<N> {
    #[inline]
    pub fn advance(&self, offsets: &mut [isize; N], steps: isize) {
        offsets.iter_mut().zip(self.strides).for_each(|(offset, stride)| *offset += steps * stride);
    }
}

/// Cuts `range` at the multiples of `period`. Gives each piece's period, its place in it, and the count before it.
pub fn pieces(range: Range<usize>, period: usize) -> impl Iterator<Item = (usize, Range<usize>, usize)> {
    (range.start / period..range.end.div_ceil(period)).map(move |index| {
        let (start, end) = (range.start.max(index * period), range.end.min((index + 1) * period));
        (index, start - index * period..end - index * period, start - range.start)
    })
}
