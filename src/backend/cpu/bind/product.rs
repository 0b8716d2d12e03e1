//! Matrix products with float weights. A pointwise convolution is one too.

use std::ops::Range;
use std::sync::Arc;

use super::epilogue::{self, PostOps};
use crate::backend::cpu::kernel::{Binding, Call, Kernel, Site, as_matrix};
use crate::error::Result;
use crate::ir::ops::{Product, ProductForm, Prologue, WeightFormat};
use crate::kernels::conv::{ChangedPixels, PixelChange};
use crate::kernels::gemm::{self, Extent, PackedMatrices, Unpacked, Usage};
use crate::kernels::integer::RoundedWeights;
use crate::kernels::product::{Destination, FloatType, Matrix, Microkernel, OutType, Workload};
use crate::plan::{Access, Side};
use crate::simd;
use crate::tensor::{DType, Dim};

pub(super) const BINDINGS: &[Binding] = &[
    Binding::new(|site| accepts(site, is_plain), plain).with(all_rows),
    Binding::new(|site| accepts(site, is_worth_rounding), rounded).with(all_rows),
];

/// The right side of a product: a stack of matrices.
#[derive(Clone, Copy)]
pub(super) struct RightSide<'a> {
    pub stack: &'a [usize],
    pub depth: usize,
    pub columns: usize,
    pub transposed: bool,
}

impl<'a> RightSide<'a> {
    #[inline]
    pub fn of(form: &ProductForm, shape: &'a [usize]) -> Self {
        let ProductForm::MatMul(op) = form else {
            return Self { stack: &[], depth: shape[1], columns: shape[0], transposed: true };
        };
        let (stack, &[outer, inner]) = shape.split_last_chunk().expect("the type rule asks for matrices");
        let (depth, columns) = if op.transpose_b { (inner, outer) } else { (outer, inner) };
        Self { stack, depth, columns, transposed: op.transpose_b }
    }

    /// Fills the panel of `columns` from one matrix of 16-bit floats.
    fn widen_panel(&self, given: FloatType, bytes: &[u8], columns: Range<usize>, panel: &mut [f32]) {
        let [row_stride, stride] = if self.transposed { [1, self.depth] } else { [self.columns, 1] };
        for (row, line) in panel.chunks_exact_mut(panel.len() / self.depth).enumerate() {
            let (weights, padding) = line.split_at_mut(columns.len());
            let places = columns.clone().map(|column| row * row_stride + column * stride);
            weights.iter_mut().zip(places).for_each(|(weight, at)| *weight = given.get(bytes, at));
            padding.fill(0.0);
        }
    }

    fn matrix<'b>(&self, bytes: &'b [u8], index: usize) -> Unpacked<'b> {
        let (Self { depth, columns, .. }, len) = (*self, self.depth * self.columns * size_of::<f32>());
        let bytes = &bytes[index * len..][..len];
        if self.transposed {
            Unpacked::transposed(bytes, depth, columns, depth)
        } else {
            Unpacked::row_major(bytes, depth, columns, columns)
        }
    }
}

/// For a kernel that needs a dense image.
pub(super) fn result_rows(site: &Site<'_>, side: Side) -> Access {
    let (op, _) = site.accepted_product();
    epilogue::access(site, side, op.epilogue.with_inputs(op.first_step_input()))
}

pub(super) fn all_rows(site: &Site<'_>, side: Side) -> Access {
    if side == Side::Input(0) { site.rows(side) } else { result_rows(site, side) }
}

fn accepts(site: &Site<'_>, format: fn(&Site<'_>, &Product) -> bool) -> bool {
    site.product().is_some_and(|op| {
        site.dtype(0) == DType::F32 && (op.form.window().is_none() || op.form.is_pointwise()) && format(site, &op)
    })
}

fn is_plain(site: &Site<'_>, op: &Product) -> bool {
    let reads_any = op.format == WeightFormat::Plain && op.prologue.is_none();
    reads_any
        || matches!(op.format, WeightFormat::Plain | WeightFormat::Half) && site.constant(Product::WEIGHTS).is_some()
}

