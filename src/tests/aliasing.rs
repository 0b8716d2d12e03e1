//! Values that share a buffer: joins, splits and updates cost no step where they need none, and keep their results.

use super::optimizer::attention;
use super::sketch::{Sketch, check_on, inputs_for, open};
use crate::backend::Request;
use crate::error::Result;
use crate::ir::ops::{Binary, Conv, Pad, PadMode, Pool, PoolKind, ScatterND, Span, Unary, Window};
use crate::ir::{Graph, ValueId};
use crate::limits::RunContext;
use crate::options::DeviceKind;
use crate::pool::ThreadPool;
use crate::tensor::{DType, Dim, Input, Output, Tensor, TensorViewMut};

const SIZES: [&[i64]; 4] = [&[2, 7, 5], &[1], &[0, 4, 6], &[3, 8, 9]];
const CHANNELS: usize = 3;

/// Checks the graph's results on the CPU, and gives the names of the steps that a run takes.
#[track_caller]
fn steps(sketch: impl FnOnce(&mut Sketch) -> Result<Vec<ValueId>>) -> String {
    let mut s = Sketch::new(1);
    let outputs = sketch(&mut s).unwrap();
    let (graph, cpu) = (s.b.finish(&outputs), open(DeviceKind::Cpu));
    check_on(&*cpu, &graph, &SIZES, "");
    let (values, bindings) = inputs_for(&graph, &[1, 5]);
    let inputs = Vec::from_iter(values.into_iter().map(Input::Owned));
    let (mut outputs, mut trace) = (Vec::from_iter(outputs.iter().map(|_| Output::Owned(None))), Vec::new());
    let executable = cpu.compile(graph).unwrap();
    RunContext::with_current(|context| {
        let (inputs, outputs, bindings) = (&inputs, &mut outputs, &bindings);
        executable.run(Request { context, inputs, outputs, bindings, trace: Some(&mut trace) })
    })
    .unwrap();
    Vec::from_iter(trace.iter().filter_map(|step| step.name.split(' ').next())).join(" ")
}

fn image(s: &mut Sketch, channels: usize) -> ValueId {
    let dims = [s.size(), s.size(), s.size(), channels.into()];
    s.input(dims)
}

fn channels(s: &Sketch, x: ValueId) -> usize {
    s.b.dims(x)[CHANNELS].as_usize().unwrap()
}

fn same_size(kernel: usize) -> Window {
    Window { pads: vec![((kernel / 2).into(), (kernel / 2).into()); 2], ..Window::plain(&[kernel; 2]) }
}

fn conv(s: &mut Sketch, x: ValueId, outputs: usize, kernel: usize, groups: usize) -> Result<ValueId> {
    let weights = s.weights(&[outputs, channels(s, x) / groups, kernel, kernel]);
    s.b.apply(Conv { window: same_size(kernel), groups }, &[x, weights])
}

fn some_channels(s: &mut Sketch, x: ValueId, start: usize, len: usize) -> Result<ValueId> {
    s.b.slice(x, vec![Span { axis: CHANNELS, start: start.into(), step: 1, len: len.into() }])
}

/// `x` with its last element along the first axis replaced.
fn with_last_replaced(s: &mut Sketch, x: ValueId, by: ValueId) -> Result<ValueId> {
    let place = s.b.constant(Tensor::from_slice(&[1, 1], &[-1_i64])?);
    s.b.apply(ScatterND { combine: None }, &[x, place, by])
}

#[test]
fn parts_are_written_where_they_belong_and_read_there() {
    let ghost = |s: &mut Sketch| {
        let x = image(s, 5);
        let primary = conv(s, x, 20, 1, 1)?;
        let cheap = conv(s, primary, 20, 3, 20)?;
        let joined = s.b.concat(&[primary, cheap], CHANNELS)?;
        Ok(vec![conv(s, joined, 4, 1, 1)?])
    };
    assert_eq!(steps(ghost), "Conv Conv Conv");
    let nested = |s: &mut Sketch| {
        let x = image(s, 5);
        let parts = [conv(s, x, 3, 3, 1)?, conv(s, x, 17, 1, 1)?];
        let parts = [s.b.unary(Unary::Abs, x)?, s.b.concat(&parts, CHANNELS)?];
        Ok(vec![s.b.concat(&parts, CHANNELS)?])
    };
    assert_eq!(steps(nested), "Conv Conv Abs");
}

#[test]
fn a_dense_block_of_windows_grows_in_one_buffer() {
    let block = |s: &mut Sketch| {
        let x = image(s, 5);
        let mut parts = vec![conv(s, x, 16, 3, 1)?];
        for growth in [16, 9, 8] {
            let all = s.b.concat(&parts, CHANNELS)?;
            parts.push(conv(s, all, growth, 3, 1)?);
        }
        let all = s.b.concat(&parts, CHANNELS)?;
        let some = some_channels(s, all, 3, 40)?;
        Ok(vec![conv(s, some, 4, 3, 2)?])
    };
    assert_eq!(steps(block), "Conv Conv Conv Conv Conv");
}

