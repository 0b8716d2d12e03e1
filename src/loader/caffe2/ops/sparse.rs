//! The preprocessing of sparse features.

use super::shaping::row_coordinates;
use super::{Node, Rule, flat};
use crate::error::Result;
use crate::ir::ops::{Accumulation, Binary, Cumulative, Membership, Reduction, ScatterND, SearchSorted, Unary};
use crate::ir::{Builder, Relation, ValueId};
use crate::loader::layers::{self, flatten};
use crate::tensor::DType::{I32, I64};
use crate::tensor::{DType, Dim, Tensor};
use crate::{check, error};

pub(super) const RULES: &[Rule] = &[
    Rule::new("BatchBoxCox", box_cox),
    Rule::new("BatchOneHot", one_hot).with_integers(&[(0, I64), (1, I32), (2, I64)]),
    Rule::new("Bucketize", bucketize),
    Rule::new("LengthsRangeFill", range_fill).with_integers(&[(0, I32)]),
    Rule::new("LengthsToRanges", lengths_to_ranges).with_integers(&[(0, I32)]),
    Rule::many("GatherRanges", gather_ranges).with_integers(&[(1, I32)]),
    Rule::new("SparseToDense", sparse_to_dense).with_integers(&[(0, I64)]),
    Rule::new("BatchSparseToDense", batch_sparse_to_dense).with_integers(&[(0, I32), (1, I64)]),
    Rule::many("SparseToDenseMask", sparse_to_dense_mask).with_integers(&[(0, I64), (3, I32)]),
    Rule::new("FillExamplesWithIndicator", fill_examples).with_integers(&[(1, I32)]),
    Rule::many("SparseLabelSplit", split_by_label).with_integers(&[(0, I32), (1, I64)]),
];

/// The size of the first axis.
fn row_count(b: &Builder, x: ValueId) -> Result<Dim> {
    Ok(b.dims(x)[layers::axis(0, b.rank(x))?].clone())
}

/// `count` rows like those of `like`, all zeros.
fn zero_rows(b: &mut Builder, count: Dim, like: ValueId) -> Result<ValueId> {
    layers::axis(0, b.rank(like))?;
    b.full(b.dtype(like), &[&[count], &b.dims(like)[1..]].concat(), 0.0)
}

fn running_sum(b: &mut Builder, list: ValueId, exclusive: bool) -> Result<ValueId> {
    b.apply(Cumulative { accumulation: Accumulation::Sum, axis: 0, exclusive, reverse: false }, &[list])
}

/// Two lists of one length as the columns of a matrix.
fn side_by_side(b: &mut Builder, dtype: DType, lists: [ValueId; 2]) -> Result<ValueId> {
    let [left, right] = lists.map(|list| b.cast(list, dtype).and_then(|list| b.unsqueeze(list, &[1])));
    b.concat(&[left?, right?], 1)
}

fn box_cox(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    const LEAST_BASE: f64 = 1e-6;
    let [x, exponents, shifts] = n.inputs()?;
    let (dims, rows) = (b.dims(x).to_vec(), flatten(b, x, 1)?);
    let line = [b.dims(rows)[1].clone()];
    let (exponents, shifts) = (b.reshape(exponents, &line)?, b.reshape(shifts, &line)?);
    let base = b.add(rows, shifts)?;
    let base = b.with_scalar(Binary::Max, base, LEAST_BASE)?;
    let (logarithm, power) = (b.unary(Unary::Log, base)?, b.binary(Binary::Pow, base, exponents)?);
    let power = b.with_scalar(Binary::Sub, power, 1.0)?;
    let (is_zero, general) = (b.with_scalar(Binary::Equal, exponents, 0.0)?, b.div(power, exponents)?);
    let y = b.select(is_zero, logarithm, general)?;
    b.reshape(y, &dims)
}

/// Each column of the data is compared with its own run of `values`.
fn one_hot(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let [x, lengths, values] = n.inputs()?;
    let rows = flatten(b, x, 1)?;
    let (lengths, values) = (b.reshape(lengths, &[b.dims(rows)[1].clone()])?, flat(b, values)?);
    let columns = b.bag_members(Membership::Bag, lengths, Some(row_count(b, values)?))?;
    let repeated = b.gather(rows, columns, 1)?;
    let values = b.cast(values, b.dtype(x))?;
    let matches = b.binary(Binary::Equal, repeated, values)?;
    b.cast(matches, b.dtype(x))
}

