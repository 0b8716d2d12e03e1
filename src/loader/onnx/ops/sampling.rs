//! Operators that read or write images at computed positions.

use super::linear::finish_convolution;
use super::window::{explicit_window, kernel_of, spatial_sizes};
use super::{Node, Outputs, Rule};
use crate::check;
use crate::error::Result;
use crate::ir::ops::{Filter, GridSample, GridUnits, OverlapAdd, Rounding, Sizes, Span, Surround, Window};
use crate::ir::{Builder, Relation};
use crate::loader::layers::stack;
use crate::tensor::{Dim, Dims};

pub(super) const RULES: &[Rule] = &[
    Rule::new("AffineGrid", 20, affine_grid),
    Rule::new("Col2Im", 18, columns_to_image),
    Rule::new("DeformConv", 19, deformable_conv),
    Rule::new("GridSample", 16, grid_sample),
];

pub(super) fn grid_sample(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let (linear, cubic) = (Filter::Linear, Filter::Cubic { a: -0.75 });
    let filters = [
        ("linear", linear),
        ("bilinear", linear),
        ("nearest", Filter::Nearest(Rounding::HalfUp)),
        ("cubic", cubic),
        ("bicubic", cubic),
    ];
    let surrounds = [("zeros", Surround::Zeros), ("border", Surround::Border), ("reflection", Surround::Reflection)];
    let op = GridSample {
        filter: n.choice("mode", &filters)?,
        units: if n.attr_or("align_corners", false)? { GridUnits::Centres } else { GridUnits::Edges },
        surround: n.choice("padding_mode", &surrounds)?,
    };
    let [x, grid] = n.inputs()?;
    check!(b.rank(x) == b.rank(grid), InvalidModel, "expected a grid of rank {}, found {}", b.rank(x), b.ty(grid))?;
    let x = b.channels_last(x)?;
    let y = b.apply(op, &[x, grid])?;
    Ok(vec![b.channels_first(y)?])
}

fn affine_grid(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let (theta, shape, on_centres) = (n.input(0)?, n.extents(b, n.input(1)?)?, n.attr_or("align_corners", false)?);
    check!(matches!(shape.len(), 4 | 5), InvalidModel, "expected 4 or 5 sizes, found {}", shape.len())?;
    let (sizes, dtype) = (&shape[2..], b.dtype(theta));
    let expected = [shape[0].clone(), sizes.len().into(), (sizes.len() + 1).into()];
    b.infer(&[theta], |cx| cx.same_shape("the shape of theta", &cx.float(0)?.dims, &expected))?;

    let wide = dtype.computing_type();
    let mut coordinates = Vec::new();
    for (axis, size) in sizes.iter().enumerate().rev() {
        let span = if on_centres { (size - 1).at_least(1) } else { size.clone() };
        let (last, span) = (b.sizes(Sizes::scalar(wide, size - 1))?, b.sizes(Sizes::scalar(wide, span))?);
        let doubled = b.ramp(wide, sizes, axis, 2.into())?;
        let centred = b.sub(doubled, last)?;
        coordinates.push(b.div(centred, span)?);
    }
    coordinates.push(b.scalar(wide, 1.0)?);
    let points = stack(b, &coordinates, sizes)?;
    let (points, theta) = (b.reshape(points, &[sizes.iter().product(), expected[2].clone()])?, b.cast(theta, wide)?);
    // With the points as columns, the product fills whole vectors.
    let grid = b.matmul_transposed(theta, points).and_then(|grid| b.transpose(grid, &[0, 2, 1]))?;
    let grid = b.reshape(grid, &[&shape[..1], sizes, &expected[1..2]].concat())?;
    Ok(vec![b.cast_back(grid, dtype)?])
}

/// The sizes `[kernel..., stops...]` of a window's taps at all its stops. `kernel` overrides the window's own, so that
/// it may be symbolic.
fn tap_dims(b: &mut Builder, window: &Window, kernel: &[Dim], sizes: &[Dim]) -> Result<Dims> {
    let mut dims = kernel.to_vec();
    for (axis, (before, after)) in window.pads.iter().enumerate() {
        let (padded, extent) = (&sizes[axis] + before + after, (&kernel[axis] - 1) * window.dilations[axis] + 1);
        b.require("a kernel size", &kernel[axis], Relation::AtLeast, &Dim::ONE)?;
        b.require("the padded image's size", &padded, Relation::AtLeast, &extent)?;
        dims.push((padded - extent).floor_div(window.strides[axis]) + 1);
    }
    Ok(dims)
}

