//! Weights in the order in which a microkernel's tiles read them.

use std::ops::Range;

use super::tile::{STEP_BYTES, TILE_COLUMNS, Tiles};
use crate::error::Result;
use crate::kernels::lanes;
use crate::kernels::product::{Microkernel, ResultLines, load_codes};
use crate::machine::{self, Cycles};
use crate::pool::{self, SharedOutput};
use crate::simd::{self, CACHE_LINE, Isa};
use crate::tensor::{Tenure, WeightStorage};

/// The sizes of a set of weights. A column is `runs` runs of `run_len` values.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extents {
    pub groups: usize,
    /// Of one group.
    pub columns: usize,
    pub runs: usize,
    pub run_len: usize,
}

/// The columns that one tile covers, which are all of one group.
#[derive(Debug)]
pub(super) struct Panel {
    pub columns: Range<usize>,
    pub group: usize,
    pub vectors: usize,
    pub bytes: Range<usize>,
}

#[derive(Debug)]
pub(super) struct IntegerPanels {
    pub kernel: &'static Microkernel,
    pub extents: Extents,
    /// In each run. Zero weights fill up the last.
    pub steps: usize,
    pub list: Vec<Panel>,
    storage: WeightStorage,
}

/// Writes a column's runs, each at the start of a chunk of the given length, and gives a summary of them.
pub(super) type FillColumn<'a, T> = dyn Fn(usize, &mut [i16], usize) -> T + Sync + 'a;
/// Writes a panel's bytes, which start as zeros, and the summaries of its columns.
type FillPanel<'a, T> = dyn Fn(&Panel, &mut [u8], &mut [T]) + Sync + 'a;

impl IntegerPanels {
    /// The values must fit the microkernel's weights. Also gives the summary of each column.
    pub fn new<T: Clone + Default + Send>(
        kernel: &'static Microkernel,
        extents: Extents,
        tenure: Tenure,
        fill: &FillColumn<'_, T>,
    ) -> Result<(Self, Vec<T>)> {
        let pitch = extents.run_len.next_multiple_of(kernel.step_len());
        Self::filled_by(kernel, extents, tenure, (extents.runs * pitch) as f32, &|panel, out, summaries| {
            let mut values = vec![0; extents.runs * pitch];
            for (lane, column) in panel.columns.clone().enumerate() {
                summaries[lane] = fill(column, &mut values, pitch);
                interleave(kernel, &values, out, lane, panel.vectors * kernel.lanes);
            }
        })
    }

    /// Packs a row-major matrix a vector at a time, for a microkernel whose steps take four bytes. Each byte is xored
    /// with `flip` to make it signed. Also gives the sum of each column.
    pub fn of_rows(
        kernel: &'static Microkernel,
        extents: Extents,
        tenure: Tenure,
        bytes: &[u8],
        flip: u8,
    ) -> Result<(Self, Vec<i32>)> {
        let (Extents { columns, run_len: depth, .. }, level) = (extents, simd::level());
        assert!(kernel.step_len() == STEP_BYTES && extents.groups * extents.runs == 1);
        Self::filled_by(kernel, extents, tenure, depth as f32 / 8.0, &|panel, out, sums| {
            let steps = bytemuck::cast_slice_mut(out).chunks_exact_mut(panel.vectors * kernel.lanes);
            // Beyond the depth lie rows of what becomes zero.
            let blank = &[flip; TILE_COLUMNS][..sums.len()];
            let row = |row: usize| if row < depth { &bytes[row * columns..][panel.columns.clone()] } else { blank };
            simd::dispatch!(level, |isa| for (first, words) in (0..).step_by(STEP_BYTES).zip(steps) {
                join_rows(isa, [row(first), row(first + 1), row(first + 2), row(first + 3)], flip, words, sums);
            });
        })
    }