fn bucketize(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let boundaries = n.argument("boundaries").map_or(&[][..], |argument| &argument.floats);
    check!(boundaries.is_sorted(), InvalidModel, "expected ascending boundaries")?;
    let boundaries = b.constant(Tensor::from_slice(&[boundaries.len()], boundaries)?);
    b.apply(SearchSorted, &[n.input(0)?, boundaries])
}

fn range_fill(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    b.bag_members(Membership::Position, n.input(0)?, None)
}

fn lengths_to_ranges(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let lengths = n.input(0)?;
    check!(b.rank(lengths) == 1, InvalidModel, "expected a list of lengths, found {}", b.ty(lengths))?;
    let starts = running_sum(b, lengths, true)?;
    side_by_side(b, I32, [starts, lengths])
}

/// Ranges are `[examples, ranges, 2]`, each a start and a length.
fn gather_ranges(n: &Node<'_>, b: &mut Builder) -> Result<Vec<ValueId>> {
    let [data, ranges] = n.inputs()?;
    let fits = b.rank(data) == 1 && b.rank(ranges) == 3;
    check!(fits, InvalidModel, "expected a list and ranges of rank 3, found {} and {}", b.ty(data), b.ty(ranges))?;
    let ranges = b.cast(ranges, I64)?;
    let columns = layers::split(b, ranges, 2, &[Dim::ONE, Dim::ONE])?;
    let (starts, lengths) = (flat(b, columns[0])?, flat(b, columns[1])?);
    let owners = b.bag_members(Membership::Bag, lengths, None)?;
    let offsets = b.bag_members(Membership::Position, lengths, Some(row_count(b, owners)?))?;
    let (starts, offsets) = (b.gather(starts, owners, 0)?, b.cast(offsets, I64)?);
    let indices = b.add(starts, offsets)?;
    let indices = b.non_negative(indices)?;
    let totals = b.reduce(Reduction::Sum, columns[1], &[1])?;
    let totals = flat(b, totals)?;
    Ok(vec![b.gather(data, indices, 0)?, b.cast(totals, I32)?])
}

/// Values with the same index add up.
fn sparse_to_dense(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let [indices, values] = n.inputs()?;
    let coordinates = row_coordinates(b, indices)?;
    let rows = match (n.int_or("output_first_dim", 0)?, n.optional(2)?) {
        (rows @ 1.., _) => rows.into(),
        (_, Some(like)) => row_count(b, like)?,
        (_, None) => {
            let last = b.reduce(Reduction::Max, coordinates, &[0])?;
            let last = b.with_scalar(Binary::Max, last, -1.0)?;
            (&b.read_sizes(last)?[0] + 1).at_least(0)
        }
    };
    let zeros = zero_rows(b, rows, values)?;
    b.apply(ScatterND { combine: Some(Binary::Add) }, &[zeros, coordinates, values])
}

fn batch_sparse_to_dense(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let [lengths, indices, values] = n.inputs()?;
    let width = match (n.int_or("dense_last_dim", -1)?, n.optional(3)?) {
        (-1, Some(like)) => b.dims(like)[layers::axis(1, b.rank(like))?].clone(),
        (width @ 1.., _) => width.into(),
        (width, _) => return Err(error!(InvalidModel, "expected a dense_last_dim of 1 or more, found {width}")),
    };
    let rows = b.bag_members(Membership::Bag, lengths, Some(row_count(b, indices)?))?;
    let columns = b.non_negative(indices)?;
    let (coordinates, values) = (side_by_side(b, I64, [rows, columns])?, flat(b, values)?);
    let dense = b.full(b.dtype(values), &[row_count(b, lengths)?, width], n.float_or("default_value", 0.0)?)?;
    b.apply(ScatterND { combine: None }, &[dense, coordinates, values])
}

