//! Reductions over any set of axes. Global average pooling is one of them.
//!
//! Each pass sees its input as `[outer, len, inner]` and folds the middle axis. A long axis is folded in pieces and
//! the pieces in a further pass, which bounds the rounding error and gives threads work when `outer` is 1. The
//! pieces do not depend on the thread count, so neither does the result.

#![allow(unsafe_code, reason = "tasks write strips of one output")]

use std::ops::AddAssign;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::fold::{Fold, Max, Min, Multiply, Sum};
use super::lanes::{self, for_vectors};
use super::scalar;
use super::walk::{Axis, Walk, contiguous_strides};
use crate::ir::ops::Reduction;
use crate::machine;
use crate::pool::{self, SharedOutput};
use crate::simd::{self, Isa, Level};
use crate::tensor::Element;

/// The longest run that one pass folds, for contiguous and for strided values.
const ROW_PIECE: usize = 8192;
const COLUMN_PIECE: usize = 256;
/// The most columns that are folded together.
const STRIP: usize = 512;

macro_rules! with_fold {
    ($reduction:expr, |$fold:ident| $body:expr) => {
        with_fold!(@arms $reduction, $fold, $body, Reduction::Sum | Reduction::Mean => Sum, Reduction::Max => Max,
            Reduction::Min => Min, Reduction::Product => Multiply)
    };
    (@arms $reduction:expr, $fold:ident, $body:expr, $($pattern:pat => $value:expr),*) => {
        match $reduction {
            $($pattern => {
                let $fold = $value;
                $body
            })*
        }
    };
}

/// Neighbouring axes that are all reduced or all kept.
#[derive(Clone, Copy)]
struct AxisRun {
    len: usize,
    reduced: bool,
}

/// The inner loops of one way to fold one type.
trait Folder<T>: Sync {
    /// Folds the next of `rows` for each result.
    fn rows(&self, level: Level, rows: Pieces<'_, T>, out: &mut [T]);
    /// Folds `rows` rows, `stride` apart.
    fn columns(&self, level: Level, input: &[T], rows: usize, stride: usize, out: &mut [T]);
}

impl Folder<f32> for Reduction {
    fn rows(&self, level: Level, rows: Pieces<'_, f32>, out: &mut [f32]) {
        simd::dispatch!(level, |isa| with_fold!(self, |fold| for (result, row) in out.iter_mut().zip(rows) {
            *result = fold.of_slice(isa, row);
        }));
    }

    fn columns(&self, level: Level, input: &[f32], rows: usize, stride: usize, out: &mut [f32]) {
        simd::dispatch!(level, |isa| with_fold!(self, |fold| columns(isa, fold, input, rows, stride, out)));
    }
}

/// The result for no values, and the function that merges two.
struct Plain<T, F>(T, F);

impl<T: Copy + Sync, F: Fn(T, T) -> T + Sync> Folder<T> for Plain<T, F> {
    fn rows(&self, level: Level, rows: Pieces<'_, T>, out: &mut [T]) {
        simd::dispatch!(level, |_isa| for (result, row) in out.iter_mut().zip(rows) {
            *result = scalar::fold(row, self.0, &self.1);
        });
    }

