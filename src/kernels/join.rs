//! Concatenation and padding, each in one pass over the output.

use super::GRAIN_BYTES;
use super::copy::{self, Layout};
use crate::pool;
use crate::simd::CACHE_LINE;

/// Joins `parts`, each of `rows` rows, side by side.
pub fn concat(parts: &[&[u8]], rows: usize, element_size: usize, out: &mut [u8]) {
    if out.is_empty() {
        return;
    }
    let row_bytes = out.len() / rows;
    let widths: smallvec::SmallVec<[usize; 16]> = parts.iter().map(|part| part.len() / rows).collect();
    if rows > 32 && row_bytes <= 4 * element_size * parts.len() {
        return interleave(parts, &widths, rows, element_size, out);
    }
    pool::for_each_rows(out, CACHE_LINE, GRAIN_BYTES / CACHE_LINE, |lines, mut out| {
        let start = lines.start * CACHE_LINE;
        let (mut row, mut skipped) = (start / row_bytes, start % row_bytes);
        while !out.is_empty() {
            for (part, &width) in parts.iter().zip(&widths) {
                let (from, piece) = (skipped.min(width), (width - skipped.min(width)).min(out.len()));
                let target;
                (target, out) = out.split_at_mut(piece);
                target.copy_from_slice(&part[row * width + from..][..piece]);
                skipped -= from;
            }
            row += 1;
        }
    });
}

/// Rows of a few elements are quicker column by column.
fn interleave(parts: &[&[u8]], widths: &[usize], rows: usize, element_size: usize, out: &mut [u8]) {
    let (row_len, mut offset) = (out.len() / rows / element_size, 0);
    for (part, width) in parts.iter().zip(widths.iter().map(|width| width / element_size)) {
        let (from, to) = ([width as isize, 1], [row_len as isize, 1]);
        copy::copy(
            &[rows, width],
            element_size,
            part,
            Layout { offset: 0, strides: &from },
            out,
            Layout { offset, strides: &to },
        );
        offset += width;
    }
}

/// A tensor with a border. The border may be negative.
pub struct Padding<'a> {
    pub shape: &'a [usize],
    pub padded_shape: &'a [usize],
    pub before: &'a [i64],
    pub element_size: usize,
    /// The element that a position outside an axis of the given length shows, or `None` for `constant`.
    pub source: &'a (dyn Fn(i64, usize) -> Option<usize> + Sync),
    pub constant: &'a [u8],
}

impl Padding<'_> {
    pub fn run(&self, input: &[u8], out: &mut [u8]) {
        let is_padded = |&axis: &usize| self.before[axis] != 0 || self.shape[axis] != self.padded_shape[axis];
        let Some(last) = (0..self.shape.len()).rfind(is_padded) else { return copy::copy_all(input, out) };
        // A row runs along the last padded axis, and a cell is all that lies within one of its positions.
        let cell = self.shape[last + 1..].iter().product::<usize>() * self.element_size;
        let (len, padded_len, before) = (self.shape[last], self.padded_shape[last], self.before[last]);
        let within = |position: i64| position.clamp(0, padded_len as i64) as usize;
        let inside = within(before)..within(before.saturating_add(len as i64));
        pool::for_each_rows(out, padded_len * cell, GRAIN_BYTES.div_ceil(padded_len * cell + 256), |rows, out| {
            for (row, out) in rows.zip(out.chunks_exact_mut(padded_len * cell)) {
                let Some(source_row) = self.source_row(row, last) else {
                    self.fill(out);
                    continue;
                };
                let cells = |first: usize, count: usize| &input[(source_row * len + first) * cell..][..count * cell];
                if !inside.is_empty() {
                    let first = (inside.start as i64 - before) as usize;
                    out[inside.start * cell..inside.end * cell].copy_from_slice(cells(first, inside.len()));
                }
                for border in [0..inside.start, inside.end..padded_len] {
                    for position in border.clone() {
                        let Some(source) = (self.source)((position as i64).saturating_sub(before), len) else {
                            self.fill(&mut out[position * cell..border.end * cell]);
                            break;
                        };
                        out[position * cell..][..cell].copy_from_slice(cells(source, 1));
                    }
                }
            }
        });
    }

    /// The input row that output `row` shows, where rows count over the axes before `last`.
    fn source_row(&self, mut row: usize, last: usize) -> Option<usize> {
        let (mut source, mut stride) = (0, 1);
        for axis in (0..last).rev() {
            let position = ((row % self.padded_shape[axis]) as i64).saturating_sub(self.before[axis]);
            source += (self.source)(position, self.shape[axis])? * stride;
            (row, stride) = (row / self.padded_shape[axis], stride * self.shape[axis]);
        }
        Some(source)
    }

    fn fill(&self, out: &mut [u8]) {
        match *self.constant {
            [first, ref rest @ ..] if rest.iter().all(|&byte| byte == first) => out.fill(first),
            [a, b, c, d] => out.as_chunks_mut().0.fill([a, b, c, d]),
            _ => out.chunks_exact_mut(self.element_size).for_each(|element| element.copy_from_slice(self.constant)),
        }
    }
}
