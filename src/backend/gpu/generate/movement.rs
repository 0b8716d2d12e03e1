//! Kernels that move elements without looking at them. Each thread fetches one element of the result.

use std::fmt::Write;

use super::scalar::opaque;
use super::source::Source;
use super::{Buffer, Kernel, Recipe, Site};
use crate::ir::View;
use crate::ir::ops::{Concat, Gather, GatherElements, GatherND, Pad, PadMode, UnpackCodes, view_through};
use crate::plan::Side;
use crate::tensor::{DType, Dim};

/// Keeps a launch within the 1024 bytes of arguments that every OpenCL device takes.
const PARTS_PER_LAUNCH: usize = 16;

/// A kernel from `x` to `y`, which have the type of that input of the node.
pub(super) fn mover<'a>(site: &'a Site<'a>, input: usize, from: Buffer, to: Buffer) -> Source<'a> {
    let mut source = Source::new(site);
    source.reads("x", opaque(site.stored(input)), from);
    source.writes("y", opaque(site.stored(input)), to);
    source
}

pub(super) fn copy_view(site: &Site<'_>, input: usize, view: &View, to: Buffer) -> Kernel {
    let mut source = mover(site, input, Buffer::Input(input), to);
    let at = source.offset("i", view);
    source.for_each(&view.dims.iter().product(), &format!("y[i] = x[{at}];"))
}

pub(super) fn view(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let view = (site.node.inputs.len() == 1).then(|| view_through(&*site.node.op, View::dense(site.dims(0))))??;
    Some(copy_view(site, 0, &site.view(Side::Input(0)).unwrap_or(view), Buffer::Output(0)).into())
}

/// Puts `inputs` side by side in the output, seen as a matrix whose rows hold all from `axis` on, from column `first`.
fn join(site: &Site<'_>, inputs: &[usize], axis: usize, first: &Dim) -> Kernel {
    let (mut source, element) = (Source::new(site), opaque(site.stored_output()));
    let widths: Vec<Dim> = inputs.iter().map(|&input| site.dims(input)[axis..].iter().product()).collect();
    let (rows, row_len) = site.output_dims().split_at(axis);
    let dims = [rows.iter().product(), widths.iter().sum()];
    let (row, column) = (source.coordinate("i", &dims, 0), source.coordinate("i", &dims, 1));
    let (row_len, first) = (source.size(&row_len.iter().product()), source.size(first));
    let mut body =
        format!("const int row = {row};\nint column = {column};\nconst int to = row * {row_len} + {first} + column;\n");
    for (part, (&input, width)) in inputs.iter().zip(&widths).enumerate() {
        source.reads(format!("x{part}"), element, Buffer::Input(input));
        let width = source.size(width);
        let _ = writeln!(
            body,
            "if (column < {width}) {{ y[to] = x{part}[row * {width} + column]; return; }}\ncolumn -= {width};"
        );
    }
    source.writes("y", element, Buffer::Output(0));
    source.for_each(&dims.iter().product(), &body)
}

pub(super) fn concat(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let (axis, inputs) = (site.op::<Concat>()?.axis, Vec::from_iter(0..site.node.inputs.len()));
    let (mut recipe, mut first) = (Recipe::default(), Dim::ZERO);
    let runs = inputs.chunk_by(|&a, &b| site.is_in_place(a) == site.is_in_place(b));
    for inputs in runs.flat_map(|run| run.chunks(PARTS_PER_LAUNCH)) {
        if !site.is_in_place(inputs[0]) {
            recipe.add(join(site, inputs, axis, &first));
        }
        first = first + inputs.iter().map(|&input| site.dims(input)[axis..].iter().product::<Dim>()).sum::<Dim>();
    }
    Some(vec![recipe])
}

pub(super) fn pad(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let pad = site.op::<Pad>()?;
    let mut source = mover(site, 0, Buffer::Input(0), Buffer::Output(0));
    let resolve = match pad.mode {
        PadMode::Constant => {
            source.reads("constant_value", opaque(site.dtype(1)), Buffer::Input(1));
            "{ y[i] = constant_value[0]; return; }"
        }
        PadMode::Edge => "at = at < 0 ? 0 : size - 1;",
        PadMode::Wrap => "at = (at % size + size) % size;",
        PadMode::Reflect => "{ at = (at < 0 ? -at : at) % max(2 * size - 2, 1); at = min(at, 2 * size - 2 - at); }",
    };
    let mut body = "int from = 0, at, size;\n".to_owned();
    for (axis, (size, (before, _))) in site.dims(0).iter().zip(&pad.pads).enumerate() {
        let (at, before, size) =
            (source.coordinate("i", site.output_dims(), axis), source.size(before), source.size(size));
        let _ = writeln!(
            body,
            "at = {at} - {before}; size = {size};\nif (at < 0 || at >= size) {resolve}\nfrom = from * size + at;"
        );
    }
    Some(source.for_each(&site.output_count(), &(body + "y[i] = x[from];")).into())
}

