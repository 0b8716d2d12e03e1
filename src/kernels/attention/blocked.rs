//! Attention for a block of queries, with one query in each vector lane.
//!
//! In that layout both products broadcast single values of the keys and values, which therefore need no packing,
//! and the softmax needs no step across lanes. Keys come in blocks whose scores stay in the first-level cache; the
//! running maximum and sum follow Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018).
//!
//! A block of keys that the mask hides from all these queries is skipped, where that does not change the result.
//!
//! A tile is 8 rows by up to 3 vectors, or 6 by 2 with 16 registers.

use std::ops::Range;
use std::slice;

use super::{Attention, GREATEST_SCORE, Head};
use crate::kernels::accuracy::LONGEST_SUM;
use crate::kernels::fold::{Fold, Max};
use crate::kernels::{copy, lanes, math};
use crate::simd::{self, Isa, Level};

const MAX_VECTORS: usize = 3;
const MAX_ROWS: usize = 8;
/// A whole number of tiles of either height.
const KEY_BLOCK: usize = 72;
/// After this many keys the sums are set aside and start anew, since each block rounds them once more.
const KEY_SPAN: usize = 64 * KEY_BLOCK;

/// Exporters hide a key by adding -10,000 or less.
const HIDING: f32 = -5e3;
/// A score this far below the greatest has a weight of exactly zero.
const VANISHING: f32 = 128.0;

pub(super) fn scratch_len(job: &Attention, lanes: usize) -> usize {
    (job.depth + 2 * job.value_depth + MAX_ROWS + 2 * KEY_BLOCK) * MAX_VECTORS * lanes
}

/// Gives whether all results are finite.
///
/// # Safety
/// `head` must be valid for the sizes in `job`, and no other thread may write the output rows of `queries`.
pub(super) unsafe fn attend(
    level: Level,
    job: &Attention,
    head: Head,
    queries: Range<usize>,
    scratch: &mut [f32],
) -> bool {
    let width = queries.len().next_multiple_of(level.lanes());
    let (transposed, scratch) = scratch.split_at_mut(job.depth * width);
    let (sums, scratch) = scratch.split_at_mut((job.value_depth + MAX_ROWS) * width);
    let (scores, scratch) = scratch.split_at_mut(KEY_BLOCK * width);
    let (mask, aside) = scratch.split_at_mut(KEY_BLOCK * width);
    // Idle lanes must not hold subnormal leftovers, which are slow on some processors.
    if queries.len() < width {
        transposed.fill(0.0);
        mask.fill(0.0);
    }
    if head.reach.of(queries.clone()).is_empty() {
        sums.fill(0.0);
    }
    let (first, count, stride) = (queries.start, queries.len(), job.query.strides[2]);
    let block = QueryBlock {
        level,
        job,
        head,
        queries,
        transposed: transposed.as_mut_ptr(),
        sums: sums.as_mut_ptr(),
        scores: scores.as_mut_ptr(),
        mask: mask.as_mut_ptr(),
        aside: aside[..job.value_depth * width].as_mut_ptr(),
    };
    macro_rules! run {
        ($vectors:literal, $may_skip:expr) => {
            simd::dispatch!(level, |isa| block.run::<_, $vectors>(isa, $may_skip))
        };
    }
    // SAFETY: `queries` are the head's and their output rows this thread's. The scratch parts
    // have the sizes that `QueryBlock` states.
    unsafe {
        let query = head.query.wrapping_add(first * stride);
        copy::transpose(level, query, stride, block.transposed, width, count, job.depth);
        let run = |may_skip: bool| match width / level.lanes() {
            1 => run!(1, may_skip),
            2 => run!(2, may_skip),
            _ => run!(3, may_skip),
        };
        let is_finite = run(true).or_else(|| run(false)) == Some(true);
        let out = head.out.add(first * head.out_stride);
        copy::transpose(level, block.sums, width, out, head.out_stride, job.value_depth, count);
        is_finite
    }
}

