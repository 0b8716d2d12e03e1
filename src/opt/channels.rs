//! Lets norms and pools work in the layout that their input already has.

use super::layout::{follows_window, transposed};
use super::pattern::unstretched;
use super::{Rewriter, Rule};
use crate::ir::ops::{Binary, LayerNorm, Pool, Reshape};
use crate::ir::{Graph, Node, ValueId};
use crate::tensor::Dim;

pub(super) const RULES: &[Rule] = &[group_norm_on_channels_last, drop_identity_affine, undo_reshape, pool_planes];

/// Shorter rows of one channel would leave most of a vector idle.
const NARROWEST_PLANE: usize = 32;

fn is_filled_with(g: &Graph, value: ValueId, wanted: f64) -> bool {
    let numbers = g.as_constant(unstretched(g, value)).and_then(|tensor| tensor.numbers().ok());
    numbers.is_some_and(|numbers| numbers.iter().all(|x| x.to_f64() == wanted))
}

/// Instance and group norms arrive as a plain norm over `[batch, groups, line]`.
fn group_norm_on_channels_last(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let (&LayerNorm { epsilon, centered: true }, &[lines, scale, bias]) = (node.op()?, &node.inputs[..]) else {
        return None;
    };
    let (x, permutation) = transposed(g, g.made_by::<Reshape>(lines).map_or(lines, |(_, inputs)| inputs[0]))?;
    let (line_dims, last) = (g.dims(lines).to_vec(), permutation.len() - 1);
    let is_channels_first = permutation.iter().copied().eq([0, last].into_iter().chain(1..last));
    let is_plain = is_filled_with(g, scale, 1.0) && is_filled_with(g, bias, 0.0);
    if !is_channels_first || !is_plain || line_dims.len() != 3 || line_dims[0] != g.dims(x)[0] {
        return None;
    }
    let groups = line_dims[1].as_usize().filter(|&groups| groups > 0)?;
    let group_len = g.dims(x)[last].exact_div(&groups.into())?;
    // In the shape that the image had, the norm can join the arithmetic after it.
    let dims = g.dims(x).to_vec();
    let keeps_ends =
        |&image: &ValueId| g.rank(image) > 2 && g.dims(image)[0] == dims[0] && g.dims(image).last() == dims.last();
    let image = g.made_by::<Reshape>(x).map(|(_, inputs)| inputs[0]).filter(keeps_ends).unwrap_or(x);
    let normalized = g.normalize_channels_last(image, [groups.into(), group_len], epsilon).ok()?;
    let normalized = g.reshape(normalized, &dims).ok()?;
    let restored = g.transpose(normalized, &permutation).ok()?;
    g.reshape(restored, &line_dims).ok()
}

/// PyTorch exports a group norm with a scale of ones and a bias of zeros for each group, in a shape that no
/// transpose passes.
fn drop_identity_affine(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let neutral = match node.op::<Binary>()? {
        Binary::Mul => 1.0,
        Binary::Add => 0.0,
        _ => return None,
    };
    let (x, operand) = (node.inputs[0], node.inputs[1]);
    (g.dims(x) == g.dims(node.output()) && is_filled_with(g, operand, neutral)).then_some(x)
}

/// The reshape that ends such a norm uncovers the transpose again.
fn undo_reshape(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let dims = &node.op::<Reshape>()?.dims;
    Some(g.made_by::<Reshape>(node.inputs[0])?.1[0]).filter(|&source| g.dims(source) == dims)
}

/// Channels-first data that no convolution made is pooled as a batch of one-channel images.
fn pool_planes(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let pool = node.op::<Pool>()?.clone();
    let (x, permutation) = transposed(g, node.inputs[0])?;
    let (dims, rank) = (g.dims(x).to_vec(), permutation.len());
    let is_channels_last = permutation.iter().copied().eq([0].into_iter().chain(2..rank).chain([1]));
    if !is_channels_last
        || dims[rank - 1].as_usize().is_some_and(|width| width < NARROWEST_PLANE)
        || follows_window(g, x)
    {
        return None;
    }
    let planes = g.reshape(x, &[&[&dims[0] * &dims[1]], &dims[2..], &[Dim::ONE]].concat()).ok()?;
    let pooled = g.apply(pool, &[planes]).ok()?;
    let pooled_dims = [&dims[..2], &g.dims(pooled)[1..rank - 1]].concat();
    let restored = g.reshape(pooled, &pooled_dims).ok()?;
    g.transpose(restored, &permutation).ok()
}
