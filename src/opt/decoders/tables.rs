//! Finds embedding tables that are also the weights of a product, as a language model's often is of its last one.
//!
//! It goes by contents, since exporters and ONNX Runtime's optimizer leave reshaped or transposed copies.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::Result;
use crate::ir::ops::{Epilogue, Gather, Product, ProductForm, Projection, TiedRows, WeightFormat};
use crate::ir::{Copier, Graph, Node};
use crate::opt::rewriter::with_regions_mapped;
use crate::pool;
use crate::tensor::{DType, Tensor};

/// A smaller table is not worth the slower lookups.
const LEAST_BYTES: usize = if cfg!(test) { 1 } else { 1 << 20 };
const LEAST_ROWS: usize = 64;
/// Keeps the pass linear.
const MAX_CANDIDATES: usize = 4;

pub(super) fn table_of<'a>(graph: &'a Graph, node: &Node) -> Option<&'a Tensor> {
    node.op::<Gather>().filter(|op| op.axis == 0 && matches!(graph.dtype(node.inputs[1]), DType::I64 | DType::I32))?;
    let table = graph.as_constant(node.inputs[0]).filter(|table| table.bytes().len() >= LEAST_BYTES)?;
    matches!(*table.shape(), [rows, _] if rows >= LEAST_ROWS).then_some(table)
}

/// A product with one constant matrix, without its epilogue.
fn bare_product(graph: &Graph, node: &Node) -> Option<Product> {
    let op = Projection::of(&*node.op).map(|op| op.product).or_else(|| Product::of(&*node.op));
    let op = op.filter(|op| matches!(op.form, ProductForm::MatMul(_)) && op.prologue.is_none())?;
    let is_float = matches!(op.format, WeightFormat::Plain | WeightFormat::Half | WeightFormat::Blocks(_));
    let is_constant = node.inputs[1..op.prologue_input()].iter().all(|&input| graph.as_constant(input).is_some());
    (is_float && is_constant && graph.dtype(node.inputs[0]) == DType::F32 && graph.rank(node.inputs[1]) == 2)
        .then(|| Product { epilogue: Epilogue::default(), ..op })
}

/// Whether `weights` hold the elements of `table`, or of its transpose.
fn are_table(weights: &Tensor, table: &Tensor, transposed: bool) -> bool {
    const ROWS_PER_TASK: usize = 16;
    let (&[rows, width], size) = (table.shape(), table.dtype().size()) else { return false };
    if weights.dtype() != table.dtype() || weights.shape() != if transposed { [width, rows] } else { [rows, width] } {
        return false;
    }
    let (own, other, differs) = (table.bytes(), weights.bytes(), AtomicBool::new(false));
    if !transposed {
        differs.store(own.as_ptr() != other.as_ptr() && own != other, Ordering::Relaxed);
    } else {
        pool::for_each_range(rows, ROWS_PER_TASK, |part| {
            let is_equal = |row: usize, at: usize| {
                own[(row * width + at) * size..][..size].iter().eq(&other[(at * rows + row) * size..][..size])
            };
            let mut live = part.take_while(|_| !differs.load(Ordering::Relaxed));
            differs.fetch_or(!live.all(|row| (0..width).all(|at| is_equal(row, at))), Ordering::Relaxed);
        });
    }
    [weights, table].into_iter().for_each(Tensor::release_pages);
    !differs.into_inner()
}

pub(super) fn tie(graph: &Graph) -> Result<Graph> {
    let mut products = Vec::from_iter(graph.nodes().iter().filter_map(|node| Some((node, bare_product(graph, node)?))));
    products
        .sort_by_key(|(node, _)| std::cmp::Reverse(graph.dims(node.output()).last().and_then(|size| size.as_usize())));
    products.truncate(MAX_CANDIDATES);
    let mut copier = Copier::new(graph);
    for node in graph.nodes() {
        let inputs = copier.enter(node);
        let tied = table_of(graph, node).and_then(|table| {
            products.iter().find_map(|(user, product)| {
                let (weights, transposed) =
                    (&user.inputs[1..product.prologue_input()], product.form.channel_axis(2) == Some(1));
                let is_table = |&own| graph.as_constant(own).is_some_and(|own| are_table(own, table, transposed));
                let table = 1 + weights.iter().take(2).position(is_table)?;
                Some((TiedRows { product: product.clone(), table }, weights))
            })
        });
        let Some((op, weights)) = tied else {
            copier.copy(&with_regions_mapped(node, tie)?, &inputs)?;
            continue;
        };
        let inputs = [&inputs[1..], &copier.all(weights)].concat();
        let rows = copier.b.apply(op, &inputs)?;
        let rows = copier.b.cast(rows, graph.dtype(node.output()))?;
        copier.set(node.output(), rows);
    }
    Ok(copier.finish(graph))
}