/// Packs the weights of `op` if they are constant. `rows` is how many one call is likely to get.
pub(super) fn pack_floats(site: &Site<'_>, op: &Product, rows: Option<usize>) -> Result<Option<Arc<PackedMatrices>>> {
    /// Float32 weights are kept in 16 bits, if those hold them, only where reading them takes most of the time: in a model
    /// that is too large for the caches, and for few rows.
    const LEAST_MODEL_BYTES: usize = 64 << 20;
    const MOST_ROWS: usize = 32;
    let weights = site.node.inputs[Product::WEIGHTS];
    let is_table = site.tables.contains(&weights);
    let is_transposed = op.form.channel_axis(2) == Some(0);
    site.pack(Product::WEIGHTS, (is_transposed, is_table), |weights| {
        let (right @ RightSide { depth, columns, .. }, level) =
            (RightSide::of(&op.form, weights.shape()), simd::level());
        let (matrices, bytes) = (right.stack.iter().product::<usize>(), weights.bytes());
        let given = FloatType::of(weights.dtype()).expect("the binding accepted floats");
        let is_streamed = site.weight_bytes >= LEAST_MODEL_BYTES && rows.is_none_or(|rows| rows <= MOST_ROWS);
        let is_large = matrices == 1 && depth.min(columns) >= 64 && op.form.window().is_none();
        let stored = if is_streamed && is_large { given.narrowest_for(bytes) } else { given };
        // Paired steps would scale a float32 table, and one row has none.
        let rows = if is_table && stored == FloatType::F32 { Some(1) } else { rows };
        let usage = Usage::often(rows.map(|rows| rows / matrices.max(1)), site.order());
        let extent = Extent { matrices, depth, columns, usage };
        let fill = |index, own: Range<usize>, panel: &mut [f32]| match given {
            FloatType::F32 => right.matrix(bytes, index).fill_panel(level, own, panel),
            _ => right.widen_panel(given, bytes, own, panel),
        };
        match stored {
            FloatType::F32 => PackedMatrices::filled_by(extent, &fill),
            _ => PackedMatrices::narrow(extent, stored, &fill),
        }
    })
}

fn plain(site: &Site<'_>) -> Result<Kernel> {
    let ((op, steps), order) = (site.accepted_product(), site.order());
    let packed = pack_floats(site, &op, site.at_once(&site.output_dims().iter().rev().skip(1).product()))?;
    let is_stack = op.form.window().is_none() && !site.dims(Product::WEIGHTS).iter().rev().skip(2).all(Dim::is_one);
    let algorithm = op.form.window().filter(|_| op.prologue.is_none()).map(|_| "direct");
    if let Some(packed) = packed.clone().filter(|_| !is_stack) {
        return Ok(Kernel::new(move |mut call| {
            let left = call.matrix(0, left_size(&call));
            call.algorithm.set(algorithm);
            let Some(prologue) = op.prologue else {
                steps.write(&mut call, |out| gemm::multiply(left, packed.panels(0), out));
                return Ok(());
            };
            let first = op.prologue_input();
            let change = match prologue {
                Prologue::Gates => PixelChange::Gates(call.matrix(first, [call.inputs[0].shape()[0], packed.depth()])),
                Prologue::Preactivation => {
                    PixelChange::Preactivation([0, 1].map(|at| call.inputs[first + at].as_slice()))
                }
            };
            let pixels = ChangedPixels { level: simd::level(), input: left, change };
            steps.write(&mut call, |out| gemm::multiply_gathered(&pixels, packed.panels(0), out));
            Ok(())
        }));
    }
    Ok(Kernel::new(move |mut call| {
        let (weights, left) = (&call.inputs[Product::WEIGHTS], call.matrix(0, left_size(&call)));
        let right = RightSide::of(&op.form, weights.shape());
        let multiply = |left: Matrix<'_>, index: usize, out: Destination<'_>| match &packed {
            Some(packed) => gemm::multiply(left, packed.panels(index), out),
            None => gemm::multiply_unpacked(left, right.matrix(weights.bytes(), index), out, order),
        };
        if right.stack.iter().any(|&size| size != 1) {
            let (stacks, kernel) = (Stacks::of(&call, right), Microkernel::fastest(size_of::<f32>()));
            let one = |index, rows: Range<usize>, out: Destination<'_>| {
                let [first, matrix] = stacks.operands_of(index);
                multiply(left.rows(first + rows.start..first + rows.end), matrix, out);
            };
            let workload = Workload::of(kernel, stacks.rows, right.depth, right.columns);
            steps.write(&mut call, |out| workload.run_stack(out, one));
            return Ok(());
        }
        call.algorithm.set(algorithm);
        steps.write(&mut call, |out| multiply(left, 0, out));
        Ok(())
    }))
}

#[inline]
pub(super) fn left_size(call: &Call<'_, '_>) -> [usize; 2] {
    as_matrix(call.inputs[0].shape())
}

/// The leading axes of a matrix product's two operands and of its result.
pub(super) struct Stacks<'a> {
    shapes: [&'a [usize]; 3],
    /// Of one matrix.
    pub rows: usize,
}

impl<'a> Stacks<'a> {
    pub fn of<'memory: 'a>(call: &Call<'a, 'memory>, right: RightSide<'a>) -> Self {
        let [left, result] =
            [call.inputs[0].shape(), call.outputs[0].shape()].map(|shape| shape.split_at(shape.len() - 2));
        Self { shapes: [left.0, right.stack, result.0], rows: result.1[0] }
    }

    /// For a matrix of the result: the first row of its left side, and the index of its right side.
    pub fn operands_of(&self, index: usize) -> [usize; 2] {
        let [left, right] = [0, 1].map(|operand| {
            let (mut found, mut pitch, mut rest) = (0, 1, index);
            for (&size, &own) in self.shapes[2].iter().rev().zip(self.shapes[operand].iter().rev()) {
                found += if own == 1 { 0 } else { rest % size * pitch };
                (rest, pitch) = (rest / size, pitch * own);
            }
            found
        });
        [left * self.rows, right]
    }
}

