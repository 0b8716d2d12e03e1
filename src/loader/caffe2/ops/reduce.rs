//! Reductions, losses and searches.

use super::{Node, Rule, flat, shaped_like};
use crate::error::Result;
use crate::ir::ops::{ArgReduce, Binary, Reduction, Sizes, Unary};
use crate::ir::{Builder, Relation, ValueId};
use crate::loader::layers::{self, flatten};
use crate::tensor::{DType, Dim};
use crate::{check, error};

const LENGTHS: &[(usize, DType)] = &[(1, DType::I32)];

pub(super) const RULES: &[Rule] = &[
    Rule::new("ReduceSum", |n, b| over_axes(n, b, Reduction::Sum)),
    Rule::new("ReduceMean", |n, b| over_axes(n, b, Reduction::Mean)),
    Rule::new("ReduceMax", |n, b| over_axes(n, b, Reduction::Max)),
    Rule::new("ReduceMin", |n, b| over_axes(n, b, Reduction::Min)),
    Rule::new("ReduceProd", |n, b| over_axes(n, b, Reduction::Product)),
    Rule::new("ReduceBackSum", |n, b| over_last_axes(n, b, Reduction::Sum)).with_integers(LENGTHS),
    Rule::new("ReduceBackMean", |n, b| over_last_axes(n, b, Reduction::Mean)).with_integers(LENGTHS),
    Rule::new("ArgMin", |n, b| arg_reduce(n, b, false)),
    Rule::new("ArgMax", |n, b| arg_reduce(n, b, true)),
    Rule::new("AveragedLoss", averaged_loss),
    Rule::new("LpNorm", lp_norm),
    Rule::new("SigmoidCrossEntropyWithLogits", sigmoid_cross_entropy),
    Rule::many("TopK", top_k).with_integers(&[(1, DType::I64)]),
];

fn keep_or_drop(n: &Node<'_>, b: &mut Builder, reduced: ValueId, axes: &[usize]) -> Result<ValueId> {
    if n.int_or("keepdims", 1)? != 0 { Ok(reduced) } else { b.squeeze(reduced, axes) }
}

fn over_axes(n: &Node<'_>, b: &mut Builder, reduction: Reduction) -> Result<ValueId> {
    let x = n.input(0)?;
    let axes = match n.short_list("axes")? {
        [] => (0..b.rank(x)).collect(),
        axes => layers::axes(axes, b.rank(x))?,
    };
    let reduced = b.reduce(reduction, x, &axes)?;
    keep_or_drop(n, b, reduced, &axes)
}

/// With a second input, only that many leading elements of each row count.
fn over_last_axes(n: &Node<'_>, b: &mut Builder, reduction: Reduction) -> Result<ValueId> {
    let (x, count) = (n.input(0)?, n.int_or("num_reduce_dim", 1)?);
    let kept = usize::try_from(count).ok().and_then(|count| b.rank(x).checked_sub(count));
    let kept = kept.ok_or_else(|| error!(InvalidModel, "cannot reduce the last {count} axes of {}", b.ty(x)))?;
    let (dims, rows) = (b.dims(x)[..kept].to_vec(), flatten(b, x, kept)?);
    let Some(lengths) = n.optional(1)? else {
        let reduced = b.reduce(reduction, rows, &[1])?;
        return b.reshape(reduced, &dims);
    };
    let lengths = b.reshape(lengths, &[b.dims(rows)[0].clone(), Dim::ONE])?;
    let positions = b.iota(b.dtype(lengths), b.dims(rows)[1].clone())?;
    let (counts, zero) = (b.binary(Binary::Less, positions, lengths)?, b.scalar_like(x, 0.0)?);
    let terms = b.select(counts, rows, zero)?;
    let mut reduced = b.reduce(Reduction::Sum, terms, &[1])?;
    if reduction == Reduction::Mean {
        let lengths = b.cast(lengths, b.dtype(x))?;
        reduced = b.div(reduced, lengths)?;
    }
    b.reshape(reduced, &dims)
}

