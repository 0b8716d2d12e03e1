//! Rows of values with gaps between them.

use std::marker::PhantomData;
use std::ops::Range;

/// Rows that start `pitch` values apart. It borrows only the rows, so another value may be written in the gaps.
#[derive(Debug)]
pub struct Matrix<'a, T = f32> {
    start: *const T,
    rows: usize,
    columns: usize,
    pitch: usize,
    borrow: PhantomData<&'a [T]>,
}

impl<T> Copy for Matrix<'_, T> {}

impl<T> Clone for Matrix<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

// SAFETY: it stands for a shared slice for each row.
unsafe impl<T: Sync> Sync for Matrix<'_, T> {}

impl<'a, T> Matrix<'a, T> {
    #[inline]
    pub fn new(values: &'a [T], rows: usize, columns: usize, pitch: usize) -> Self {
        assert!(extent(rows, columns, pitch) <= values.len(), "a matrix is too short");
        // SAFETY: the rows lie within the slice.
        unsafe { Self::from_raw(values.as_ptr(), rows, columns, pitch) }
    }

    /// # Safety
    /// Each row must be readable and stay unchanged for `'a`.
    #[inline]
    pub unsafe fn from_raw(start: *const T, rows: usize, columns: usize, pitch: usize) -> Self {
        Self { start, rows, columns, pitch, borrow: PhantomData }
    }

    #[inline]
    pub fn size(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    #[inline]
    pub fn pitch(&self) -> usize {
        self.pitch
    }

    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> *const T {
        self.start.wrapping_add(row * self.pitch + column)
    }

    #[inline]
    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns, "a part lies outside its matrix");
        Self { start: self.at(rows.start, columns.start), rows: rows.len(), columns: columns.len(), ..*self }
    }

    #[inline]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        self.part(rows, 0..self.columns)
    }

    /// The first row and each that is a multiple of `step` further.
    #[inline]
    pub fn every(&self, step: usize) -> Self {
        Self { rows: self.rows.div_ceil(step), pitch: self.pitch.wrapping_mul(step), ..*self }
    }

    /// All values, unless there are gaps between the rows.
    #[inline]
    pub fn as_slice(&self) -> Option<&'a [T]> {
        match self.rows * self.columns {
            0 => Some(&[]),
            // SAFETY: the constructors vouch for each row, and these follow each other.
            len => (self.pitch == self.columns).then(|| unsafe { std::slice::from_raw_parts(self.start, len) }),
        }
    }

    #[inline]
    pub fn row(&self, row: usize) -> &'a [T] {
        assert!(row < self.rows);
        // SAFETY: the constructors vouch for each row.
        if self.columns == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.at(row, 0), self.columns) } }
    }
}

/// The number of values from the first of a strided matrix to its last.
#[inline]
pub fn extent(rows: usize, columns: usize, pitch: usize) -> usize {
    if rows == 0 || columns == 0 { 0 } else { (rows - 1).saturating_mul(pitch).saturating_add(columns) }
}