#[test]
fn a_part_that_cannot_move_is_copied() {
    let joined = |is_output_too: bool| {
        move |s: &mut Sketch| {
            let x = image(s, 5);
            let part = conv(s, x, 6, 1, 1)?;
            let other = if is_output_too { conv(s, x, 2, 1, 1)? } else { x };
            let whole = s.b.concat(&[part, other], CHANNELS)?;
            Ok(if is_output_too { vec![whole, part] } else { vec![whole] })
        }
    };
    assert_eq!(steps(joined(false)), "Conv Concat");
    assert_eq!(steps(joined(true)), "Conv Conv Concat");
}

#[test]
fn slices_and_heads_are_read_where_they_lie() {
    let gated = |s: &mut Sketch| {
        let x = image(s, 12);
        let (first, second) = (some_channels(s, x, 0, 6)?, some_channels(s, x, 6, 6)?);
        let (first, second) = (conv(s, first, 6, 1, 1)?, s.b.unary(Unary::Abs, second)?);
        Ok(vec![first, second])
    };
    assert_eq!(steps(gated), "Conv Abs");
    for key_heads in [4, 2] {
        assert!(steps(|s| attention(s, 3, key_heads)).ends_with("MatMul Attention"));
    }
}

#[test]
fn a_small_slice_with_a_late_reader_does_not_keep_its_source() {
    let firsts = |layers: usize| {
        move |s: &mut Sketch| {
            let (mut x, mut firsts) = (s.input([1, 1, 2, 64]), Vec::new());
            for _ in 0..layers {
                x = conv(s, x, 64, 3, 64)?;
                firsts.push(some_channels(s, x, 0, 2)?);
            }
            firsts.into_iter().rev().map(|first| conv(s, first, 1, 1, 1)).collect()
        }
    };
    assert!(!steps(firsts(3)).contains("Slice"));
    assert!(steps(firsts(30)).matches("Slice").count() > 20);
}

#[test]
fn an_update_takes_over_the_buffer_unless_the_old_value_is_still_needed() {
    for is_read_later in [false, true] {
        let mut s = Sketch::new(0);
        let (x, row) = (s.input([6, 4]), s.input([1, 4]));
        let old = s.b.unary(Unary::Abs, x).unwrap();
        let new = with_last_replaced(&mut s, old, row).unwrap();
        let result = s.b.add(new, if is_read_later { old } else { x }).unwrap();
        let (graph, cpu) = (s.b.finish(&[result]), open(DeviceKind::Cpu));
        check_on(&*cpu, &graph, &[&[]], "");
        assert_eq!(cpu.compile(graph).unwrap().describe().contains("in place: ScatterND"), !is_read_later);
    }
}

#[test]
fn a_bad_index_leaves_a_callers_buffer_as_it_was() {
    const ROWS: usize = 2000;
    let mut s = Sketch::new(0);
    let (cache, new) = (s.input([ROWS]), s.input([ROWS]));
    let places = s.b.input(crate::tensor::TensorType::new(DType::I64, [ROWS, 1]));
    let updated = s.b.apply(ScatterND { combine: None }, &[cache, places, new]).unwrap();
    let executable = open(DeviceKind::Cpu).compile(s.b.finish(&[updated])).unwrap();
    assert!(executable.updates_in_place(0, 0) && !executable.updates_in_place(1, 0));

    let mut buffer = [0.0_f32; ROWS];
    for (first, expected) in [(1, 0.0), (0, 1.0)] {
        let mut outputs = [Output::Borrowed(TensorViewMut::from_slice(&[ROWS], &mut buffer).unwrap())];
        let places = Tensor::from_slice(&[ROWS, 1], &Vec::from_iter(first..first + ROWS as i64)).unwrap();
        let new = Tensor::from_slice(&[ROWS], &[1.0_f32; ROWS]).unwrap();
        let inputs = [Input::in_output(&outputs, 0).unwrap(), Input::Owned(new.into()), Input::Owned(places.into())];
        let outcome = RunContext::with_current(|context| {
            let (inputs, outputs, bindings) = (&inputs, &mut outputs, &Default::default());
            executable.run(Request { context, inputs, outputs, bindings, trace: None })
        });
        assert_eq!(outcome.is_ok(), first == 0);
        assert!(buffer.iter().all(|&x| x == expected));
    }
}