    fn columns(&self, level: Level, input: &[T], rows: usize, stride: usize, out: &mut [T]) {
        out.fill(self.0);
        simd::dispatch!(level, |_isa| for row in 0..rows {
            for (total, &x) in out.iter_mut().zip(&input[row * stride..]) {
                *total = self.1(*total, x);
            }
        });
    }
}

/// Folds the `axes` of a row-major `input`.
pub fn reduce(reduction: Reduction, shape: &[usize], axes: &[usize], input: &[f32], out: &mut [f32]) {
    if input.is_empty() {
        let empty = with_fold!(reduction, |fold| empty_of(fold));
        return out.fill(if reduction == Reduction::Mean { f32::NAN } else { empty });
    }
    let (level, mut runs) = (simd::level(), runs_of(shape, axes));
    if reduction == Reduction::Mean {
        mean(level, &mut runs, input.len() / out.len(), input, out);
    } else {
        fold_runs(level, &reduction, &mut runs, input, out);
    }
}

/// [`reduce`] for any type, from the result for no values and the function that merges two.
pub fn reduce_plain<T: Element>(
    shape: &[usize],
    axes: &[usize],
    input: &[T],
    out: &mut [T],
    empty: T,
    merge: impl Fn(T, T) -> T + Sync,
) {
    if input.is_empty() {
        return out.fill(empty);
    }
    fold_runs(simd::level(), &Plain(empty, merge), &mut runs_of(shape, axes), input, out);
}

fn runs_of(shape: &[usize], axes: &[usize]) -> SmallVec<[AxisRun; 8]> {
    let mut runs = SmallVec::<[AxisRun; 8]>::new();
    for (axis, &len) in shape.iter().enumerate().filter(|&(_, &len)| len > 1) {
        let reduced = axes.contains(&axis);
        match runs.last_mut() {
            Some(last) if last.reduced == reduced => last.len *= len,
            _ => runs.push(AxisRun { len, reduced }),
        }
    }
    if !runs.iter().any(|run| run.reduced) {
        runs.insert(0, AxisRun { len: 1, reduced: true });
    }
    runs
}

/// Adds up the `axes` in a wider type and hands each total to `finish`.
pub fn sum_widely<T: Element, W: Pod + From<T> + AddAssign>(
    shape: &[usize],
    axes: &[usize],
    input: &[T],
    out: &mut [T],
    finish: impl Fn(W) -> T + Sync,
) {
    if input.is_empty() {
        return out.fill(finish(W::zeroed()));
    }
    // Threads divide the leading axes that are kept.
    let leading = (0..shape.len()).take_while(|axis| !axes.contains(axis)).count();
    let count = shape[..leading].iter().product::<usize>();
    let (read, written) = (input.len() / count, out.len() / count);
    let axes: SmallVec<[usize; 8]> = axes.iter().map(|axis| axis + 1 - leading).collect();
    pool::for_each_rows(out, written, machine::grain_of_bytes(read * size_of::<W>()), |own, out| {
        let shape: SmallVec<[usize; 8]> = [own.len()].iter().chain(&shape[leading..]).copied().collect();
        pool::with_scratch(out.len(), |totals: &mut [W]| {
            totals.fill(W::zeroed());
            add_to_totals(&shape, &axes, &input[own.start * read..own.end * read], totals);
            out.iter_mut().zip(totals).for_each(|(out, total)| *out = finish(*total));
        });
    });
}

fn add_to_totals<T: Copy, W: Copy + From<T> + AddAssign>(shape: &[usize], axes: &[usize], input: &[T], out: &mut [W]) {
    let kept: SmallVec<[usize; 8]> =
        (0..shape.len()).map(|axis| if axes.contains(&axis) { 1 } else { shape[axis] }).collect();
    let mut walk = Walk::default();
    for (axis, stride) in contiguous_strides(&kept).into_iter().enumerate() {
        walk.push(Axis { len: shape[axis], strides: [if axes.contains(&axis) { 0 } else { stride }] });
    }
    let (inner, level) = (walk.pop(), simd::level());
    let mut rows = input.chunks_exact(inner.len);
    walk.visit(0..walk.positions(), |[at]| {
        let (row, out) = (rows.next().unwrap_or_default(), &mut out[at as usize..]);
        simd::dispatch!(level, |_isa| if inner.strides == [0] {
            let mut total = out[0];
            row.iter().for_each(|&x| total += x.into());
            out[0] = total;
        } else {
            out.iter_mut().zip(row).for_each(|(total, &x)| *total += x.into());
        });
    });
}

fn empty_of<F: Fold>(_: F) -> f32 {
    F::EMPTY
}

fn fold_runs<T: Element>(level: Level, folder: &dyn Folder<T>, runs: &mut [AxisRun], input: &[T], out: &mut [T]) {
    let pass = FoldPass::next(level, runs);
    if pass.folded_len(input) == out.len() {
        return pass.run(folder, input, out);
    }
    pool::with_scratch(pass.folded_len(input), |folded| {
        pass.run(folder, input, folded);
        fold_runs(level, folder, runs, folded, out);
    });
}

/// `count` is how many elements of the first pass's input make one result.
fn mean(level: Level, runs: &mut [AxisRun], count: usize, input: &[f32], out: &mut [f32]) {
    let pass = FoldPass::next(level, runs);
    if pass.folded_len(input) == out.len() {
        pass.run(&Reduction::Sum, input, out);
        return out.iter_mut().for_each(|sum| *sum /= count as f32);
    }
    pool::with_scratch(pass.folded_len(input), |sums| {
        pass.run(&Reduction::Sum, input, sums);
        if pass.len < COLUMN_PIECE {
            return mean(level, runs, count, sums, out);
        }
        // The few sums are added in double precision, so that a large image of one value has it as its mean.
        let shape: SmallVec<[usize; 8]> = runs.iter().map(|run| run.len).collect();
        let axes: SmallVec<[usize; 8]> = (0..runs.len()).filter(|&axis| runs[axis].reduced).collect();
        sum_widely(&shape, &axes, sums, out, |total: f64| (total / count as f64) as f32);
    });
}

/// Turns `[outer, len, inner]` into `[outer, pieces, inner]`.
struct FoldPass {
    level: Level,
    len: usize,
    inner: usize,
    piece: usize,
}

impl FoldPass {
    /// Updates `runs` to what is left after it. The longest run goes first, which leaves the least for later passes.
    fn next(level: Level, runs: &mut [AxisRun]) -> Self {
        let axis = (0..runs.len()).filter(|&axis| runs[axis].reduced).max_by_key(|&axis| runs[axis].len).unwrap_or(0);
        let (len, inner) = (runs[axis].len, runs[axis + 1..].iter().map(|run| run.len).product());
        let piece = if inner == 1 { ROW_PIECE } else { COLUMN_PIECE };
        runs[axis].len = len.div_ceil(piece);
        Self { level, len, inner, piece }
    }

