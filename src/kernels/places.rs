//! Gathering and scattering by an index for each element, or by tuples of indices. Indices may count from the end.

#![allow(unsafe_code, reason = "tasks scatter into different lines of one output")]

use std::ops::Range;

use parking_lot::Mutex;

use super::gather;
use super::walk::{Axis, Walk, contiguous_strides, pieces};
use crate::error::Result;
use crate::ir::ops::wrap_index;
use crate::machine;
use crate::pool::{self, SharedOutput};
use crate::tensor::Element;

/// How many places are worked out at a time.
const BATCH: usize = 512;
/// Threads that scatter by columns take at least this many, so that they seldom share a cache line.
const STRIP: usize = 128;

/// The slices of a row-major tensor that some indices name, in order.
pub struct Places<'a> {
    indices: &'a [i64],
    count: usize,
    /// The elements in a slice.
    slice_len: usize,
    scheme: Scheme<'a>,
}

enum Scheme<'a> {
    /// The walks give each index's own offset in the data, apart from the indexed axis.
    Elements {
        rows: Walk<1>,
        columns: Axis<1>,
        len: usize,
        stride: usize,
    },
    Tuples {
        axes: &'a [usize],
        per_batch: usize,
    },
}

impl<'a> Places<'a> {
    /// Each index replaces its own coordinate along `axis`.
    pub fn of_elements(shape: &[usize], axis: usize, index_shape: &[usize], indices: &'a [i64]) -> Self {
        assert!((0..shape.len()).all(|own| own == axis || index_shape[own] <= shape[own]), "the indices do not fit");
        let (mut strides, mut rows) = (contiguous_strides(shape), Walk::default());
        let stride = std::mem::take(&mut strides[axis]) as usize;
        index_shape.iter().zip(strides).for_each(|(&len, stride)| rows.push(Axis { len, strides: [stride] }));
        let scheme = Scheme::Elements { columns: rows.pop(), rows, len: shape[axis], stride };
        Self { indices, count: indices.len(), slice_len: 1, scheme }
    }

    /// The last axis of the indices holds the coordinates of a slice, after `batch_axes` axes that both share.
    pub fn of_tuples(shape: &'a [usize], batch_axes: usize, index_shape: &[usize], indices: &'a [i64]) -> Self {
        let (tuples, length) = index_shape.split_at(index_shape.len() - 1);
        let (axes, slice) = shape[batch_axes..].split_at(length[0]);
        let scheme = Scheme::Tuples { axes, per_batch: tuples[batch_axes..].iter().product() };
        Self { indices, count: tuples.iter().product(), slice_len: slice.iter().product(), scheme }
    }

    /// Copies the slices from `data` to `out`.
    pub fn gather(&self, data: &[u8], out: &mut [u8]) -> Result<()> {
        let (slice_bytes, failures) = (out.len() / self.count, Mutex::new(Vec::new()));
        pool::for_each_rows(out, slice_bytes, machine::grain_of_bytes(slice_bytes + 48), |slices, out| {
            let is_done = match slice_bytes {
                1 => self.gather_within_rows::<1>(slices.clone(), data, out),
                2 => self.gather_within_rows::<2>(slices.clone(), data, out),
                4 => self.gather_within_rows::<4>(slices.clone(), data, out),
                8 => self.gather_within_rows::<8>(slices.clone(), data, out),
                _ => false,
            };
            if is_done {
                return;
            }
            let mut places = [0; BATCH];
            for (first, out) in slices.step_by(BATCH).zip(out.chunks_mut(BATCH * slice_bytes)) {
                let places = &mut places[..out.len() / slice_bytes];
                match self.locate(first, places) {
                    Ok(()) => gather::pick_slices(data, slice_bytes, places, out),
                    Err(error) => return failures.lock().push((first, error)),
                }
            }
        });
        // The first bad index is reported, whichever thread met it.
        failures.into_inner().into_iter().min_by_key(|failure| failure.0).map_or(Ok(()), |failure| Err(failure.1))
    }

    /// The common case in one pass: elements along the last axis. False if it is another, or if an index is outside.
    fn gather_within_rows<const BYTES: usize>(&self, range: Range<usize>, data: &[u8], out: &mut [u8]) -> bool {
        let (data, out) = (data.as_chunks::<BYTES>().0, out.as_chunks_mut().0);
        let Scheme::Elements { ref rows, columns: Axis { len: count, strides: [0] }, len, stride: 1 } = self.scheme
        else {
            return false;
        };
        let (mut parts, mut all_inside) = (pieces(range.clone(), count), true);
        rows.visit(range.start / count..range.end.div_ceil(count), |[row]| {
            let Some((_, within, done)) = parts.next() else { return };
            let (row, indices) = (&data[row as usize..][..len], &self.indices[range.start + done..]);
            for (out, &index) in out[done..][..within.len()].iter_mut().zip(indices) {
                match row.get(from_start(index, len)) {
                    Some(element) => *out = *element,
                    None => all_inside = false,
                }
            }
        });
        all_inside
    }