/// The working matrices all have one column per lane.
struct QueryBlock<'a> {
    level: Level,
    job: &'a Attention<'a>,
    head: Head,
    queries: Range<usize>,
    /// The queries: `depth` rows.
    transposed: *mut f32,
    /// The weighted values so far: `value_depth` rows, rounded up to whole tiles.
    sums: *mut f32,
    /// `KEY_BLOCK` rows each.
    scores: *mut f32,
    mask: *mut f32,
    /// The weighted values of earlier spans: `value_depth` rows.
    aside: *mut f32,
}

/// The greatest score so far, and the total of the weights relative to it.
type Normalizer<I, const VECTORS: usize> = [[<I as Isa>::F32; VECTORS]; 2];

#[allow(clippy::needless_range_loop, reason = "constant bounds keep the tiles in registers")]
impl QueryBlock<'_> {
    /// Leaves the transposed output in `sums`, and gives whether it is finite. It gives nothing if a skipped key would
    /// have counted, as for a query that sees none. This and the methods below need what [`attend`] needs.
    #[inline(always)]
    unsafe fn run<I: Isa, const VECTORS: usize>(&self, isa: I, may_skip: bool) -> Option<bool> {
        assert!(VECTORS <= 2 || I::REGISTERS >= 32);
        let (job, width) = (self.job, VECTORS * I::LANES);
        // Starting from the least finite value keeps a block of minus infinities from giving NaN.
        let (mut max, mut total) = ([isa.splat(f32::MIN); VECTORS], [isa.zero(); VECTORS]);
        let (seen, mut largest) = (self.head.reach.of(self.queries.clone()), [isa.zero(); VECTORS]);
        // SAFETY: blocks of keys end at `seen`, and `sums` and `aside` have a row for each of `value_depth`.
        unsafe {
            let (mut aside, mut greatest_skipped) = (None, f32::NEG_INFINITY);
            // Blocks lie alike for all queries, so that a result does not depend on which others share its vectors.
            let begin = if seen.is_empty() { seen.end } else { seen.start - seen.start % KEY_BLOCK };
            for first in (begin..seen.end).step_by(KEY_BLOCK) {
                let keys = first..seen.end.min(first + KEY_BLOCK);
                let starts_span = first == begin || first.is_multiple_of(KEY_SPAN);
                if may_skip && let Some(ceiling) = self.hidden_ceiling(isa, keys.clone(), width) {
                    greatest_skipped = greatest_skipped.max(ceiling);
                    self.sums.write_bytes(0, if starts_span { job.value_depth * width } else { 0 });
                } else {
                    self.score::<I, VECTORS>(isa, keys.clone());
                    self.apply_masks(isa, keys.clone(), &mut largest);
                    let shrink = self.exponentiate(isa, keys.len(), &mut max, &mut total);
                    self.weigh(isa, keys.clone(), starts_span, shrink);
                }
                if keys.end < seen.end && keys.end.is_multiple_of(KEY_SPAN) {
                    self.take_back(isa, aside, &max, &mut total);
                    self.aside.copy_from_nonoverlapping(self.sums, job.value_depth * width);
                    aside = Some([max, std::mem::replace(&mut total, [isa.zero(); VECTORS])]);
                }
            }
            for vector in 0..VECTORS {
                if isa.any(isa.le(max[vector], isa.splat(greatest_skipped + VANISHING))) {
                    return None;
                }
            }
            self.take_back(isa, aside, &max, &mut total);
            let (mut scale, mut spoilt) = (total, [isa.zero(); VECTORS]);
            for vector in 0..VECTORS {
                if let Some(sink) = self.head.sink {
                    total[vector] = isa.add(total[vector], math::exp(isa, isa.sub(isa.splat(sink), max[vector])));
                }
                let (is_blind, inverse) = (isa.eq(total[vector], isa.zero()), isa.div(isa.splat(1.0), total[vector]));
                let factor = isa.select(is_blind, isa.splat(job.blind_factor()), inverse);
                let is_unsure = isa.lt(isa.splat(GREATEST_SCORE), largest[vector]);
                scale[vector] = isa.select(is_unsure, isa.splat(f32::NAN), factor);
            }
            for row in 0..job.value_depth {
                for vector in 0..VECTORS {
                    let at = self.sums.add(row * width + vector * I::LANES);
                    let result = isa.mul(isa.read(at), scale[vector]);
                    isa.write(at, result);
                    // Only what is not finite has a product with zero that is NaN.
                    spoilt[vector] = isa.mul_add(result, isa.zero(), spoilt[vector]);
                }
            }
            for vector in 1..VECTORS {
                spoilt[0] = isa.add(spoilt[0], spoilt[vector]);
            }
            Some(!isa.any(isa.is_nan(spoilt[0])))
        }
    }

    /// A bound on the masked scores of `keys`, if the mask hides them all and they hold only ordinary numbers. A NaN or
    /// an infinity would reach the result even so.
    #[inline(always)]
    unsafe fn hidden_ceiling<I: Isa>(&self, isa: I, keys: Range<usize>, width: usize) -> Option<f32> {
        let (job, head, stride) = (self.job, self.head, self.job.mask?.strides[2]);
        // SAFETY: it is called for rows of the head's mask, keys and values, and for the transposed queries.
        let row = |first: *const f32, at: usize, len: usize| unsafe {
            if len == 0 { &[][..] } else { slice::from_raw_parts(first.add(at), len) }
        };
        let (mut mask, mut sizes) = (f32::NEG_INFINITY, [isa.zero(); 3]);
        for query in self.queries.clone().take(if stride == 0 { 1 } else { usize::MAX }) {
            let entries = row(head.mask?, query * stride + keys.start, keys.len());
            let greatest = if entries[0] <= HIDING { Max.of_slice(isa, entries) } else { return None };
            mask = if greatest <= HIDING { mask.max(greatest) } else { return None };
        }
        raise_to_sizes(isa, &mut sizes[0], row(self.transposed, 0, job.depth * width));
        for key in keys {
            raise_to_sizes(isa, &mut sizes[1], row(head.key, key * job.key.strides[2], job.depth));
            raise_to_sizes(isa, &mut sizes[2], row(head.value, key * job.value.strides[2], job.value_depth));
        }
        let (query, key) = (Max::merge_lanes(isa, sizes[0]), Max::merge_lanes(isa, sizes[1]));
        // Twice what a sum can reach, which covers its rounding.
        let product = 2.0 * query * key * job.depth as f32;
        let score = product * job.scale.abs();
        let is_ordinary = product.is_finite() && score <= GREATEST_SCORE && Max::merge_lanes(isa, sizes[2]).is_finite();
        is_ordinary.then_some(mask + score)
    }

    /// Adds what was set aside, if anything, to `sums` and `total`.
    #[inline(always)]
    unsafe fn take_back<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        aside: Option<Normalizer<I, VECTORS>>,
        max: &[I::F32; VECTORS],
        total: &mut [I::F32; VECTORS],
    ) {
        let Some([earlier_max, earlier_total]) = aside else { return };
        for vector in 0..VECTORS {
            let shrink = math::exp_bounded(isa, isa.sub(earlier_max[vector], max[vector]));
            total[vector] = isa.mul_add(earlier_total[vector], shrink, total[vector]);
            for row in 0..self.job.value_depth {
                let at = (row * VECTORS + vector) * I::LANES;
                // SAFETY: both matrices have these rows.
                unsafe {
                    let sum = isa.mul_add(isa.read(self.aside.add(at)), shrink, isa.read(self.sums.add(at)));
                    isa.write(self.sums.add(at), sum);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn score<I: Isa, const VECTORS: usize>(&self, isa: I, keys: Range<usize>) {
        let (job, stride) = (self.job, self.job.key.strides[2]);
        for first in keys.clone().step_by(tile_rows::<I>()) {
            if self.head.is_cold {
                (first..first + tile_rows::<I>()).for_each(|key| job.prefetch(&self.head, key));
            }
            let mut rows = [self.head.key; MAX_ROWS];
            for row in 0..tile_rows::<I>() {
                // Rows past the end repeat the last one, and nobody reads their results.
                rows[row] = self.head.key.wrapping_add((first + row).min(keys.end - 1) * stride);
            }
            let mut tile = [[isa.zero(); VECTORS]; MAX_ROWS];
            // SAFETY: each row is a key with `depth` values, and `scores` has room for whole tiles of a block.
            unsafe {
                multiply(isa, &mut tile, rows, 1, self.transposed, job.depth.min(LONGEST_SUM));
                for row in 0..tile_rows::<I>() {
                    for vector in 0..VECTORS {
                        let at = ((first - keys.start + row) * VECTORS + vector) * I::LANES;
                        isa.write(self.scores.add(at), isa.mul(tile[row][vector], isa.splat(job.scale)));
                    }
                }
                for done in (LONGEST_SUM..job.depth).step_by(LONGEST_SUM) {
                    let (mut tile, queries) =
                        ([[isa.zero(); VECTORS]; MAX_ROWS], self.transposed.add(done * VECTORS * I::LANES));
                    let rows = rows.map(|row| row.wrapping_add(done));
                    multiply(isa, &mut tile, rows, 1, queries, LONGEST_SUM.min(job.depth - done));
                    for row in 0..tile_rows::<I>() {
                        for vector in 0..VECTORS {
                            let at = self.scores.add(((first - keys.start + row) * VECTORS + vector) * I::LANES);
                            isa.write(at, isa.mul_add(tile[row][vector], isa.splat(job.scale), isa.read(at)));
                        }
                    }
                }
            }
        }
    }

    /// Raises `largest` to the size of any score that the mask is added to.
    #[inline(always)]
    unsafe fn apply_masks<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        keys: Range<usize>,
        largest: &mut [I::F32; VECTORS],
    ) {
        let (job, width) = (self.job, VECTORS * I::LANES);
        // SAFETY: the mask has these queries and keys, and `scores` and `mask` a row for each key.
        unsafe {
            for at in (0..if job.cap == 0.0 { 0 } else { keys.len() * width }).step_by(I::LANES) {
                isa.write(self.scores.add(at), job.capped(isa, isa.read(self.scores.add(at))));
            }
            if let (Some(mask), Some(start)) = (job.mask, self.head.mask) {
                let stride = mask.strides[2];
                let start = start.add(self.queries.start * stride + keys.start);
                if stride != 0 {
                    copy::transpose(self.level, start, stride, self.mask, width, self.queries.len(), keys.len());
                }
                for key in 0..keys.len() {
                    for vector in 0..VECTORS {
                        let at = key * width + vector * I::LANES;
                        let added = if stride == 0 { isa.splat(*start.add(key)) } else { isa.read(self.mask.add(at)) };
                        let score = isa.read(self.scores.add(at));
                        largest[vector] = isa.max(isa.abs(score), largest[vector]);
                        isa.write(self.scores.add(at), isa.add(score, added));
                    }
                }
            }
            let (Range { start, end }, reach) = (self.queries.clone(), self.head.reach);
            let seen_by_all = reach.of(end - 1..end).start..reach.of(start..start + 1).end;
            for key in keys.clone().filter(|key| !seen_by_all.contains(key)) {
                // The lanes from the first that sees this key, and those before the first that has left it behind.
                let [from, to] =
                    [reach.latest, reach.earliest - 1].map(|offset| key as isize - offset - start as isize);
                for vector in 0..VECTORS {
                    let lanes =
                        |bound: isize| (bound - (vector * I::LANES) as isize).clamp(0, I::LANES as isize) as usize;
                    let (at, hidden) =
                        (self.scores.add((key - keys.start) * width + vector * I::LANES), isa.splat(f32::NEG_INFINITY));
                    let score = isa.select(isa.first_lanes(lanes(to)), isa.read(at), hidden);
                    isa.write(at, isa.select(isa.first_lanes(lanes(from)), hidden, score));
                }
            }
        }
    }

    /// Turns scores into weights relative to the new maximum, and returns the factor for the earlier ones.
    #[inline(always)]
    unsafe fn exponentiate<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        keys: usize,
        max: &mut [I::F32; VECTORS],
        total: &mut [I::F32; VECTORS],
    ) -> [I::F32; VECTORS] {
        let (mut shrink, mut sum) = (*max, [isa.zero(); VECTORS]);
        // SAFETY: `scores` has a row for each key.
        unsafe {
            for key in 0..keys {
                for vector in 0..VECTORS {
                    max[vector] = isa.max(isa.read(self.scores.add((key * VECTORS + vector) * I::LANES)), max[vector]);
                }
            }
            for key in 0..keys {
                for vector in 0..VECTORS {
                    let at = self.scores.add((key * VECTORS + vector) * I::LANES);
                    let weight = math::exp_bounded(isa, isa.sub(isa.read(at), max[vector]));
                    isa.write(at, weight);
                    sum[vector] = isa.add(sum[vector], weight);
                }
            }
        }
        for vector in 0..VECTORS {
            shrink[vector] = math::exp_bounded(isa, isa.sub(shrink[vector], max[vector]));
            total[vector] = isa.mul_add(total[vector], shrink[vector], sum[vector]);
        }
        shrink
    }

    #[inline(always)]
    unsafe fn weigh<I: Isa, const VECTORS: usize>(
        &self,
        isa: I,
        keys: Range<usize>,
        starts_span: bool,
        shrink: [I::F32; VECTORS],
    ) {
        let (job, stride) = (self.job, self.job.value.strides[2]);
        for first in (0..job.value_depth).step_by(tile_rows::<I>()) {
            let mut rows = [self.head.value; MAX_ROWS];
            for row in 0..tile_rows::<I>() {
                rows[row] = self.head.value.wrapping_add(keys.start * stride + (first + row).min(job.value_depth - 1));
            }
            let mut tile = [[isa.zero(); VECTORS]; MAX_ROWS];
            // SAFETY: each row is a column of the values of `keys`, and `sums` has room for whole tiles.
            unsafe {
                multiply(isa, &mut tile, rows, stride, self.scores, keys.len());
                for row in 0..tile_rows::<I>() {
                    for vector in 0..VECTORS {
                        let (at, new) =
                            (self.sums.add(((first + row) * VECTORS + vector) * I::LANES), tile[row][vector]);
                        isa.write(at, if starts_span { new } else { isa.mul_add(isa.read(at), shrink[vector], new) });
                    }
                }
            }
        }
    }
}

/// Keeps NaN.
#[inline(always)]
fn raise_to_sizes<I: Isa>(isa: I, greatest: &mut I::F32, values: &[f32]) {
    lanes::for_vectors!(I, values.len(), |at, count| {
        *greatest = Max::merge(isa, *greatest, isa.abs(lanes::load(isa, values, at, count)));
    });
}

const fn tile_rows<I: Isa>() -> usize {
    if I::REGISTERS >= 32 { MAX_ROWS } else { 6 }
}

/// The most vectors of queries in a block.
pub(super) fn most_vectors(level: Level) -> usize {
    if level.registers() >= 32 { MAX_VECTORS } else { 2 }
}

/// Adds to each row of `tile` the `steps` rows of `matrix`, weighted by that row's values, which are `step` apart.
///
/// # Safety
/// Those values and rows must be readable.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds keep the tile in registers")]
unsafe fn multiply<I: Isa, const VECTORS: usize>(
    isa: I,
    tile: &mut [[I::F32; VECTORS]; MAX_ROWS],
    rows: [*const f32; MAX_ROWS],
    step: usize,
    matrix: *const f32,
    steps: usize,
) {
    for at in 0..steps {
        // SAFETY: `at` is below `steps`, for which the rows and the matrix are readable.
        unsafe {
            let mut vectors = [isa.zero(); VECTORS];
            for vector in 0..VECTORS {
                vectors[vector] = isa.read(matrix.add((at * VECTORS + vector) * I::LANES));
            }
            for row in 0..tile_rows::<I>() {
                let weight = isa.splat(*rows[row].add(at * step));
                for vector in 0..VECTORS {
                    tile[row][vector] = isa.mul_add(weight, vectors[vector], tile[row][vector]);
                }
            }
        }
    }
}
