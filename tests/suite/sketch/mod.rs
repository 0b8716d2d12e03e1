//! Builds graphs on seeded data, and compares a device's run of them with the interpreter's.

mod random;

use onnxifi::backend::{self, Backend, Executable, Request, interpreter};
use onnxifi::error::Result;
use onnxifi::ir::ops::{Conv, Epilogue, Window};
use onnxifi::ir::{Builder, Graph, ValueId};
use onnxifi::options::{DeviceKind, Options};
use onnxifi::tensor::{Bindings, DType, Dim, Input, Number, Output, Tensor, TensorType, Value};

pub use random::random_graph;

/// A small seeded generator (SplitMix64), so that a failing seed can be run again.
pub struct Dice(pub u64);

impl Dice {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    pub fn between(&mut self, low: usize, high: usize) -> usize {
        low + (self.next() % (high - low + 1) as u64) as usize
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.between(1, odds) == 1
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() - 1)].clone()
    }

    /// Floats between `-scale` and `scale`, integers from 0 to below `scale`, or fair booleans.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize], scale: f64) -> Tensor {
        let element = |_| {
            let unit = (self.next() >> 11) as f64 / (1u64 << 53) as f64;
            Ok(Number::Float(match dtype {
                DType::Bool => unit.round(),
                _ if dtype.is_float() => (2.0 * unit - 1.0) * scale,
                _ => (unit * scale).floor(),
            }))
        };
        Tensor::from_fn(dtype, shape, element).unwrap()
    }
}

/// A graph under construction, with dice for its weights.
pub struct Sketch {
    pub b: Builder,
    pub dice: Dice,
}

impl Sketch {
    pub fn new(seed: u64) -> Self {
        Self { b: Builder::new(), dice: Dice(seed) }
    }

    pub fn size(&mut self) -> Dim {
        self.b.new_input_size().into()
    }

    pub fn input(&mut self, dims: impl IntoIterator<Item = impl Into<Dim>>) -> ValueId {
        self.b.input(TensorType::new(DType::F32, dims))
    }

    pub fn weights(&mut self, shape: &[usize]) -> ValueId {
        let fan_in = shape.iter().skip(1).product::<usize>().max(1);
        let tensor = self.dice.tensor(DType::F32, shape, 1.0 / (fan_in as f64).sqrt());
        self.b.constant(tensor)
    }

    /// A convolution of channels-first data, as an importer builds it.
    pub fn conv(&mut self, x: ValueId, weights: ValueId, window: Window, groups: usize) -> Result<ValueId> {
        let x = self.b.channels_last(x)?;
        let y = self.b.apply(Conv { window, groups, epilogue: Epilogue::default() }, &[x, weights])?;
        self.b.channels_first(y)
    }

    /// A product with new weights, plus a bias.
    pub fn dense(&mut self, x: ValueId, columns: usize) -> Result<ValueId> {
        let depth = self.b.dims(x).last().and_then(Dim::as_usize).unwrap_or(1);
        let (weights, bias) = (self.weights(&[depth, columns]), self.weights(&[columns]));
        let product = self.b.matmul(x, weights)?;
        self.b.add(product, bias)
    }
}

pub fn open(kind: DeviceKind) -> std::sync::Arc<dyn Backend> {
    backend::open(kind, &Options::default()).unwrap()
}

/// Seeded inputs with the graph's symbols set to `sizes`, in turn.
pub fn inputs_for(graph: &Graph, sizes: &[i64]) -> (Vec<Value>, Bindings) {
    let (mut dice, mut bindings) = (Dice(7), Bindings::default());
    graph.input_symbols().iter().zip(sizes.iter().cycle()).for_each(|(&symbol, &size)| bindings.bind(symbol, size));
    let input = |&value| dice.tensor(graph.dtype(value), &bindings.shape(graph.dims(value)).unwrap(), 2.0).into();
    (graph.inputs().iter().map(input).collect(), bindings)
}

pub fn run(executable: &dyn Executable, inputs: &[Value], bindings: &Bindings, outputs: usize) -> Result<Vec<Value>> {
    let inputs: Vec<Input<'_>> = inputs.iter().cloned().map(Input::Owned).collect();
    let mut outputs: Vec<Output<'_>> = (0..outputs).map(|_| Output::Owned(None)).collect();
    executable.run(Request { inputs: &inputs, outputs: &mut outputs, bindings, trace: None })?;
    Ok(outputs.into_iter().filter_map(Output::into_value).collect())
}

/// Why two results differ by more than `tolerance` times the largest expected value, if they do.
pub fn difference(found: &Result<Vec<Value>>, expected: &Result<Vec<Value>>, tolerance: f64) -> Option<String> {
    let (Ok(found), Ok(expected)) = (found, expected) else {
        let kinds = [found, expected].map(|result| result.as_ref().err().map(|error| error.kind()));
        return (kinds[0] != kinds[1]).then(|| format!("gave {found:?}, not {expected:?}"));
    };
    found.iter().zip(expected).enumerate().find_map(|(output, (found, expected))| {
        let (found, expected) = (found.tensor().unwrap(), expected.tensor().unwrap());
        if (found.dtype(), found.shape()) != (expected.dtype(), expected.shape()) {
            return Some(format!("output {output} is {found:?}, not {expected:?}"));
        }
        let (found, expected) = (found.floats().unwrap(), expected.floats().unwrap());
        let largest = expected.iter().filter(|x| x.is_finite()).fold(1.0f64, |largest, x| largest.max(x.abs()));
        let agree = |x: f64, y: f64| x == y || (x - y).abs() <= tolerance * largest || (x.is_nan() && y.is_nan());
        let at = (0..found.len()).find(|&at| !agree(found[at], expected[at]))?;
        Some(format!("element {at} of output {output} is {}, not {}", found[at], expected[at]))
    })
}

/// Compiles once and compares with the unoptimized interpreter at each set of sizes.
#[track_caller]
pub fn check_on(backend: &dyn Backend, graph: &Graph, sizes: &[&[i64]], context: &str) {
    check_within(1e-4, backend, graph, sizes, context);
}

/// [`check_on`] for a backend that has been allowed to round.
#[track_caller]
pub fn check_within(tolerance: f64, backend: &dyn Backend, graph: &Graph, sizes: &[&[i64]], context: &str) {
    let compiled = backend.compile(graph.clone()).unwrap_or_else(|error| panic!("{context}: {error}\n{graph}"));
    for sizes in sizes {
        let (inputs, bindings) = inputs_for(graph, sizes);
        let found = run(&*compiled, &inputs, &bindings, graph.outputs().len());
        if let Some(fault) = difference(&found, &interpreter::evaluate(graph, &inputs), tolerance) {
            panic!("{context}, sizes {sizes:?}: {fault}\n{graph}\nwas compiled to\n{}", compiled.describe());
        }
    }
}
