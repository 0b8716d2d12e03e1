//! Recognizes softmaxes that are spelled out. The single operator is quicker, and keeps log-probabilities near zero.

use super::pattern::{operand_of, operands_of};
use super::{Rewriter, Rule};
use crate::ir::ops::{Binary, Reduce, Reduction, Softmax, Unary};
use crate::ir::{Graph, Node, ValueId};

pub(super) const RULES: &[Rule] = &[spelled_out_softmax];

/// The operand and axis of a reduction over one axis.
fn reduced(g: &Graph, value: ValueId, reduction: Reduction) -> Option<(ValueId, usize)> {
    let (reduce, inputs) = g.made_by::<Reduce>(value)?;
    (reduce.reduction == reduction && reduce.axes.len() == 1).then(|| (inputs[0], reduce.axes[0]))
}

/// `exp(s) / sum(exp(s))` or `s - log(sum(exp(s)))`, where `s` is `x - max(x)`.
fn spelled_out_softmax(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    let log = operands_of(g, node.output(), Binary::Sub).is_some();
    let (first, second) = operands_of(g, node.output(), if log { Binary::Sub } else { Binary::Div })?;
    let (exponentials, axis) =
        reduced(g, if log { operand_of(g, second, Unary::Log)? } else { second }, Reduction::Sum)?;
    let shifted = operand_of(g, exponentials, Unary::Exp)?;
    let (x, largest) = operands_of(g, shifted, Binary::Sub)?;
    if first != if log { shifted } else { exponentials } || reduced(g, largest, Reduction::Max)? != (x, axis) {
        return None;
    }
    g.apply(Softmax { axis, log }, &[x]).ok()
}