/// Gives a kernel `INDICES(at)`, and lets it fail.
pub(super) fn with_indices(mut source: Source<'_>) -> Option<Source<'_>> {
    source.allow_failure();
    source.input("INDICES", 1).map(|_| source)
}

fn gatherer<'a>(site: &'a Site<'a>) -> Option<Source<'a>> {
    with_indices(mover(site, 0, Buffer::Table(0), Buffer::Output(0)))
}

/// Code that sets `place` to the element of the data that index `i` names along the axis `indexed`.
pub(super) fn find_element(site: &Site<'_>, source: &mut Source<'_>, indexed: usize) -> String {
    let size = source.wide_size(&site.dims(0)[indexed]);
    let mut code = format!("i64 place = 0, index = INDICES(i);\nWRAP_INDEX(index, {size})\n");
    for (axis, size) in site.dims(0).iter().enumerate() {
        let at = if axis == indexed { "index".to_owned() } else { source.coordinate("i", site.dims(1), axis) };
        let _ = writeln!(code, "place = place * {} + {at};", source.wide_size(size));
    }
    code
}

/// Code that sets `place` to the slice that a `tuple` of indices names among axes of `sizes`, within a `batch`.
pub(super) fn find_slice(source: &mut Source<'_>, batch: &str, tuple: &str, sizes: &[Dim]) -> String {
    let (mut code, length) = (format!("i64 place = {batch}, index;\n"), sizes.len());
    for (at, size) in sizes.iter().enumerate() {
        let size = source.wide_size(size);
        let _ = writeln!(
            code,
            "index = INDICES({tuple} * {length} + {at});\nWRAP_INDEX(index, {size})\nplace = place * {size} + index;"
        );
    }
    code
}

pub(super) fn gather(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let (axis, data) = (site.op::<Gather>()?.axis, site.dims(0));
    let mut source = gatherer(site)?;
    let dims = [&data[..axis], site.dims(1), &data[axis + 1..]].map(|dims| dims.iter().product());
    let [outer, which, inner] = [0, 1, 2].map(|axis| source.coordinate("i", &dims, axis));
    let (size, width) = (source.wide_size(&data[axis]), source.size(&dims[2]));
    let body = format!(
        "i64 index = INDICES({which});\nWRAP_INDEX(index, {size})\ny[i] = x[({outer} * {size} + index) * {width} + {inner}];"
    );
    Some(source.for_each(&site.output_count(), &body).into())
}

pub(super) fn gather_elements(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let (indexed, mut source) = (site.op::<GatherElements>()?.axis, gatherer(site)?);
    let body = find_element(site, &mut source, indexed) + "y[i] = x[place];";
    Some(source.for_each(&site.output_count(), &body).into())
}

pub(super) fn gather_nd(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let (shared, data, mut source) = (site.op::<GatherND>()?.batch_axes, site.dims(0), gatherer(site)?);
    let (length, tuples) = site.dims(1).split_last()?;
    let length = length.as_usize()?;
    let dims = [&tuples[..shared], &tuples[shared..], &data[shared + length..]].map(|dims| dims.iter().product());
    let (batch, inner, width) =
        (source.coordinate("i", &dims, 0), source.coordinate("i", &dims, 2), source.size(&dims[2].at_least(1)));
    let find = find_slice(&mut source, &batch, &format!("i / {width}"), &data[shared..][..length]);
    Some(source.for_each(&site.output_count(), &format!("{find}y[i] = x[place * {width} + {inner}];")).into())
}

pub(super) fn unpack(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let (unpack, mut source) = (site.op::<UnpackCodes>()?, Source::new(site));
    let bits = unpack.packing.plain_bits().filter(|_| site.dtype(0) == DType::U8)?;
    source.input("X", 0).and(source.output())?;
    let (count, row_bytes) = (source.size(&unpack.count.at_least(1)), source.size(site.dims(0).last()?));
    let body = format!(
        "const int column = i % {count}, per_byte = 8 / {bits};
        SET_Y(i, X(i / {count} * {row_bytes} + column / per_byte) >> column % per_byte * {bits} & (1 << {bits}) - 1);"
    );
    Some(source.for_each(&site.output_count(), &body).into())
}