/// Layers on images of one size, with many joins, splits and updates between them, and values that are read again.
pub fn tangle(seed: u64, has_updates: bool) -> Graph {
    let mut s = Sketch::new(seed);
    let fixed = [2, 3, 5].map(Dim::from);
    let size = fixed.map(|size| if s.dice.one_in(2) { s.size() } else { size });
    let first = s.dice.pick(&[1, 4, 17]);
    let mut values = vec![s.input(size.into_iter().chain([first.into()]))];
    for _ in 0..s.dice.between(3, 12) {
        let value = layer(&mut s, &values, has_updates).unwrap();
        values.push(value);
    }
    let last = values.len() - 1;
    let outputs = Vec::from_iter((1..=last).filter(|&at| at == last || s.dice.one_in(5)).map(|at| values[at]));
    s.b.finish(&outputs)
}

fn layer(s: &mut Sketch, values: &[ValueId], has_updates: bool) -> Result<ValueId> {
    let [x, y] = [3, values.len()].map(|recent| s.dice.pick(&values[values.len().saturating_sub(recent)..]));
    let (width, outputs, dims) = (channels(s, x), s.dice.pick(&[1, 4, 16, 21]), s.b.dims(x).to_vec());
    let part_of = |s: &mut Sketch, whole: ValueId, len: usize| {
        let start = s.dice.between(0, channels(s, whole) - len);
        some_channels(s, whole, start, len)
    };
    match s.dice.between(0, 13) {
        0 => conv(s, x, outputs, 1, 1),
        1 => conv(s, x, outputs, 3, 1),
        2 => conv(s, x, width, 3, width),
        3 => s.b.unary(Unary::Abs, x),
        4 => s.b.apply(Pool { kind: PoolKind::Max, window: same_size(3), ceil_mode: false }, &[x]),
        5 | 6 if width + 2 * channels(s, y) < 100 => {
            let parts = [y, x, s.dice.pick(values)];
            s.b.concat(&parts[..s.dice.between(2, 3)], CHANNELS)
        }
        5..=7 => {
            let len = s.dice.between(1, width);
            part_of(s, x, len)
        }
        8 => {
            // The addend of a product, or an operand of its own.
            let len = s.dice.between(1, channels(s, y));
            let (product, other) = (s.dense(x, len)?, part_of(s, y, len)?);
            s.b.apply(s.dice.pick(&[Binary::Add, Binary::Mul]), &[product, other])
        }
        9 => {
            // Joined along another axis, and one half or a window across the seam taken again.
            let (axis, other) = (s.dice.between(0, 2), conv(s, y, width, 1, 1)?);
            let joined = s.b.concat(&[x, other], axis)?;
            let start = s.dice.pick(&[Dim::ZERO, dims[axis].clone(), dims[axis].floor_div(2)]);
            let joined = if s.dice.one_in(2) { s.b.unary(Unary::Neg, joined)? } else { joined };
            s.b.slice(joined, vec![Span { axis, start, step: 1, len: dims[axis].clone() }])
        }
        10 => {
            let moved = s.b.transpose(x, &[0, 2, 1, 3])?;
            let changed = s.b.softmax(moved, CHANNELS)?;
            s.b.transpose(changed, &[0, 2, 1, 3])
        }
        11 => {
            let rows = s.b.reshape(x, &[dims[..3].iter().product(), width.into()])?;
            let (first, second) = (s.dense(rows, outputs)?, s.b.unary(Unary::Neg, rows)?);
            let joined = s.b.concat(&[first, second], 1)?;
            s.b.reshape(joined, &[&dims[..3], &[(outputs + width).into()]].concat())
        }
        12 if has_updates => {
            // As a cache is updated: it grows by one, and its last entry is written.
            let mut pads = vec![(Dim::ZERO, Dim::ZERO); 4];
            pads[0].1 = Dim::ONE;
            let (zero, row) = (s.b.scalar(DType::F32, 0.0)?, s.b.scalar(DType::F32, 0.5)?);
            let grown = s.b.apply(Pad { mode: PadMode::Constant, pads }, &[x, zero])?;
            let row = s.b.broadcast(row, &[&[Dim::ONE], &dims[1..]].concat())?;
            let updated = with_last_replaced(s, grown, row)?;
            s.b.slice(updated, vec![Span { axis: 0, start: Dim::ONE, step: 1, len: dims[0].clone() }])
        }
        _ => s.b.slice(x, vec![Span { axis: CHANNELS, start: (width - 1).into(), step: -1, len: width.into() }]),
    }
}

/// `RANDOM_GRAPHS` sets their number.
#[test]
fn tangles_of_joins_splits_and_updates_keep_their_results() {
    let (count, cpu) =
        (std::env::var("RANDOM_GRAPHS").map_or(300, |text| text.parse().unwrap()), open(DeviceKind::Cpu));
    let mut in_place = 0;
    ThreadPool::new(2).install(|| {
        for seed in 0..count {
            let graph = tangle(seed, true);
            check_on(&*cpu, &graph, &SIZES, &format!("seed {seed}"));
            in_place += u64::from(cpu.compile(graph).unwrap().describe().contains("in place"));
        }
    });
    assert!(in_place > count / 2, "only {in_place} graphs have anything in place");
}