fn arg_reduce(n: &Node<'_>, b: &mut Builder, greatest: bool) -> Result<ValueId> {
    let x = n.input(0)?;
    let axis = n.axis("axis", -1, b.rank(x))?;
    let positions = b.apply(ArgReduce { axis, greatest, last: false }, &[x])?;
    keep_or_drop(n, b, positions, &[axis])
}

/// The sum or the mean of all elements, as a list of one. The mean of none is 0.
fn total(b: &mut Builder, x: ValueId, is_mean: bool) -> Result<ValueId> {
    let list = flat(b, x)?;
    let sum = b.reduce(Reduction::Sum, list, &[0])?;
    if !is_mean {
        return Ok(sum);
    }
    let count = b.sizes(Sizes::scalar(DType::F32, b.dims(list)[0].at_least(1)))?;
    b.div(sum, count)
}

fn averaged_loss(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let mean = total(b, n.input(0)?, true)?;
    b.reshape(mean, &[])
}

/// The norm to the power of `p`.
fn lp_norm(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let (x, p) = (n.input(0)?, n.int_or("p", 2)?);
    check!(p == 1 || p == 2, InvalidModel, "expected p to be 1 or 2, found {p}")?;
    let terms = if p == 1 { b.unary(Unary::Abs, x)? } else { b.mul(x, x)? };
    total(b, terms, n.flag("average")?)
}

fn sigmoid_cross_entropy(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let [logits, targets] = n.inputs()?;
    let (targets, one) = (shaped_like(b, targets, logits)?, b.scalar_like(logits, 1.0)?);
    let (negated, rest) = (b.unary(Unary::Neg, logits)?, b.sub(one, targets)?);
    // The losses if the target is 1 and if it is 0, each without cancellation.
    let (if_set, if_unset) = (b.unary(Unary::Softplus, negated)?, b.unary(Unary::Softplus, logits)?);
    let losses = if n.flag("log_D_trick")? && !n.flag("unjoined_lr_loss")? {
        let sign = b.sub(targets, rest)?;
        b.mul(sign, if_set)?
    } else {
        let set = b.mul(targets, if n.flag("unjoined_lr_loss")? { negated } else { if_set })?;
        let unset = b.mul(rest, if_unset)?;
        b.add(set, unset)?
    };
    let last: Vec<usize> = b.rank(logits).checked_sub(1).into_iter().collect();
    let mean = b.reduce(Reduction::Mean, losses, &last)?;
    b.squeeze(mean, &last)
}

/// Values, positions along the axis, and positions in the whole input. If `k` exceeds the axis, 0 and -1 fill up.
fn top_k(n: &Node<'_>, b: &mut Builder) -> Result<Vec<ValueId>> {
    let x = n.input(0)?;
    let k = match n.optional(1)? {
        Some(k) => b.reshape(k, &[]).and_then(|k| b.read_sizes(k))?[0].clone(),
        None => n.required_int("k")?.into(),
    };
    b.require("k", &k, Relation::AtLeast, &Dim::ONE)?;
    let (axis, dims) = (n.axis("axis", -1, b.rank(x))?, b.dims(x).to_vec());
    let found = k.at_most(&dims[axis]);
    let [values, positions] = b.top_k(x, axis, found.clone(), true)?;
    let mut results = vec![(values, 0.0), (positions, -1.0)];
    if n.output_count() > 2 {
        let all = b.iota(DType::I64, dims.iter().product())?;
        let all = b.reshape(all, &dims)?;
        results.push((b.apply(crate::ir::ops::GatherElements { axis }, &[all, positions])?, -1.0));
    }
    let mut pads = vec![(Dim::ZERO, Dim::ZERO); dims.len()];
    pads[axis].1 = &k - found;
    let mut outputs = Vec::new();
    for (result, filler) in results {
        let filler = b.scalar_like(result, filler)?;
        outputs.push(if pads[axis].1 == Dim::ZERO { result } else { b.pad(result, pads.clone(), filler)? });
    }
    if let Some(in_whole) = outputs.get_mut(2) {
        *in_whole = flat(b, *in_whole)?;
    }
    Ok(outputs)
}
