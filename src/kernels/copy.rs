//! Strided copies, which serve transposes, slices, broadcasts, concatenation and padding.
//!
//! Only the size of an element matters. A copy is cut into planes of two axes: the one along which the destination
//! is densest, and the one along which the source is, so that a transpose moves whole cache lines on both sides.

#![allow(unsafe_code, reason = "bounds and overlap are checked once for the whole copy")]

use smallvec::SmallVec;

use super::lanes;
use super::strided::{StridedView, StridedViewMut};
use super::walk::{Axis, Walk};
use crate::machine;
use crate::pool;
use crate::simd::{self, Isa, Level, MAX_LANES};

const FROM: usize = 0;
const TO: usize = 1;
/// The side of a transposed block, in elements. Both its forms stay in the first-level cache.
const TRANSPOSE_SIDE: usize = 64;
/// A plane of fewer elements costs more to start than to copy, so a longer axis further out is taken instead.
const SMALLEST_PLANE: usize = 64;

/// Copies each element, of 1, 2, 4, 8 or 16 bytes, to the same position of `target`.
pub fn copy(source: StridedView<'_>, target: StridedViewMut<'_>) {
    let (target, shape, element_size) = (target.view(), source.shape(), source.element_size());
    assert!(target.shape() == shape && target.element_size() == element_size);
    if shape.contains(&0) {
        return;
    }
    let (from, to, mut outer) = (source.strides(shape.len()), target.strides(shape.len()), Walk::default());
    (0..shape.len()).for_each(|axis| outer.push(Axis { len: shape[axis], strides: [from[axis], to[axis]] }));
    let columns = outer.pop();
    let dense_in_source = outer.axes.iter().position(|axis| axis.strides[FROM] == 1);
    let is_roomy = |axis: &Axis<2>| axis.len * columns.len >= SMALLEST_PLANE;
    let (rows, transposed) = match dense_in_source {
        Some(axis) if columns.strides[FROM].unsigned_abs() > 1 && is_roomy(&outer.axes[axis]) => {
            (outer.axes.remove(axis), true)
        }
        _ => {
            let longest = || (0..outer.axes.len()).max_by_key(|&axis| outer.axes[axis].len);
            let axis = outer.axes.iter().rposition(is_roomy).or_else(longest);
            (axis.map_or(Axis { len: 1, strides: [0; 2] }, |axis| outer.axes.remove(axis)), false)
        }
    };

    let block_len = if transposed { TRANSPOSE_SIDE * TRANSPOSE_SIDE } else { machine::grain_of_bytes(element_size) };
    let widest = if transposed { block_len / rows.len.min(TRANSPOSE_SIDE) } else { block_len };
    let block_columns = columns.len.min(widest.next_multiple_of(MAX_LANES));
    let block_rows = rows.len.min((block_len / block_columns).next_multiple_of(if transposed { MAX_LANES } else { 1 }));
    let block_rows = block_rows.max(1);
    let (row_blocks, column_blocks) = (rows.len.div_ceil(block_rows), columns.len.div_ceil(block_columns));
    let blocks = row_blocks * column_blocks;
    // Threads divide the longer side of a transpose, as the steps before and after it divide an image's pixels.
    let by_columns = transposed && columns.len > rows.len;

    let copy_plane = plane_function(element_size);
    let level = simd::level();
    let grain = machine::grain_of_bytes(block_rows * block_columns * element_size);
    pool::for_each_range(outer.positions() * blocks, grain, |range| {
        let mut plane = range.start / blocks;
        outer.visit(plane..range.end.div_ceil(blocks), |start| {
            for block in range.start.saturating_sub(plane * blocks)..blocks.min(range.end - plane * blocks) {
                let (row, column) = if by_columns {
                    (block % row_blocks, block / row_blocks)
                } else {
                    (block / column_blocks, block % column_blocks)
                };
                let (row, column) = (row * block_rows, column * block_columns);
                let mut at = start;
                rows.advance(&mut at, row as isize);
                columns.advance(&mut at, column as isize);
                let rows = Axis { len: block_rows.min(rows.len - row), ..rows };
                let columns = Axis { len: block_columns.min(columns.len - column), ..columns };
                let [from, to] = at.map(|at| at * element_size as isize);
                // SAFETY: the block is a part of both views, the target is ours, and blocks do not overlap.
                unsafe {
                    copy_plane(level, source.start().offset(from), target.start().cast_mut().offset(to), rows, columns)
                };
            }
            plane += 1;
        });
    });
}