    fn folded_len<T>(&self, input: &[T]) -> usize {
        input.len() / self.len * self.len.div_ceil(self.piece)
    }

    fn run<T: Element>(&self, folder: &dyn Folder<T>, input: &[T], out: &mut [T]) {
        let &Self { level, len, inner, piece } = self;
        let (pieces, strips) = (len.div_ceil(piece), inner.div_ceil(STRIP));
        let grain = machine::grain_of_bytes((len.min(piece) + 8) * inner.min(STRIP) * size_of::<T>());
        if inner == 1 {
            return pool::for_each_rows(out, 1, grain, |range, out| {
                let (row, at) = (range.start / pieces, range.start % pieces * piece);
                folder.rows(level, Pieces { rest: &input[row * len + at..], len, at }, out);
            });
        }
        let (units, out) = (out.len() / inner * strips, SharedOutput::new(out));
        pool::for_each_range(units, grain, |range| {
            for unit in range {
                let (result, column) = (unit / strips, unit % strips * STRIP);
                let first = result % pieces * piece;
                let input = &input[(result / pieces * len + first) * inner + column..];
                // SAFETY: each unit has its own strip of one row of results.
                let out = unsafe { out.slice(result * inner + column, STRIP.min(inner - column)) };
                folder.columns(level, input, piece.min(len - first), inner, out);
            }
        });
    }
}

/// The pieces of rows of `len`, from position `at` of one on.
struct Pieces<'a, T> {
    rest: &'a [T],
    len: usize,
    at: usize,
}

