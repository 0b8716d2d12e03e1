//! Resampling, one axis a launch. The host works out the taps, so they are exactly those of the reference.

use super::movement::mover;
use super::source::Source;
use super::{Buffer, Recipe, Site};
use crate::error::Result;
use crate::ir::ops::{Alignment, Filter, Resize, ResizedAxis};
use crate::tensor::{Bindings, DType, Dim};

pub(super) fn resize(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let resize = site.op::<Resize>().filter(|resize| !resize.axes.is_empty() && site.node.inputs.len() == 1)?;
    let (dtype, is_nearest) = (site.dtype(0), matches!(resize.filter, Filter::Nearest(_)));
    if matches!(resize.alignment, Alignment::Crop { .. }) || !(is_nearest || dtype == DType::F32) {
        return None;
    }
    let (mut recipe, mut dims, mut from) = (Recipe::default(), site.dims(0).to_vec(), Buffer::Input(0));
    for (pass, axis) in resize.axes.iter().enumerate() {
        let size = std::mem::replace(&mut dims[axis.axis], axis.len.clone());
        let parts = [dims[..axis.axis].iter().product(), axis.len.clone(), dims[axis.axis + 1..].iter().product()];
        let count: Dim = parts.iter().product();
        let to =
            if pass + 1 == resize.axes.len() { Buffer::Output(0) } else { recipe.add_scratch(&count * dtype.size()) };

        let mut source = if is_nearest { mover(site, 0, from.clone(), to.clone()) } else { Source::new(site) };
        let body = if is_nearest {
            "y[i] = x[FROM(taps[POSITION])];"
        } else {
            source.loads("X", dtype, from)?;
            source.stores(dtype, to.clone())?;
            "float sum = 0.0f;
            for (u32 tap = taps[POSITION]; tap < taps[POSITION + 1]; tap += 2) sum += X(FROM(tap)) * float_from_bits(taps[tap + 1]);
            SET_Y(i, sum);"
        };
        source.reads("taps", "u32", Buffer::List(pass));
        let [outer, position, inner] = [0, 1, 2].map(|axis| source.coordinate("i", &parts, axis));
        let (old_len, width) = (source.size(&size), source.size(&parts[2]));
        source.define("POSITION", position);
        source.define("FROM(tap)", format!("(({outer} * {old_len} + (int)taps[tap]) * {width} + {inner})"));
        recipe.add(source.for_each(&count, body));

        let (resize, axis) = (resize.clone(), axis.clone());
        recipe.lists.push(Box::new(move |bindings| tap_list(&resize, &axis, &size, bindings)));
        from = to;
    }
    Some(vec![recipe])
}

/// For each position, and one more, where its taps start in this list; then the taps, as a position and a weight.
fn tap_list(resize: &Resize, axis: &ResizedAxis, size: &Dim, bindings: &Bindings) -> Result<Vec<u32>> {
    let (size, len) = (bindings.size(size)?, bindings.size(&axis.len)?);
    let mut list = vec![len as u32 + 1; len + 1];
    for at in 0..len {
        let taps = resize.taps(axis, size, len, at);
        list.extend(taps.into_iter().flat_map(|(position, weight)| [position as u32, (weight as f32).to_bits()]));
        list[at + 1] = list.len() as u32;
    }
    Ok(list)
}