fn is_worth_rounding(site: &Site<'_>, op: &Product) -> bool {
    // Below these, rounding the left side and scaling the sums cost more than the narrower product saves.
    const LEAST_DEPTH: usize = 64;
    const LEAST_COLUMNS: usize = 64;
    let [narrow, plain] =
        [size_of::<i16>(), size_of::<f32>()].map(|bytes| Microkernel::fastest(bytes).row_cycles(1, 1));
    let right = site.constant(Product::WEIGHTS).map(|weights| RightSide::of(&op.form, weights.shape()));
    let fits = |right: RightSide<'_>| {
        right.stack.is_empty()
            && (LEAST_DEPTH..=RoundedWeights::MAX_DEPTH).contains(&right.depth)
            && right.columns >= LEAST_COLUMNS
    };
    op.format == WeightFormat::Rounded && right.is_some_and(fits) && narrow < plain
}

fn rounded(site: &Site<'_>) -> Result<Kernel> {
    let (op, steps) = site.accepted_product();
    let packed = site.pack(Product::WEIGHTS, &op.form, |weights| {
        let RightSide { depth, columns, transposed, .. } = RightSide::of(&op.form, weights.shape());
        RoundedWeights::new(Microkernel::fastest(size_of::<i16>()), weights.bytes(), [depth, columns], transposed)
    })?;
    // Integers have no infinities.
    let Some(packed) = packed.filter(|packed| packed.is_some()) else { return plain(site) };
    Ok(Kernel::new(move |mut call| {
        let (left, size) = (call.matrix(0, left_size(&call)), call.output_size());
        let steps = steps.of(&call, size);
        packed.iter().for_each(|packed| packed.run(left, &steps, call.destination(size, OutType::Real)));
        Ok(())
    }))
}

impl Site<'_> {
    pub(super) fn product(&self) -> Option<Product> {
        Product::of(&*self.node.op)
    }

    /// For a `prepare` whose `accepts` has seen a product.
    pub(super) fn accepted_product(&self) -> (Product, PostOps) {
        let op = self.product().expect("the binding accepted a product");
        let steps = PostOps::new(&op.epilogue, op.first_step_input(), self.output_dtype());
        (op, steps)
    }
}

#[cfg(test)]
mod tests {
    use crate::backend::cpu::bind::testing::{Case, fused, random_tensor};
    use crate::ir::ops::{Conv, FusedStep, MatMul, Product, ProductForm, Prologue, Unary, Window};
    use crate::kernels::testing::sweep;
    use crate::tensor::DType;

    #[test]
    fn stacked_products_match_the_reference() {
        sweep(25, |random| {
            let (rows, depth, columns) = (random.size(1, 7), random.pick(&[0, 1, 5, 18]), random.pick(&[1, 3, 20]));
            let [left_stack, right_stack] = [(); 2].map(|()| random.pick(&[&[][..], &[1], &[3], &[2, 1], &[2, 3]]));
            let (mut case, transpose_b) = (Case::default(), random.flag());
            let left = case.random(random, DType::F32, &[left_stack, &[rows, depth]].concat(), 1.0);
            let matrix = if transpose_b { [columns, depth] } else { [depth, columns] };
            let right = case.operand(random, &[right_stack, &matrix].concat());
            let plain = case.b.apply(MatMul { transpose_b }, &[left, right]).unwrap();
            let product =
                case.with_any_steps(random, ProductForm::MatMul(MatMul { transpose_b }), [left, right], plain);
            case.check(&[plain, product], 1e-5);
        });
    }

    #[test]
    fn convolutions_with_a_prologue_match_the_reference() {
        sweep(6, |random| {
            let (mut case, [inputs, outputs]) = (Case::default(), [(); 2].map(|()| random.size(1, 40)));
            let (batch, height) = (random.size(1, 3), random.size(1, 5));
            let shapes = [[batch, height, 3, inputs], [batch, height, 3, outputs], [batch, 1, 1, inputs]];
            let [x, residual, gates] = shapes.map(|shape| case.random(random, DType::F32, &shape, 1.0));
            let weights = case.b.constant(random_tensor(random, DType::F32, &[outputs, inputs, 1, 1], 1.0));
            let form = ProductForm::Conv(Conv { window: Window::plain(&[1, 1]), groups: 1 });
            let plain = fused(form, &[FusedStep::Add, FusedStep::Activate(Unary::Relu)]);
            let with = |prologue| Product { prologue: Some(prologue), ..plain.clone() };
            let [scales, shifts] = [(); 2].map(|()| case.operand(random, &[inputs]));
            let results = [
                case.b.apply(with(Prologue::Gates), &[x, weights, gates, residual]),
                case.b.apply(with(Prologue::Preactivation), &[x, weights, scales, shifts, residual]),
            ];
            case.check(&results.map(Result::unwrap), 1e-5);
        });
    }
}
