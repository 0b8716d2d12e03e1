use super::*;
use crate::kernels::hard_sums::bounded_sum;
use crate::kernels::strided::Spacing;
use crate::kernels::testing::{Guarded, Random, coordinates, sweep};

/// Random values for `[batch, heads, rows, len]`, with the heads apart or interleaved.
fn operand(random: &mut Random, shape @ [batch, heads, rows, len]: [usize; 4]) -> (Vec<f32>, [usize; 4], [isize; 4]) {
    let (head, row) = if random.flag() { (rows * len, len) } else { (len, heads * len) };
    (random.floats(batch * heads * rows * len, 2.0), shape, [heads * rows * len, head, row, 1].map(usize::cast_signed))
}

fn plain_row(job: &Attention, values: [&[f32]; 4], batch: usize, head: usize, query: usize) -> Vec<(f64, f64)> {
    let at = |input: usize, Heads { strides, .. }, head: usize, row: usize, column: usize| {
        f64::from(values[input][batch * strides[0] + head * strides[1] + row * strides[2] + column])
    };
    let (q, k, v, shared) = (job.query, job.key, job.value, head / job.group);
    let score = |key: usize| {
        let product = |d| at(0, q, head, query, d) * at(1, k, shared, key, d);
        let added = job.mask.map_or(0.0, |mask| at(3, mask, head, query, key));
        (0..job.depth).map(product).sum::<f64>() * f64::from(job.scale) + added
    };
    let scores: Vec<f64> = (0..job.keys)
        .filter(|&key| job.causal.is_none_or(|past| key as isize <= query as isize + past))
        .map(score)
        .collect();
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    if max == f64::NEG_INFINITY {
        return vec![(job.blind_factor().into(), 0.0); job.value_depth];
    }
    let weights: Vec<f64> = scores.iter().map(|score| (score - max).exp()).collect();
    let total: f64 = weights.iter().sum();
    let terms = |d| weights.iter().enumerate().map(move |(key, w)| w / total * at(2, v, shared, key, d));
    (0..job.value_depth).map(|d| bounded_sum(terms(d), 1e-5)).collect()
}

#[test]
fn any_layout_and_mask_match_a_plain_loop() {
    sweep(40, |random| {
        let (batch, key_heads, group) = (random.pick(&[1, 1, 2]), random.size(1, 2), random.pick(&[1, 1, 2]));
        let (most_queries, most_keys, deepest) = random.pick(&[(3, 40, 80), (70, 20, 20), (70, 150, 4), (20, 2, 35)]);
        let (heads, queries, keys) = (key_heads * group, random.size(1, most_queries), random.size(0, most_keys));
        let (depth, value_depth) = (random.size(1, deepest), random.size(1, deepest));
        let query = operand(random, [batch, heads, queries, depth]);
        let key = operand(random, [batch, key_heads, keys, depth]);
        let mut value = operand(random, [batch, key_heads, keys, value_depth]);
        value.0 = random.hard_floats(value.0.len());
        let mask_shape = [batch, heads, queries].map(|len| random.pick(&[1, len]));
        let mut mask = operand(random, [mask_shape[0], mask_shape[1], mask_shape[2], keys]);
        let (hidden, limit) = (random.pick(&[f32::NEG_INFINITY, f32::MIN]), random.pick(&[-1.0, 1.9]));
        mask.0.iter_mut().filter(|x| **x < limit).for_each(|x| *x = hidden);
        let operands = [&query, &key, &value, &mask];
        let views = operands.map(|(values, shape, strides)| {
            StridedView::new(
                bytemuck::cast_slice(values),
                Spacing { element_size: 4, shape, offset: 0, strides: Some(strides) },
            )
        });
        let causal = random.pick(&[None, None, Some(0), Some(keys as isize - queries as isize)]);
        let masking = random.pick(&[Masking::Plain, Masking::NanWeightsAreZero, Masking::SkipsHidden]);
        let job = Attention::new(&views[..random.size(3, 4)], 0.3, causal, masking);
        let mut found = Guarded::new(batch * queries * heads * value_depth);
        job.run(found.slice(), random.pick(&[Order::Fastest, Order::Fastest, Order::Fixed]));
        let (values, shape) = (operands.map(|operand| &operand.0[..]), [batch, queries, heads]);
        let expected = coordinates(&shape).flat_map(|at| plain_row(&job, values, at[0], at[2], at[1]));
        found.assert_within(expected, &(queries, keys, depth, value_depth, job.causal, job.mask.map(|m| m.strides)));
    });
}

#[test]
fn hidden_blocks_of_keys_still_count_where_they_should() {
    sweep(24, |random| {
        let (queries, keys, depth) = (random.size(5, 40), random.size(150, 300), random.size(1, 6));
        let [query, mut key, mut value] = [queries, keys, keys].map(|rows| operand(random, [1, 1, rows, depth]));
        let (hidden, first) = (random.pick(&[f32::NEG_INFINITY, f32::MIN, -1e4]), random.pick(&[0, 72, 140]));
        let mut mask = operand(random, [1, 1, queries, keys]);
        for (row, entries) in mask.0.chunks_mut(keys).enumerate() {
            let window = first..first + 2 + row / 8;
            entries.iter_mut().enumerate().filter(|(at, _)| !window.contains(at)).for_each(|(_, x)| *x = hidden);
        }
        let place = random.size(0, keys * depth - 1);
        match random.size(0, 4) {
            0 => key.0[place] = f32::NAN,
            1 => value.0[place] = f32::NAN,
            // This key outweighs a mask of -10,000 for some queries.
            2 => key.0[place] = 1e9,
            // This query sees all keys alike, or none.
            3 if hidden != -1e4 => mask.0[..keys].fill(hidden),
            _ => {}
        }
        let operands = [&query, &key, &value, &mask];
        let views = operands.map(|(values, shape, _)| {
            StridedView::new(bytemuck::cast_slice(values), Spacing { element_size: 4, shape, offset: 0, strides: None })
        });
        let (job, mut found) = (Attention::new(&views, 0.3, None, Masking::Plain), Guarded::new(queries * depth));
        job.run(found.slice(), Order::Fastest);
        let values = operands.map(|operand| &operand.0[..]);
        found.assert_within((0..queries).flat_map(|at| plain_row(&job, values, 0, 0, at)), &(hidden, first, place));
    });
}
