//! Reduces each run of reshapes, transposes, slices and broadcasts to one copy, or to none.

use super::pattern::{is_movement, views_of};
use super::{Rewriter, Rule};
use crate::ir::ops::Reshape;
use crate::ir::{Node, ValueId, View};
use crate::tensor::Dim;

pub(super) const RULES: &[Rule] = &[collapse_movements];

fn collapse_movements(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let result = Some(node.output()).filter(|_| is_movement(g, node))?;
    let is_identity = |(source, view): &(ValueId, View)| {
        view.offset == Dim::ZERO
            && view.is_contiguous()
            && g.dims(*source).iter().product::<Dim>() == view.dims.iter().product()
    };
    // Undoing a movement is free even if others read it. Otherwise a copy that stays anyway is the better source.
    let through_any = views_of(g, result, &|node| is_movement(g, node).then(|| node.inputs[0]));
    let dies = |node: &Node| node.output() == result || g.has_one_use(node.output());
    let through_dying =
        || views_of(g, result, &|node| (is_movement(g, node) && dies(node)).then(|| node.inputs[0])).pop();
    let (source, view) = match through_any.into_iter().skip(1).rfind(is_identity) {
        Some(identity) => identity,
        None => through_dying()
            .filter(|&(source, _)| node.op::<Reshape>().is_none() && ![result, node.inputs[0]].contains(&source))?,
    };
    g.strided(source, view).ok()
}
