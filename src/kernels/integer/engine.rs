//! The innermost loop, written once over each processor's dot-product instruction.
//!
//! A *step* multiplies 32 bits of each row, which are four bytes or two words, by as many weights of each column. No
//! engine saturates: those without a byte instruction that sums in 32 bits widen to words first.

use crate::simd::{self, Level};

/// The largest tile of any engine.
pub(super) const TILE_ROWS: usize = 6;
pub(super) const TILE_COLUMNS: usize = 64;
/// The bytes of a row that one step reads.
pub(super) const STEP_BYTES: usize = 4;

/// How an engine wants the left side's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operand {
    Unsigned,
    Signed,
    Word,
}

impl Operand {
    pub(super) fn bytes(self) -> usize {
        if self == Self::Word { 2 } else { 1 }
    }
}

/// One way to multiply that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Engine {
    pub name: &'static str,
    pub(super) operand: Operand,
    pub(super) weight_bytes: usize,
    pub(super) lanes: usize,
    /// The size of a whole tile.
    pub(super) rows: usize,
    pub(super) vectors: usize,
    pub(super) sum: unsafe fn(&Tiles<'_>),
}

impl Engine {
    /// The engines of this thread's instruction set, fastest first.
    fn all() -> Vec<Self> {
        let mut engines = match simd::level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => super::x86::avx512_engines(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => super::x86::avx2_engines(),
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => super::arm::engines(),
            _ => Vec::new(),
        };
        engines.extend([PortableBytes::ENGINE, PortableWords::ENGINE]);
        engines
    }

    /// The engines for weights of `weight_bytes` each, fastest first. There is always one for 1 and for 2.
    pub fn available(weight_bytes: usize) -> impl Iterator<Item = Self> {
        Self::all().into_iter().filter(move |engine| engine.weight_bytes == weight_bytes)
    }

    pub fn fastest(weight_bytes: usize) -> Self {
        Self::available(weight_bytes).next().expect("weights are bytes or words")
    }

    /// False for the engines in plain Rust, which are slower than float arithmetic.
    pub fn is_vectorized(&self) -> bool {
        ![PortableBytes::ENGINE.name, PortableWords::ENGINE.name].contains(&self.name)
    }

    /// Sums any number of rows, in tiles of even heights since one of a row or two runs far below the peak. Afterwards
    /// `tiles` goes on fetching where these have stopped.
    ///
    /// # Safety
    /// `tiles` must be valid for `rows`, with weights that were packed for this engine, and room for the sums.
    #[inline]
    pub(super) unsafe fn sum_rows<'a>(&self, tiles: &mut Tiles<'a>, rows: &'a [usize], sums: *mut i32) {
        let count = rows.len().div_ceil(self.rows).max(1);
        let (short, taller) = (rows.len() / count, rows.len() % count);
        let (first, rest) = rows.split_at(taller * (short + 1));
        for (rows, height, count, done) in [(first, short + 1, taller, 0), (rest, short, count - taller, first.len())] {
            if !rows.is_empty() {
                (tiles.rows, tiles.height, tiles.sums) = (rows, height, sums.wrapping_add(done * TILE_COLUMNS));
                // SAFETY: by the caller's promise, and only detection makes engines.
                unsafe { (self.sum)(tiles) };
                tiles.ahead = tiles.ahead.wrapping_add(count * tiles.runs.len() * tiles.steps * tiles.ahead_stride);
                tiles.results.lines =
                    tiles.results.lines.map(|line| line.wrapping_add(rows.len() * tiles.results.pitch));
            }
        }
    }

    /// The values of a row that one step multiplies.
    pub(super) fn step_len(&self) -> usize {
        STEP_BYTES / self.operand.bytes()
    }

    /// The weights that one step reads for one vector of sums, in bytes.
    pub(super) fn vector_bytes(&self) -> usize {
        self.lanes * self.step_len() * self.weight_bytes
    }
}

/// The work of one call of an engine: tiles of equal height, one below the other.
pub(super) struct Tiles<'a> {
    /// A row has `steps` steps at `left + row + run` for each of `runs`.
    pub left: *const u8,
    pub rows: &'a [usize],
    pub height: usize,
    pub runs: &'a [usize],
    pub steps: usize,
    /// `[run][step][vector][lane][value]`.
    pub weights: *const u8,
    pub vectors: usize,
    /// Weights that a later tile needs, and how far each step advances in fetching them.
    pub ahead: *const u8,
    pub ahead_stride: usize,
    pub results: Results,
    /// What each column's sums start from.
    pub initial: &'a [i32; TILE_COLUMNS],
    /// Rows of [`TILE_COLUMNS`].
    pub sums: *mut i32,
}

/// The lines that finishing a row will write and read. Tiles ask for them, so that they arrive in time.
#[derive(Clone, Copy)]
pub(super) struct Results {
    pub lines: [*const u8; 2],
    /// From one row to the next.
    pub pitch: usize,
}

impl Results {
    #[inline(always)]
    pub fn fetch_row(&mut self) {
        for line in &mut self.lines {
            simd::prefetch(*line);
            *line = line.wrapping_add(self.pitch);
        }
    }
}

/// The instructions of an engine. Each needs its processor, and readable memory at any alignment.
pub(super) trait Dot {
    const ENGINE: Engine;
    /// 32-bit lanes, which hold sums or operands.
    type Vector: Copy;

    unsafe fn weights(from: *const u8) -> Self::Vector;
    unsafe fn splat(step: i32) -> Self::Vector;
    unsafe fn accumulate(sums: Self::Vector, left: Self::Vector, weights: Self::Vector) -> Self::Vector;
}