    fn filled_by<T: Clone + Default + Send>(
        kernel: &'static Microkernel,
        extents: Extents,
        tenure: Tenure,
        column_cycles: Cycles,
        fill: &FillPanel<'_, T>,
    ) -> Result<(Self, Vec<T>)> {
        let (steps, width) = (extents.run_len.div_ceil(kernel.step_len()), kernel.vectors * kernel.lanes);
        let (mut list, mut len) = (Vec::new(), 0);
        for group in 0..extents.groups {
            let (first, end) = (group * extents.columns, (group + 1) * extents.columns);
            for columns in (first..end).step_by(width).map(|start| start..end.min(start + width)) {
                let (vectors, start) = (columns.len().div_ceil(kernel.lanes), len);
                len += extents.runs * steps * vectors * kernel.vector_bytes();
                list.push(Panel { columns, group, vectors, bytes: start..len });
            }
        }
        let mut storage = WeightStorage::zeroed(tenure, len / size_of::<f32>())?;
        let out = SharedOutput::new(bytemuck::cast_slice_mut::<_, u8>(storage.values_mut()));
        let mut summaries = vec![T::default(); extents.groups * extents.columns];
        let shared_summaries = SharedOutput::new(&mut summaries);
        pool::for_each_range(list.len(), machine::grain(width as f32 * column_cycles), |panels| {
            for panel @ Panel { bytes, columns, .. } in list[panels].iter().filter(|panel| !panel.bytes.is_empty()) {
                // SAFETY: panels do not overlap, and each belongs to one task.
                let (out, summaries) = unsafe {
                    (out.slice(bytes.start, bytes.len()), shared_summaries.slice(columns.start, columns.len()))
                };
                fill(panel, out, summaries);
            }
        });
        Ok((Self { kernel, extents, steps, list, storage }, summaries))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self.storage.values())
    }

    /// Tiles over one panel, yet without rows. If `fetching` rows go through them, they fetch as many bytes after it.
    #[inline]
    pub fn tiles<'a>(
        &self,
        panel: &Panel,
        (left, runs): (&[u8], &'a [usize]),
        initial: &'a [i32; TILE_COLUMNS],
        fetching: usize,
    ) -> Tiles<'a> {
        let Range { start: weights, end } = self.bytes()[panel.bytes.clone()].as_ptr_range();
        let (ahead, ahead_stride) = match fetching.div_ceil(self.kernel.rows) {
            0 => (weights, 0),
            tiles => (end, (panel.vectors * self.kernel.vector_bytes()).div_ceil(tiles).min(CACHE_LINE)),
        };
        let (left, steps, vectors, sums) = (left.as_ptr(), self.steps, panel.vectors, std::ptr::null_mut());
        let results = ResultLines { lines: [weights; 2], pitch: 0 };
        Tiles { left, rows: &[], height: 0, runs, steps, weights, vectors, ahead, ahead_stride, results, initial, sums }
    }

    pub fn columns(&self) -> usize {
        self.extents.groups * self.extents.columns
    }
}

/// Puts each step of a column into its lane of a panel that is `lanes` wide.
fn interleave(kernel: &Microkernel, values: &[i16], panel: &mut [u8], lane: usize, lanes: usize) {
    fn spread<const IN: usize, const OUT: usize>(
        values: &[i16],
        panel: &mut [u8],
        [lane, lanes]: [usize; 2],
        encode: impl Fn([i16; IN]) -> [u8; OUT],
    ) {
        let places = panel.as_chunks_mut::<OUT>().0.chunks_exact_mut(lanes);
        places.zip(values.as_chunks::<IN>().0).for_each(|(step, &values)| step[lane] = encode(values));
    }
    match (kernel.step_len(), kernel.weight_bytes) {
        (4, _) => spread::<4, 4>(values, panel, [lane, lanes], |step| step.map(|value| value as u8)),
        (_, 1) => spread::<2, 2>(values, panel, [lane, lanes], |step| step.map(|value| value as u8)),
        _ => spread::<2, 4>(values, panel, [lane, lanes], bytemuck::cast),
    }
}

/// Makes each column of `rows` a word, and adds it up.
#[inline(always)]
fn join_rows<I: Isa>(isa: I, rows: [&[u8]; STEP_BYTES], flip: u8, words: &mut [f32], sums: &mut [i32]) {
    let sums: &mut [f32] = bytemuck::cast_slice_mut(sums);
    lanes::for_vectors!(I, sums.len(), |at, count| {
        let (mut word, mut sum) = (isa.splat_i32(0), isa.to_bits(lanes::load(isa, sums, at, count)));
        for (byte, row) in (0..).zip(rows) {
            let [codes] = load_codes::<I, 1>(isa, &row[at..][..count], false);
            let codes = isa.xor(codes, isa.splat_i32(flip.into()));
            word = isa.or(word, isa.shift_left(codes, 8 * byte));
            sum = isa.add_i32(sum, isa.shift_right(isa.shift_left(codes, 24), 24));
        }
        lanes::store(isa, words, at, count, isa.with_bits(word));
        lanes::store(isa, sums, at, count, isa.with_bits(sum));
    });
}
