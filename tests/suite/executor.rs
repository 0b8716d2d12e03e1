//! The Executor's extensions: how many are made, when they are called and what they can change.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use onnxifi::executor::{Batch, Executor, Item, LoaderExtension, PostProcessor, PreProcessor};
use onnxifi::loader::Model;
use onnxifi::tensor::Tensor;
use onnxifi::{Error, ErrorKind, Result};

fn executor<'a>(images: usize, flags: &str) -> Executor<'a> {
    let files = ["c-examples/digits/sample-3.pgm", "c-examples/digits/sample-7.pgm"].into_iter().cycle().take(images);
    let arguments = ["test", "-m", "c-examples/digits/digits.onnx"].into_iter().chain(files).chain(flags.split(' '));
    Executor::new("test", arguments).unwrap()
}

/// Notes each call under its name.
struct Witness<'a>(&'static str, &'a Mutex<Vec<String>>);

impl Witness<'_> {
    fn note(&self, call: String) {
        self.1.lock().unwrap().push(format!("{} {call}", self.0));
    }
}

impl LoaderExtension for Witness<'_> {
    fn post_model_load(&mut self, mut model: Model) -> Result<Model> {
        self.note("load".into());
        model.signature.outputs[0].name = self.0.into();
        Ok(model)
    }

    fn begin_batch(&mut self, positions: Range<usize>) -> Result<()> {
        self.note(format!("begin {positions:?}"));
        Ok(())
    }

    fn end_batch(&mut self, positions: Range<usize>) -> Result<()> {
        self.note(format!("end {positions:?}"));
        Ok(())
    }
}

impl PreProcessor for Witness<'_> {
    fn process_inputs(&mut self, inputs: &mut [Tensor], _: &[Item]) -> Result<()> {
        self.note(format!("inputs {:?}", inputs[0].shape()));
        Ok(())
    }
}

impl PostProcessor for Witness<'_> {
    fn process_outputs(&mut self, batch: &Batch<'_>) -> Result<usize> {
        self.note(format!("output {} at {}", batch.signature.outputs[0].name, batch.items[0].position));
        Ok(batch.items.len())
    }
}

#[test]
fn extensions_are_called_in_order_and_their_counts_add_up() {
    let calls = &Mutex::default();
    let mut executor = executor(3, "-b 2 -j 1");
    for name in ["a", "b"] {
        executor.register_loader_extension(move || Witness(name, calls));
        executor.register_pre_processor(move || Witness(name, calls));
        executor.register_post_processor(move || Witness(name, calls));
    }
    assert_eq!(executor.execute_network().unwrap(), 6);
    let expected = [
        "load",
        "inputs [2, 1, 8, 8]",
        "begin 0..2",
        "output b at 0",
        "end 0..2",
        "inputs [1, 1, 8, 8]",
        "begin 2..3",
        "output b at 2",
        "end 2..3",
    ];
    assert_eq!(*calls.lock().unwrap(), expected.map(|call| [format!("a {call}"), format!("b {call}")]).concat());
}

#[test]
fn each_thread_has_its_own_instances_and_results_keep_their_order() {
    let (calls, made) = (Mutex::default(), AtomicUsize::new(0));
    let mut executor = executor(40, "-j 4");
    executor.register_post_processor(|| {
        made.fetch_add(1, Ordering::Relaxed);
        Witness("a", &calls)
    });
    assert_eq!(executor.execute_network().unwrap(), 40);
    assert_eq!(made.into_inner(), 4);
    let expected: Vec<_> = (0..40).map(|position| format!("a output probabilities at {position}")).collect();
    assert_eq!(calls.into_inner().unwrap(), expected);
}

/// Acts on the image at position 5.
struct AtFive(fn(&mut Tensor) -> Result<()>);

impl PreProcessor for AtFive {
    fn process_inputs(&mut self, inputs: &mut [Tensor], items: &[Item]) -> Result<()> {
        if items[0].position == 5 { self.0(&mut inputs[0]) } else { Ok(()) }
    }
}

#[test]
fn a_failure_on_one_thread_ends_all() {
    let failure = |act| {
        let mut executor = executor(60, "-j 3");
        executor.register_pre_processor(move || AtFive(act));
        executor.execute_network().unwrap_err().kind()
    };
    assert_eq!(failure(|_| Err(Error::new(ErrorKind::InvalidData, "no"))), ErrorKind::InvalidData);
    assert_eq!(failure(|_| panic!("no")), ErrorKind::Internal);
    // The model gets the tensor that the extension left.
    assert_eq!(failure(|input| input.reshaped(&[64]).map(|flat| *input = flat)), ErrorKind::MismatchingShape);
}
