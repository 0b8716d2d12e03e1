//! The steps of a decoder around its attention: rotary embeddings and writing into the cache.

use super::movement::mover;
use super::source::Source;
use super::{Buffer, Kernel, Recipe, Site};
use crate::ir::View;
use crate::ir::ops::{Rotate, UpdateCache};

pub(super) fn rotate(site: &Site<'_>) -> Option<Vec<Recipe>> {
    let (&Rotate { interleaved }, mut source) = (site.op()?, Source::new(site));
    let real =
        source.input("X", 0).and(source.input("COSINES", 1)).and(source.input("SINES", 2)).and(source.output())?.value;
    let (dims, table) = (site.output_dims(), site.dims(1));
    let coordinates = [0, 1, 2, 3].map(|axis| source.coordinate("i", dims, axis));
    let angles = View::dense(table).broadcast(&[&dims[..3], &table[3..]].concat());
    let (at, angle) = (source.place(&coordinates, &site.layout(0)), source.place(&coordinates, &angles));
    let (column, turned) = (&coordinates[3], source.size(&table[3]));
    let reach = if interleaved { "1".to_owned() } else { format!("max({turned} / 2, 1)") };
    let body = format!(
        "const int at = {at}, reach = {reach};
        if ({column} >= {turned}) {{ SET_Y(i, X(at)); return; }}
        const {real} partner = {column} / reach % 2 == 0 ? -X(at + reach) : X(at - reach);
        SET_Y(i, X(at) * COSINES({angle}) + partner * SINES({angle}));"
    );
    Some(source.for_each(&site.output_count(), &body).into())
}

pub(super) fn update_cache(site: &Site<'_>) -> Option<Vec<Recipe>> {
    site.op::<UpdateCache>()?;
    let (mut recipe, cache, new) = (Recipe::default(), site.output_dims(), site.dims(1));

    let mut source = mover(site, 0, Buffer::Input(0), Buffer::Output(0));
    let coordinates = [0, 1, 2, 3].map(|axis| source.coordinate("i", cache, axis));
    let (from, past) = (source.place(&coordinates, &View::dense(site.dims(0))), source.size(&site.dims(0)[2]));
    let copy = source.for_each(&site.output_count(), &format!("y[i] = {} < {past} ? x[{from}] : 0;", coordinates[2]));
    recipe.add(Kernel { is_copy: true, ..copy });

    let mut source = mover(site, 0, Buffer::Input(1), Buffer::Output(0));
    source.allow_failure();
    source.input("STARTS", 2)?;
    let coordinates = [0, 1, 2, 3].map(|axis| source.coordinate("i", new, axis));
    let ([batch, head, entry, column], capacity) = (&coordinates, source.wide_size(&cache[2]));
    let from = source.place(&coordinates, &site.layout(1));
    let to = source.place(&[&batch[..], head, "(int)position", column], &View::dense(cache));
    let body = format!(
        "i64 position = (i64)((u64)STARTS({batch}) + {entry});\nWRAP_INDEX(position, {capacity})\ny[{to}] = x[{from}];"
    );
    recipe.add(source.for_each(&new.iter().product(), &body));
    Some(vec![recipe])
}