impl<'a, T> Iterator for Pieces<'a, T> {
    type Item = &'a [T];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [T]> {
        let piece = self.rest.split_off(..ROW_PIECE.min(self.len - self.at))?;
        self.at = if self.at + ROW_PIECE < self.len { self.at + ROW_PIECE } else { 0 };
        Some(piece)
    }
}

/// Folds `rows` rows, `stride` apart, into `out`. Going four rows at a time reads memory almost in order.
#[inline(always)]
fn columns<I: Isa, F: Fold>(isa: I, fold: F, input: &[f32], rows: usize, stride: usize, out: &mut [f32]) {
    out.fill(F::EMPTY);
    let len = out.len();
    for row in (0..rows - rows % 4).step_by(4) {
        let four = [0, 1, 2, 3].map(|step| &input[(row + step) * stride..][..len]);
        for_vectors!(I, len, |at, count| {
            let mut terms = [isa.zero(); 4];
            for (term, row) in terms.iter_mut().zip(four) {
                *term = fold.term(isa, lanes::load(isa, row, at, count));
            }
            let four = F::merge(isa, F::merge(isa, terms[0], terms[1]), F::merge(isa, terms[2], terms[3]));
            let total = F::merge(isa, lanes::load(isa, out, at, count), four);
            lanes::store(isa, out, at, count, total);
        });
    }
    for row in rows - rows % 4..rows {
        let row = &input[row * stride..][..len];
        for_vectors!(I, len, |at, count| {
            let term = fold.term(isa, lanes::load(isa, row, at, count));
            let total = F::merge(isa, lanes::load(isa, out, at, count), term);
            lanes::store(isa, out, at, count, total);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::Reduction::*;
    use super::reduce;
    use crate::kernels::hard_sums::bounded_mean;
    use crate::kernels::testing::{Guarded, coordinates, sweep};

    #[test]
    fn any_axes_match_a_plain_loop() {
        sweep(90, |random| {
            let rank = random.size(0, 4);
            let mut shape: Vec<usize> = (0..rank).map(|_| random.pick(&[0, 1, 1, 2, 2, 3, 3, 3, 5])).collect();
            if rank > 0 {
                shape[random.size(0, rank - 1)] = random.size(1, [0, 20_000, 1500, 600, 80][rank]);
            }
            let axes: Vec<usize> = (0..rank).filter(|_| random.flag()).collect();
            let reduction = random.pick(&[Sum, Mean, Max, Min, Product]);
            let mut input = random.hard_floats_or_worse(shape.iter().product());
            if reduction == Product {
                input.iter_mut().zip(random.floats(shape.iter().product(), 0.05)).for_each(|(x, near)| {
                    *x = if x.is_nan() { *x } else { 1.0 + near };
                });
            }
            let kept = || (0..rank).filter(|axis| !axes.contains(axis));
            let mut groups = vec![Vec::new(); kept().map(|axis| shape[axis]).product()];
            for (index, &x) in coordinates(&shape).zip(&input) {
                groups[kept().fold(0, |at, axis| at * shape[axis] + index[axis])].push(f64::from(x));
            }
            let mut out = Guarded::new(groups.len());
            reduce(reduction, &shape, &axes, &input, out.slice());
            let expected = groups.into_iter().map(|group| match reduction {
                _ if group.iter().any(|x| x.is_nan()) => (f64::NAN, 0.0),
                Sum => bounded_mean(&group, 1, 5e-6),
                Mean => bounded_mean(&group, group.len(), 5e-6),
                Max => (group.into_iter().fold(f64::NEG_INFINITY, f64::max), 0.0),
                Min => (group.into_iter().fold(f64::INFINITY, f64::min), 0.0),
                Product => (group.iter().product(), 2e-5 * group.iter().product::<f64>()),
            });
            out.assert_within(expected, &(reduction, &shape, &axes));
        });
    }
}