/// Copies each part to its position along `axis` of `target`. A task takes the same share of every part, so it writes
/// whole rows.
pub fn join(parts: &[(usize, StridedView<'_>)], axis: usize, target: StridedViewMut<'_>) {
    let (target, level) = (target.view(), simd::level());
    let (whole, size, to) = (target.shape(), target.element_size(), target.strides(target.shape().len()));
    let (mut walks, mut bytes, mut end) = (SmallVec::<[_; 4]>::new(), 0, 0);
    for (start, part) in parts.iter().filter(|(_, part)| !part.shape().contains(&0)) {
        let (shape, from, mut walk) = (part.shape(), part.strides(whole.len()), Walk::default());
        let fits = |at: usize| if at == axis { start + shape[at] <= whole[at] } else { shape[at] == whole[at] };
        assert!((0..whole.len()).all(fits) && part.element_size() == size && *start >= end);
        (0..whole.len()).for_each(|at| walk.push(Axis { len: shape[at], strides: [from[at], to[at]] }));
        (bytes, end) = (bytes + walk.positions() * size, start + shape[axis]);
        walks.push((walk, part, *start as isize * to[axis]));
    }
    let tasks = bytes.div_ceil(machine::grain_of_bytes(1));
    pool::for_each_range(tasks, 1, |own| {
        for (task, (walk, part, offset)) in own.flat_map(|task| walks.iter().map(move |walk| (task, walk))) {
            let (mut walk, mut at, mut single) = (walk.clone(), [0, *offset], Axis { len: 1, strides: [0; 2] });
            let outer = walk.axes.first_mut().unwrap_or(&mut single);
            let [first, end] = [task, task + 1].map(|task| (outer.len as u128 * task as u128 / tasks as u128) as usize);
            outer.advance(&mut at, first as isize);
            outer.len = end - first;
            let [from, to] = [(part.start(), at[FROM]), (target.start(), at[TO])]
                .map(|(start, at)| start.wrapping_offset(at * size as isize));
            if first < end {
                // SAFETY: the parts fit the target without overlapping, and tasks take different rows of each.
                unsafe { copy_walk(level, size, walk, from, to.cast_mut()) };
            }
        }
    });
}

/// Copies one buffer to another of the same length.
pub fn copy_all(source: &[u8], target: &mut [u8]) {
    assert_eq!(source.len(), target.len());
    pool::for_each_rows(target, simd::CACHE_LINE, machine::grain_of_bytes(simd::CACHE_LINE), |lines, part| {
        part.copy_from_slice(&source[lines.start * simd::CACHE_LINE..][..part.len()]);
    });
}

/// Copies the elements of `walk`, whose strides are the source's and then the target's, on the calling thread.
///
/// # Safety
/// They must be readable at `from` and writable at `to`, and the two must not overlap.
pub unsafe fn copy_walk(level: Level, element_size: usize, mut walk: Walk<2>, from: *const u8, to: *mut u8) {
    let (columns, rows, copy_plane) = (walk.pop(), walk.pop(), plane_function(element_size));
    walk.visit(0..walk.positions(), |at| {
        let [from_at, to_at] = at.map(|offset| offset * element_size as isize);
        // SAFETY: the walk's positions and the plane at each make up exactly its elements.
        unsafe { copy_plane(level, from.offset(from_at), to.offset(to_at), rows, columns) };
    });
}

type PlaneFunction = unsafe fn(Level, *const u8, *mut u8, Axis<2>, Axis<2>);

fn plane_function(element_size: usize) -> PlaneFunction {
    match element_size {
        1 => copy_plane_of_bytes,
        2 => copy_narrow_plane::<u16>,
        4 => copy_plane_of_words,
        8 => copy_wide_plane,
        16 => copy_plane::<u128>,
        _ => panic!("no element type has {element_size} bytes"),
    }
}

/// # Safety
/// The plane must be readable at `from` and writable at `to`, and the two must not overlap.
#[inline(always)]
unsafe fn copy_plane<T: Copy>(_: Level, from: *const u8, to: *mut u8, mut rows: Axis<2>, mut columns: Axis<2>) {
    // A loop of a few turns costs more than the scattered accesses along the other axis.
    if columns.len <= if columns.strides[FROM] == 1 { 4 } else { 8 } && rows.len > columns.len {
        std::mem::swap(&mut rows, &mut columns);
    }
    for row in 0..rows.len as isize {
        // SAFETY: `row` and `column` stay within the plane, whichever way round its axes are.
        unsafe {
            let from = from.cast::<T>().offset(row * rows.strides[FROM]);
            let to = to.cast::<T>().offset(row * rows.strides[TO]);
            let each = |from_stride: isize, to_stride: isize| {
                for column in 0..columns.len as isize {
                    to.offset(column * to_stride).write_unaligned(from.offset(column * from_stride).read_unaligned());
                }
            };
            match columns.strides {
                [1, 1] => std::ptr::copy_nonoverlapping(from.cast::<u8>(), to.cast(), columns.len * size_of::<T>()),
                [0, 1] => {
                    let element = from.read_unaligned();
                    (0..columns.len).for_each(|column| to.add(column).write_unaligned(element));
                }
                [2, 1] => each(2, 1),
                [from_stride, to_stride] => each(from_stride, to_stride),
            }
        }
    }
}

/// [`copy_plane`] for bytes, which are most often transposed as the three planes of a picture.
unsafe fn copy_plane_of_bytes(level: Level, from: *const u8, to: *mut u8, rows: Axis<2>, columns: Axis<2>) {
    // SAFETY: three planes of `rows.len` bytes, interleaved, are the plane with these strides.
    unsafe {
        match (rows.strides, columns.len, columns.strides) {
            ([1, 3], 3, [stride, 1]) if stride > 0 => {
                simd::dispatch!(level, |_isa| interleave::<_, 3>(from, stride as usize, to, rows.len));
            }
            _ => copy_narrow_plane::<u8>(level, from, to, rows, columns),
        }
    }
}

/// [`copy_plane`] for elements of one or two bytes. A transpose packs them into words, and transposes those.
unsafe fn copy_narrow_plane<T: Copy>(level: Level, from: *const u8, to: *mut u8, rows: Axis<2>, columns: Axis<2>) {
    let is_transpose = rows.strides[FROM] == 1 && columns.strides[TO] == 1 && columns.strides[FROM] > 1;
    // SAFETY: the strips lie within the plane. The last one overlaps the one before, and writes the same elements.
    unsafe {
        if !is_transpose || rows.len.min(columns.len) < MAX_LANES {
            return copy_plane::<T>(level, from, to, rows, columns);
        }
        let (strides, lanes) = ([columns.strides[FROM], rows.strides[TO]], level.lanes());
        simd::dispatch!(level, |isa| for row in (0..rows.len).step_by(lanes) {
            let row = row.min(rows.len - lanes);
            let (from, to) = (from.cast::<T>().add(row), to.cast::<T>().offset(row as isize * strides[TO]));
            transpose_narrow_strip(isa, from, to, strides, columns.len);
        });
    }
}

/// Turns `len` lines of one vector's count of elements into that many lines of `len`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds keep the square in registers")]
unsafe fn transpose_narrow_strip<I: Isa, T>(isa: I, from: *const T, to: *mut T, strides: [isize; 2], len: usize) {
    let per_word = size_of::<f32>() / size_of::<T>();
    for first in (0..len).step_by(per_word * I::LANES) {
        let first = first.min(len.saturating_sub(per_word * I::LANES));
        let (count, mut square) = ((len - first).min(per_word * I::LANES), [isa.zero(); MAX_LANES]);
        // SAFETY: lines beyond `len` repeat the last one, and only `count` elements of each result are written.
        unsafe {
            for word in 0..I::LANES {
                let mut words = isa.splat_i32(0);
                for part in 0..per_word {
                    let line = from.offset((first + word * per_word + part).min(len - 1) as isize * strides[FROM]);
                    let mut halves = [0u16; MAX_LANES];
                    line.cast::<u8>().copy_to_nonoverlapping(halves.as_mut_ptr().cast(), I::LANES * size_of::<T>());
                    let wide =
                        if per_word == 2 { isa.load_u16(&halves) } else { isa.load_u8(bytemuck::cast_slice(&halves)) };
                    words = isa.or(words, isa.shift_left(wide, (8 * part * size_of::<T>()) as u32));
                }
                square[word] = isa.with_bits(words);
            }
            isa.transpose(&mut square);
            for line in 0..I::LANES {
                let to = to.offset(line as isize * strides[TO]).add(first);
                if count == per_word * I::LANES {
                    isa.write(to.cast(), square[line]);
                } else {
                    let mut words = [0.0; MAX_LANES];
                    isa.store(&mut words, square[line]);
                    to.cast::<u8>().copy_from_nonoverlapping(words.as_ptr().cast(), count * size_of::<T>());
                }
            }
        }
    }
}

/// [`copy_plane`] for eight-byte elements. A transpose moves squares whose sides are cache lines.
unsafe fn copy_wide_plane(level: Level, from: *const u8, to: *mut u8, rows: Axis<2>, columns: Axis<2>) {
    const SIDE: usize = simd::CACHE_LINE / size_of::<u64>();
    let is_transpose = rows.strides[FROM] == 1 && columns.strides[TO] == 1 && columns.strides[FROM] > 1;
    let starts = |len: usize| (0..len).step_by(SIDE).map(move |start| start.min(len - SIDE) as isize);
    // SAFETY: the squares lie within the plane. The last ones overlap those before, and write the same elements.
    unsafe {
        if !is_transpose || rows.len.min(columns.len) < SIDE {
            return copy_plane::<u64>(level, from, to, rows, columns);
        }
        for row in starts(rows.len) {
            for column in starts(columns.len) {
                let from = from.cast::<u64>().offset(column * columns.strides[FROM] + row);
                let to = to.cast::<u64>().offset(row * rows.strides[TO] + column);
                for y in 0..SIDE as isize {
                    for x in 0..SIDE as isize {
                        let element = from.offset(x * columns.strides[FROM] + y).read_unaligned();
                        to.offset(y * rows.strides[TO] + x).write_unaligned(element);
                    }
                }
            }
        }
    }
}

/// [`copy_plane`] for four-byte elements, which can be transposed in vector registers.
unsafe fn copy_plane_of_words(level: Level, from: *const u8, to: *mut u8, rows: Axis<2>, columns: Axis<2>) {
    // SAFETY: the transpose moves the same plane, whose strides have been found positive.
    unsafe {
        if rows.strides[FROM] != 1 || columns.strides[TO] != 1 || columns.strides[FROM] <= 1 {
            return simd::dispatch!(level, |_isa| copy_plane::<u32>(level, from, to, rows, columns));
        }
        let (from_stride, to_stride) = (columns.strides[FROM] as usize, rows.strides[TO] as usize);
        transpose(level, from.cast(), from_stride, to.cast(), to_stride, columns.len, rows.len);
    }
}

/// Writes the transpose of a `rows` x `columns` matrix, on the calling thread. It moves bits and computes nothing.
///
/// # Safety
/// The matrix must be readable at `from` and its transpose writable at `to`, and the two must not overlap.
pub unsafe fn transpose(
    level: Level,
    from: *const f32,
    from_stride: usize,
    to: *mut f32,
    to_stride: usize,
    rows: usize,
    columns: usize,
) {
    // SAFETY: each arm moves exactly the matrix: its guard fixes the size and stride that it assumes.
    simd::dispatch!(level, |isa| unsafe {
        match (rows, columns) {
            (2, _) if to_stride == 2 => interleave::<_, 2>(from, from_stride, to, columns),
            (3, _) if to_stride == 3 => interleave::<_, 3>(from, from_stride, to, columns),
            (_, 2) if from_stride == 2 => separate::<2>(from, to, to_stride, rows),
            (_, 3) if from_stride == 3 => separate::<3>(from, to, to_stride, rows),
            _ => transpose_squares(isa, from, to, [from_stride, to_stride], [rows, columns]),
        }
    })
}

/// Turns `N` planes into pixels of `N` channels; the compiler finds the shuffles.
#[inline(always)]
unsafe fn interleave<T, const N: usize>(from: *const T, from_stride: usize, to: *mut T, len: usize) {
    for at in 0..len {
        for plane in 0..N {
            // SAFETY: `plane` and `at` are a row and a column of the matrix that `transpose` was given.
            unsafe { to.add(at * N + plane).write_unaligned(from.add(plane * from_stride + at).read_unaligned()) };
        }
    }
}

/// The inverse of [`interleave`].
#[inline(always)]
unsafe fn separate<const N: usize>(from: *const f32, to: *mut f32, to_stride: usize, len: usize) {
    for at in 0..len {
        for plane in 0..N {
            // SAFETY: `at` and `plane` are a row and a column of the matrix that `transpose` was given.
            unsafe { to.add(plane * to_stride + at).write_unaligned(from.add(at * N + plane).read_unaligned()) };
        }
    }
}

/// The strides are the source's and then the target's.
#[inline(always)]
unsafe fn transpose_squares<I: Isa>(isa: I, from: *const f32, to: *mut f32, strides: [usize; 2], size: [usize; 2]) {
    for column in (0..size[1]).step_by(I::LANES) {
        for row in (0..size[0]).step_by(I::LANES) {
            // SAFETY: the square is cut to the part that lies within the matrix.
            unsafe {
                let (from, to) = (from.add(row * strides[FROM] + column), to.add(column * strides[TO] + row));
                match [size[0] - row, size[1] - column].map(|left| left.min(I::LANES)) {
                    part if part == [I::LANES; 2] => transpose_square(isa, from, to, strides, [I::LANES; 2]),
                    part => transpose_square(isa, from, to, strides, part),
                }
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds keep the square in registers")]
unsafe fn transpose_square<I: Isa>(isa: I, from: *const f32, to: *mut f32, strides: [usize; 2], size: [usize; 2]) {
    let (mut square, [height, width]) = ([isa.zero(); MAX_LANES], size);
    // SAFETY: rows beyond `height` repeat the last one, and only `width` columns are touched.
    unsafe {
        for row in 0..I::LANES {
            square[row] = lanes::read(isa, from.add(row.min(height - 1) * strides[FROM]), width);
        }
        isa.transpose(&mut square);
        for column in 0..I::LANES {
            if column < width {
                lanes::write(isa, to.add(column * strides[TO]), height, square[column]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::strided::Spacing;
    use crate::kernels::testing::{coordinates, sweep};
    use crate::kernels::walk::contiguous_strides;

    #[test]
    fn narrow_and_wide_elements_are_transposed() {
        sweep(60, |random| {
            let (size, shape) = (random.pick(&[1, 2, 8]), [random.size(6, 150), random.size(6, 150)]);
            let source: Vec<u8> = (0..shape[0] * shape[1] * size).map(|_| random.size(0, 255) as u8).collect();
            let mut found = vec![0; source.len()];
            let from = Spacing { element_size: size, shape: &shape, offset: 0, strides: Some(&[1, shape[0] as isize]) };
            copy(StridedView::new(&source, from), StridedViewMut::dense(&mut found, size, &shape));
            let expected = coordinates(&shape).map(|at| &source[(at[1] * shape[0] + at[0]) * size..][..size]);
            assert!(found.chunks(size).eq(expected), "{shape:?} of {size} bytes");
        });
    }

    #[test]
    fn permuted_stepped_and_broadcast_copies_match_a_plain_loop() {
        sweep(120, |random| {
            let rank = random.size(0, 4);
            let longest = [1, 40_000, 150, 20, 8][rank];
            let shape: Vec<usize> =
                (0..rank).map(|_| if random.flag() { random.size(1, 4) } else { random.size(1, longest) }).collect();
            let mut order: Vec<usize> = (0..rank).collect();
            (1..rank).for_each(|axis| order.swap(axis, random.size(0, axis)));
            let (mut strides, mut offset, mut len) = (vec![0; rank], 0, 1);
            for axis in order {
                strides[axis] = len as isize * random.pick(&[1, 1, 1, 1, 1, 2, 0, -1]);
                offset += (shape[axis] - 1) * (-strides[axis]).max(0) as usize;
                len = len.max(shape[axis] * strides[axis].unsigned_abs());
            }
            let size = random.pick(&[1, 2, 4, 4, 4, 8, 16]);
            let source = bytemuck::cast_slice(&random.floats(len * size / 4 + 1, 1.0)).to_vec();
            let padded: Vec<usize> = shape.iter().map(|len| len + random.pick(&[0, 0, 1])).collect();
            let to_strides = contiguous_strides(&padded);
            let mut found = vec![7; (padded.iter().product::<usize>() + 40) * size];
            let mut expected = found.clone();
            for index in coordinates(&shape) {
                let at = |strides: &[isize]| index.iter().zip(strides).map(|(&i, s)| i as isize * s).sum::<isize>();
                let (from, to) = ((offset as isize + at(&strides)) as usize, 20 + at(&to_strides) as usize);
                expected[to * size..][..size].copy_from_slice(&source[from * size..][..size]);
            }
            let from = Spacing { element_size: size, shape: &shape, offset: offset as isize, strides: Some(&strides) };
            let to = Spacing { offset: 20, strides: Some(&to_strides), ..from };
            // SAFETY: the buffer is this test's own, and padding keeps the target's elements distinct.
            copy(StridedView::new(&source, from), unsafe { StridedViewMut::within(&mut found[..], to) });
            assert!(found == expected, "{shape:?} of {size} bytes from {strides:?} to {to_strides:?}");
        });
    }
}
