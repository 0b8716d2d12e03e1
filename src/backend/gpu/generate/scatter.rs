//! Scatters. The updates are sorted by their targets, so that those of one target meet in one thread, in their order.
//! Atomic operations would let the order, and with it the result, change from run to run.

use super::movement::{find_element, find_slice, mover, with_indices};
use super::scalar::opaque;
use super::sort::sort;
use super::source::Source;
use super::{Buffer, Kernel, Recipe, Site};
use crate::ir::View;
use crate::ir::ops::{Binary, ScatterElements, ScatterND};
use crate::tensor::Dim;

/// The updates of one node as lines of slices. Only those of one line can have the same target.
struct Updates {
    /// The number of the first slice of each line.
    starts: View,
    length: Dim,
    stride: Dim,
    /// The elements of a slice.
    width: Dim,
    combine: Option<Binary>,
}

pub(super) fn scatter_elements(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let (&ScatterElements { axis: indexed, combine }, mut source) = (site.op()?, with_indices(Source::new(site))?);
    let find = find_element(site, &mut source, indexed);
    let (all, others) =
        (View::dense(site.dims(1)), Vec::from_iter((0..site.dims(1).len()).filter(|&axis| axis != indexed)));
    let (length, stride) = (all.dims[indexed].clone(), all.strides[indexed].clone());
    scatter(site, source, &find, &Updates { starts: all.transposed(&others), length, stride, width: Dim::ONE, combine })
}

pub(super) fn scatter_nd(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let (&ScatterND { combine }, mut source) = (site.op()?, with_indices(Source::new(site))?);
    let (coordinates, tuples) = site.dims(1).split_last()?;
    let (indexed, slice) = site.dims(0).split_at(coordinates.as_usize()?);
    let find = find_slice(&mut source, "0", "i", indexed);
    let (length, width) = (tuples.iter().product(), slice.iter().product());
    scatter(site, source, &find, &Updates { starts: View::dense(&[]), length, stride: Dim::ONE, width, combine })
}

/// `find` sets `place` to the slice of the data that update `i` goes to.
fn scatter(site: &Site<'_>, mut locator: Source<'_>, find: &str, updates: &Updates) -> Option<Vec<Recipe>> {
    let (mut recipe, lines) = (Recipe::default(), updates.starts.dims.iter().product::<Dim>());
    let copy = mover(site, 0, Buffer::Input(0), Buffer::Output(0)).for_each(&site.output_count(), "y[i] = x[i];");
    recipe.add(Kernel { is_copy: true, ..copy });

    let count = &lines * &updates.length;
    let targets = recipe.add_scratch(&count * 4);
    locator.writes("targets", "int", targets.clone());
    recipe.add(locator.for_each(&count, &format!("targets[i] = -1;\n{find}targets[i] = (int)place;")));

    let define_keys = |source: &mut Source<'_>| {
        source.reads("targets", "int", targets.clone());
        let (start, stride) = (source.offset("line", &updates.starts), source.size(&updates.stride));
        source.define("UPDATE(line, position)", format!("({start} + (position) * {stride})"));
        source.define("KEY_TYPE", "int");
        source.define("KEY(line, position)", "targets[UPDATE(line, position)]");
        source.define("IS_AHEAD(a, b)", "((a) < (b))");
        Some(())
    };
    let sorted = sort(site, &mut recipe, [&lines, &updates.length, &updates.length], &define_keys)?;

    let mut source = Source::new(site);
    define_keys(&mut source)?;
    source.define_size("WIDTH", &updates.width.at_least(1));
    let body = sorted.read(&mut source)
        + "const int column = i % WIDTH, line = i / WIDTH / LENGTH;
        int rank = i / WIDTH % LENGTH;
        const int target = KEY(line, SORTED(line, rank)), to = target * WIDTH + column;
        #define SHARES_TARGET(rank) ((rank) >= 0 && (rank) < LENGTH && KEY(line, SORTED(line, rank)) == target)
        #define FROM(rank) (UPDATE(line, SORTED(line, rank)) * WIDTH + column)
        if (target < 0) return;\n"
        + &write_target(site, &mut source, updates.combine)?;
    recipe.add(source.for_each(&(count * &updates.width), &body));
    Some(vec![recipe])
}

/// The thread of a target's last update copies that one, or else the thread of its first combines them all.
fn write_target(site: &Site<'_>, source: &mut Source<'_>, combine: Option<Binary>) -> Option<String> {
    let Some(combine) = combine else {
        source.reads("x", opaque(site.dtype(0)), Buffer::Input(2));
        source.writes("y", opaque(site.dtype(0)), Buffer::Output(0));
        return Some("if (!SHARES_TARGET(rank + 1)) y[to] = x[FROM(rank)];".to_owned());
    };
    let scalar = source.input("X", 2).and(source.output()).filter(|scalar| !scalar.may_fail(combine))?;
    let step = match combine {
        Binary::Add if scalar.dtype.is_float() => format!("rest += update; CARRY({}, total, rest)", scalar.value),
        _ => format!("total = {};", scalar.rounded(&scalar.binary(combine, "total", "update")?)),
    };
    Some(format!(
        "if (SHARES_TARGET(rank - 1)) return;
        {value} total = {first}, rest = 0;
        for (; SHARES_TARGET(rank); rank++) {{ const {value} update = X(FROM(rank)); {step} }}
        SET_Y(to, total);",
        value = scalar.value,
        first = scalar.load("y[to]"),
    ))
}