/// Defines a [`Dot`] and its engine.
macro_rules! engine {
    (
        $name:ident $(with $features:literal)?: $vector:ty, $operand:ident x $weight_bytes:literal,
        $rows:literal rows of $vectors:literal,
        |$from:ident| $weights:expr, |$step:ident| $splat:expr, |$sums:ident, $left:ident, $right:ident| $dot:expr
    ) => {
        struct $name;

        #[allow(unused_unsafe, reason = "only some of the expressions need it")]
        impl Dot for $name {
            const ENGINE: Engine = Engine {
                name: stringify!($name),
                operand: Operand::$operand,
                weight_bytes: $weight_bytes,
                lanes: size_of::<$vector>() / size_of::<i32>(),
                rows: $rows,
                vectors: $vectors,
                sum: {
                    $(#[target_feature(enable = $features)])?
                    unsafe fn entry(tiles: &$crate::kernels::integer::engine::Tiles<'_>) {
                        // SAFETY: by the caller's promise.
                        unsafe { $crate::kernels::integer::engine::sum_any::<$name>(tiles) }
                    }
                    entry
                },
            };
            type Vector = $vector;

            #[inline(always)]
            unsafe fn weights($from: *const u8) -> $vector {
                // SAFETY: by the caller's promise.
                unsafe { $weights }
            }
            #[inline(always)]
            unsafe fn splat($step: i32) -> $vector {
                // SAFETY: by the caller's promise.
                unsafe { $splat }
            }
            #[inline(always)]
            unsafe fn accumulate($sums: $vector, $left: $vector, $right: $vector) -> $vector {
                // SAFETY: by the caller's promise.
                unsafe { $dot }
            }
        }
    };
}
pub(super) use engine;

/// # Safety
/// The processor must have the engine, the tile must be no larger than the engine's, and its memory must be valid.
#[inline(always)]
pub(super) unsafe fn sum_any<D: Dot>(tiles: &Tiles<'_>) {
    macro_rules! shapes {
        ($($rows:literal)*) => { $(shapes!($rows x 4 3 2 1);)* };
        ($rows:literal x $($vectors:literal)*) => {$(
            if const { $rows <= D::ENGINE.rows && $vectors <= D::ENGINE.vectors } {
                if (tiles.height, tiles.vectors) == ($rows, $vectors) {
                    // SAFETY: by the caller's promise.
                    return unsafe { sum::<D, $rows, $vectors>(tiles) };
                }
            }
        )*};
    }
    shapes!(6 5 4 3 2 1);
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the arrays in registers")]
unsafe fn sum<D: Dot, const ROWS: usize, const VECTORS: usize>(tiles: &Tiles<'_>) {
    let (vector_bytes, initial) = (D::ENGINE.vector_bytes(), tiles.initial.as_ptr().cast::<D::Vector>());
    let (mut ahead, mut results, mut out) = (tiles.ahead, tiles.results, tiles.sums);
    for starts in tiles.rows.as_chunks::<ROWS>().0 {
        let (mut weights, mut rows) = (tiles.weights, [tiles.left; ROWS]);
        // SAFETY: by the caller's promise.
        unsafe {
            let mut sums = [[D::splat(0); VECTORS]; ROWS];
            for row in 0..ROWS {
                rows[row] = tiles.left.add(starts[row]);
                results.fetch_row();
                for vector in 0..VECTORS {
                    sums[row][vector] = initial.add(vector).read_unaligned();
                }
            }
            for &run in tiles.runs {
                let (mut at, end) = (run, run + tiles.steps * STEP_BYTES);
                while at != end {
                    let mut right = [D::splat(0); VECTORS];
                    for vector in 0..VECTORS {
                        right[vector] = D::weights(weights.add(vector * vector_bytes));
                    }
                    simd::prefetch_l2(ahead);
                    for row in 0..ROWS {
                        let left = D::splat(rows[row].add(at).cast::<i32>().read_unaligned());
                        for vector in 0..VECTORS {
                            sums[row][vector] = D::accumulate(sums[row][vector], left, right[vector]);
                        }
                    }
                    (weights, ahead) = (weights.add(VECTORS * vector_bytes), ahead.wrapping_add(tiles.ahead_stride));
                    at += STEP_BYTES;
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    out.cast::<D::Vector>().add(vector).write_unaligned(sums[row][vector]);
                }
                out = out.wrapping_add(TILE_COLUMNS);
            }
        }
    }
}

#[inline]
fn add_pairs(mut sums: [i32; 4], left: [i32; 4], right: [i32; 4]) -> [i32; 4] {
    let [left, right]: [[i16; 8]; 2] = bytemuck::cast([left, right]);
    let product = |at: usize| i32::from(left[at]) * i32::from(right[at]);
    for (lane, sum) in sums.iter_mut().enumerate() {
        *sum = sum.wrapping_add(product(2 * lane).wrapping_add(product(2 * lane + 1)));
    }
    sums
}

engine!(
    PortableBytes: [i32; 4], Word x 1, 3 rows of 2,
    |from| bytemuck::cast(from.cast::<[i8; 8]>().read().map(i16::from)),
    |step| [step; 4],
    |sums, left, right| add_pairs(sums, left, right)
);
engine!(
    PortableWords: [i32; 4], Word x 2, 3 rows of 2,
    |from| from.cast::<[i32; 4]>().read_unaligned(),
    |step| [step; 4],
    |sums, left, right| add_pairs(sums, left, right)
);