/// The position of each id in `mask`, or the length of `mask` for those that are not in it.
fn mask_columns(b: &mut Builder, ids: ValueId, mask: &[i64]) -> Result<ValueId> {
    let mut order: Vec<i64> = (0..mask.len() as i64).collect();
    order.sort_unstable_by_key(|&column| mask[column as usize]);
    let mut sorted: Vec<i64> = order.iter().map(|&column| mask[column as usize]).collect();
    let is_valid = sorted.first().is_some_and(|&least| least >= 0) && sorted.is_sorted_by(|a, b| a < b);
    check!(is_valid, InvalidModel, "expected a mask of distinct ids of 0 or more")?;
    // One more entry takes the ids beyond the last.
    sorted.push(i64::MAX);
    order.push(mask.len() as i64);
    let [sorted, order] = [sorted, order].map(|list| Tensor::from_slice(&[list.len()], &list));
    let (sorted, order, ids) = (b.constant(sorted?), b.constant(order?), b.cast(ids, I64)?);
    let places = b.apply(SearchSorted, &[ids, sorted])?;
    let (nearest, columns) = (b.gather(sorted, places, 0)?, b.gather(order, places, 0)?);
    let (is_found, elsewhere) = (b.binary(Binary::Equal, nearest, ids)?, b.scalar(I64, mask.len() as f64)?);
    b.select(is_found, columns, elsewhere)
}

/// The dense values and where they were present. Ids outside the mask go to a column that is cut off.
fn sparse_to_dense_mask(n: &Node<'_>, b: &mut Builder) -> Result<Vec<ValueId>> {
    let ([ids, values, default], lengths, width) = (n.inputs()?, n.optional(3)?, n.ints("mask").len());
    let (columns, count) = (mask_columns(b, ids, n.ints("mask"))?, row_count(b, ids)?);
    let (coordinates, mut outer) = match lengths {
        Some(lengths) => {
            let rows = b.bag_members(Membership::Bag, lengths, Some(count.clone()))?;
            (side_by_side(b, I64, [rows, columns])?, vec![row_count(b, lengths)?])
        }
        None => (b.unsqueeze(columns, &[1])?, Vec::new()),
    };
    outer.push((width + 1).into());
    let (absent, present) = (b.scalar(DType::Bool, 0.0)?, b.full(DType::Bool, &[count], 1.0)?);
    let mut spread = |default: ValueId, values: ValueId| {
        let dense = b.broadcast(default, &[&outer, b.dims(default)].concat())?;
        let dense = b.apply(ScatterND { combine: None }, &[dense, coordinates, values])?;
        b.narrow(dense, outer.len() - 1, 0, width)
    };
    Ok(vec![spread(default, values)?, spread(absent, present)?])
}

/// The rows of the data go, in order, to the examples whose indicator is set.
fn fill_examples(n: &Node<'_>, b: &mut Builder) -> Result<ValueId> {
    let [data, indicator] = n.inputs()?;
    let is_set = flat(b, indicator).and_then(|list| b.cast(list, DType::Bool))?;
    let ones = b.cast(is_set, I64)?;
    let (counts, zeros) = (running_sum(b, ones, false)?, zero_rows(b, Dim::ONE, data)?);
    let (rows, table) = (b.mul(counts, ones)?, b.concat(&[zeros, data], 0)?);
    b.gather(table, rows, 0)
}

/// The values of each label, then the example of each of those, then each value's position within its label.
fn split_by_label(n: &Node<'_>, b: &mut Builder) -> Result<Vec<ValueId>> {
    let ([lengths, labels, values], label_count) = (n.inputs()?, n.count_or("num_labels", 0)?);
    let found = n.output_count();
    check!(
        label_count <= found / 2,
        InvalidModel,
        "expected two outputs for each of {label_count} labels, found {found}"
    )?;
    let count = row_count(b, labels)?;
    b.require("the number of values", &row_count(b, values)?, Relation::Equal, &count)?;
    let examples = b.bag_members(Membership::Bag, lengths, Some(count))?;
    // Looking the labels up checks their range.
    let (known, labels) = (b.iota(I64, label_count.into())?, b.non_negative(labels)?);
    let labels = b.gather(known, labels, 0)?;
    let (mut outputs, mut owners, mut positions) = (Vec::new(), Vec::new(), b.scalar(I32, 0.0)?);
    for label in 0..label_count {
        let has_label = b.with_scalar(Binary::Equal, labels, label as f64)?;
        let members = b.non_zero(has_label).and_then(|coordinates| flat(b, coordinates))?;
        outputs.push(b.gather(values, members, 0)?);
        owners.push(b.gather(examples, members, 0)?);
        let earlier = b.cast(has_label, I32).and_then(|ones| running_sum(b, ones, true))?;
        positions = b.select(has_label, earlier, positions)?;
    }
    outputs.extend(owners.into_iter().chain(n.flag("keep_gradient_offset_map")?.then_some(positions)));
    Ok(outputs)
}