fn columns_to_image(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    /// With blocks this wide and this far apart, it pays to transpose the columns and add each block's rows as runs.
    const WIDE: usize = 8;
    let (x, sizes, kernel) = (n.input(0)?, n.extents(b, n.input(1)?)?, n.extents(b, n.input(2)?)?);
    let rank = sizes.len();
    check!(b.rank(x) == 3, InvalidModel, "expected columns of rank 3, found {}", b.ty(x))?;
    check!(rank > 0 && kernel.len() == rank, InvalidModel, "expected a block over {rank} axes, found {kernel:?}")?;
    let window = explicit_window(n, vec![1; rank])?;
    let tap_dims = tap_dims(b, &window, &kernel, &sizes)?;
    b.require("the number of blocks", &b.dims(x)[2].clone(), Relation::Equal, &tap_dims[rank..].iter().product())?;

    let (rows, block) = (b.dims(x)[1].clone(), kernel.iter().product::<Dim>());
    let planes = [b.dims(x)[0].clone(), rows.floor_div(&block)];
    b.require("the length of a column, a multiple of the block's size", &rows, Relation::Equal, &(&planes[1] * block))?;
    let mut pieces = b.reshape(x, &[&[planes.iter().product()], &tap_dims[..]].concat())?;
    let padded: Dims = sizes.iter().zip(&window.pads).map(|(size, (before, after))| size + before + after).collect();
    let step = |(axis, &distance): (usize, &usize)| padded[axis + 1..].iter().product::<Dim>() * distance;
    let mut steps: Dims =
        window.dilations.iter().enumerate().chain(window.strides.iter().enumerate()).map(step).collect();
    if window.strides[rank - 1] >= WIDE && kernel[rank - 1].as_usize().is_none_or(|width| width >= WIDE) {
        pieces = b.move_axis(pieces, rank, 2 * rank)?;
        steps[rank - 1..].rotate_left(1);
    }
    let image = b.apply(OverlapAdd { len: padded.iter().product(), steps }, &[pieces])?;
    let image = b.reshape(image, &[&planes[..], &padded].concat())?;
    let inside = (2..).zip(sizes).zip(window.pads).map(|((axis, len), (start, _))| Span { axis, start, step: 1, len });
    Ok(vec![b.slice(image, inside.collect())?])
}

/// Samples every tap at its own offset, then multiplies by the weights.
fn deformable_conv(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    let [x, weights, offsets] = n.inputs()?;
    let (sizes, window) = (spatial_sizes(b, x)?, explicit_window(n, kernel_of(n, b, weights)?)?);
    let (groups, offset_groups) = (n.attr_or("group", 1usize)?, n.attr_or("offset_group", 1usize)?);
    check!(groups > 0 && offset_groups > 0, InvalidModel, "expected at least one group")?;
    let (rank, kernel): (_, Dims) = (sizes.len(), window.kernel.iter().map(|&size| size.into()).collect());
    check!(
        kernel.len() == rank && b.rank(weights) == rank + 2,
        InvalidModel,
        "weights {} do not fit {}",
        b.ty(weights),
        b.ty(x)
    )?;
    let (batch, channels, filters) = (b.dims(x)[0].clone(), b.dims(x)[1].clone(), b.dims(weights)[0].clone());
    let (images, wide) = (&batch * offset_groups, b.dtype(x).computing_type());

    let tap_dims = tap_dims(b, &window, &kernel, &sizes)?;
    let (taps, stops): (Dim, Dim) = (kernel.iter().product(), tap_dims[rank..].iter().product());
    let coordinate = |axis: usize| {
        let within = b.ramp(wide, &tap_dims, axis, window.dilations[axis].into())?;
        let origin = b.ramp(wide, &tap_dims, rank + axis, window.strides[axis].into())?;
        let before = b.sizes(Sizes::scalar(wide, window.pads[axis].0.clone()))?;
        b.add(within, origin).and_then(|padded| b.sub(padded, before))
    };
    let coordinates = (0..rank).map(coordinate).collect::<Result<Vec<_>>>()?;
    let regular = stack(b, &coordinates, &tap_dims)?;
    let regular = b.reshape(regular, &[taps.clone(), stops.clone(), rank.into()])?;
    let expected = [&[batch.clone(), &taps * offset_groups * rank], &tap_dims[rank..]].concat();
    b.infer(&[offsets], |cx| cx.same_shape("the shape of the offsets", &cx.float(0)?.dims, &expected))?;
    let offsets = b.reshape(offsets, &[images.clone(), taps.clone(), rank.into(), stops.clone()])?;
    let offsets = b.move_axis(offsets, 2, 3).and_then(|offsets| b.cast(offsets, wide))?;
    let grid = b.add(offsets, regular)?;
    let grid = b.slice(grid, vec![Span { axis: 3, start: (rank - 1).into(), step: -1, len: rank.into() }])?;

    let planes = b.reshape(x, &[&[images.clone(), channels.floor_div(offset_groups)], &sizes[..]].concat())?;
    let planes = b.channels_last(planes)?;
    let op = GridSample { filter: Filter::Linear, units: GridUnits::Pixels, surround: Surround::Zeros };
    let mut samples = b.apply(op, &[planes, grid])?;
    if let Some(mask) = n.optional(4) {
        let mask = b.reshape(mask, &[images, taps.clone(), stops.clone(), Dim::ONE])?;
        samples = b.mul(samples, mask)?;
    }

    let depth = channels.floor_div(groups) * taps;
    let columns = b.channels_first(samples)?;
    let columns = b.reshape(columns, &[batch.clone(), groups.into(), depth.clone(), stops])?;
    let weights = b.reshape(weights, &[groups.into(), filters.floor_div(groups), depth])?;
    let y = b.matmul(weights, columns)?;
    let y = b.reshape(y, &[&[batch, filters], &tap_dims[rank..]].concat())?;
    let y = b.channels_last(y)?;
    finish_convolution(b, y, n.optional(3))
}