    /// Merges each slice of `updates` into its place in `data`, in order. A bad index leaves `data` unchanged.
    pub fn scatter<T: Element>(&self, updates: &[T], data: &mut [T], merge: impl Fn(T, T) -> T + Sync) -> Result<()> {
        if updates.is_empty() {
            return Ok(());
        }
        if let Scheme::Elements { ref rows, columns, len, stride } = self.scheme {
            return self.scatter_elements(rows, columns, [len, stride], updates, data, merge);
        }
        pool::with_scratch(self.count, |places| {
            self.locate(0, places)?;
            let len = self.slice_len;
            if len == 1 {
                places.iter().zip(updates).for_each(|(&place, &new)| data[place] = merge(data[place], new));
                return Ok(());
            }
            // Each task has its own part of the data, and so keeps the order of the updates there.
            let (level, slices) = (crate::simd::level(), data.len() / len);
            let cost = if len * size_of::<T>() < 64 { 0.0 } else { machine::copying(2 * size_of_val(updates)) };
            let share = slices.div_ceil(machine::threads_for(cost));
            pool::for_each_chunk(data, share * len, |part, data| {
                crate::simd::dispatch!(level, |_isa| for (&place, update) in
                    places.iter().zip(updates.chunks_exact(len))
                {
                    if let Some(slice) = place.checked_sub(part * share).filter(|&slice| slice < share) {
                        for (old, &new) in data[slice * len..][..len].iter_mut().zip(update) {
                            *old = merge(*old, new);
                        }
                    }
                });
            });
            Ok(())
        })
    }

    /// Only updates in one line along the indexed axis can meet, so threads take whole lines.
    fn scatter_elements<T: Element>(
        &self,
        rows: &Walk<1>,
        columns: Axis<1>,
        [len, stride]: [usize; 2],
        updates: &[T],
        data: &mut [T],
        merge: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        check_all(self.indices, len)?;
        let (data, step) = (SharedOutput::new(data), columns.strides[0] as usize);
        let scatter = |own_rows: Range<usize>, own_columns: Range<usize>| {
            let mut first = own_rows.start * columns.len;
            rows.visit(own_rows, |[row]| {
                let own = first + own_columns.start..first + own_columns.end;
                let mut line = row as usize + own_columns.start * step;
                for (&index, &new) in self.indices[own.clone()].iter().zip(&updates[own]) {
                    // SAFETY: the index is inside its axis, and `of_elements` has seen that the other coordinates are
                    // too. So the element lies in a line of this task.
                    let old = unsafe { &mut data.slice(line + from_start(index, len) * stride, 1)[0] };
                    (*old, line) = (merge(*old, new), line + step);
                }
                first += columns.len;
            });
        };
        let (height, grain) = (rows.positions(), |updates: usize| machine::grain(4.0 * updates as f32));
        // Without a step the columns are the indexed axis, so each row is a line. Otherwise no line spans two columns.
        if step == 0 {
            pool::for_each_range(height, grain(columns.len), |own| scatter(own, 0..columns.len));
        } else {
            pool::for_each_range(columns.len, grain(height).max(STRIP), |own| scatter(0..height, own));
        }
        Ok(())
    }

    /// Writes the places from number `first` on, counted in slices.
    fn locate(&self, first: usize, places: &mut [usize]) -> Result<()> {
        match &self.scheme {
            Scheme::Elements { rows, columns, len, stride } => {
                let range = first..first + places.len();
                resolve(&self.indices[range.clone()], *len, places)?;
                let mut parts = pieces(range.clone(), columns.len);
                rows.visit(first / columns.len..range.end.div_ceil(columns.len), |[row]| {
                    let Some((_, within, done)) = parts.next() else { return };
                    let (mut offset, step) =
                        (row as usize + within.start * columns.strides[0] as usize, columns.strides[0] as usize);
                    for place in &mut places[done..][..within.len()] {
                        (*place, offset) = (*place * stride + offset, offset + step);
                    }
                });
            }
            Scheme::Tuples { axes, per_batch } => {
                for (tuple, place) in (first..).zip(places) {
                    let mut coordinates = self.indices[tuple * axes.len()..].iter().zip(*axes);
                    *place = coordinates.try_fold(tuple / per_batch, |at, (&index, &len)| {
                        wrap_index(index, len).map(|index| at * len + index)
                    })?;
                }
            }
        }
        Ok(())
    }
}

/// The position that an index names, which is `len` or more if it names none.
#[inline(always)]
fn from_start(index: i64, len: usize) -> usize {
    (index as usize).wrapping_add(if index < 0 { len } else { 0 })
}

/// Fails on the first index that lies outside an axis of `len`.
fn check_all(indices: &[i64], len: usize) -> Result<()> {
    let all_inside = crate::simd::dispatch!(crate::simd::level(), |_isa| {
        indices.iter().fold(true, |all, &index| all & (from_start(index, len) < len))
    });
    if all_inside { Ok(()) } else { indices.iter().try_for_each(|&index| wrap_index(index, len).map(drop)) }
}

/// Writes the positions that `indices` name on an axis of `len`, or fails on one that lies outside it.
pub fn resolve(indices: &[i64], len: usize, positions: &mut [usize]) -> Result<()> {
    let all_inside = crate::simd::dispatch!(crate::simd::level(), |_isa| {
        let mut all_inside = true;
        for (position, &index) in positions.iter_mut().zip(indices) {
            *position = from_start(index, len);
            all_inside &= *position < len;
        }
        all_inside
    });
    if all_inside { Ok(()) } else { check_all(indices, len) }
}
