//! An Executor with an extension of each kind.
//!
//! ```sh
//! cargo run --example extensions -- -m c-examples/digits/digits.onnx c-examples/digits
//! ```

use std::process::ExitCode;

use onnxifi::Result;
use onnxifi::executor::{Batch, Executor, Item, LoaderExtension, PostProcessor, PreProcessor};
use onnxifi::loader::Model;
use onnxifi::tensor::{DType, Number, Tensor};

/// Looks at the graph before it is compiled. It could return another.
struct CountNodes;

impl LoaderExtension for CountNodes {
    fn post_model_load(&mut self, model: Model) -> Result<Model> {
        println!("the graph has {} nodes", model.graph.nodes().len());
        Ok(model)
    }
}

/// Keeps the values of the first input within a limit.
struct Clip(f64);

impl PreProcessor for Clip {
    fn process_inputs(&mut self, inputs: &mut [Tensor], _items: &[Item]) -> Result<()> {
        let values = inputs[0].floats()?;
        let clipped = |at: usize| Ok(Number::Float(values[at].clamp(-self.0, self.0)));
        inputs[0] = Tensor::from_fn(DType::F32, inputs[0].shape(), clipped)?;
        Ok(())
    }
}

/// Prints each image's best class.
struct PrintBest;

impl PostProcessor for PrintBest {
    fn process_outputs(&mut self, batch: &Batch<'_>) -> Result<usize> {
        for (row, item) in batch.items.iter().enumerate() {
            let scores = batch.output_for(0, row)?.floats()?;
            let best = (0..scores.len()).max_by(|&a, &b| scores[a].total_cmp(&scores[b]));
            println!("{} is class {}", item.path().display(), best.unwrap_or_default());
        }
        Ok(0)
    }
}

fn main() -> Result<ExitCode> {
    let mut executor = Executor::new("extensions", std::env::args_os()).unwrap_or_else(|error| error.exit());
    executor.register_loader_extension(|| CountNodes);
    executor.register_pre_processor(|| Clip(2.5));
    executor.register_post_processor(|| PrintBest);
    let faults = executor.execute_network()?;
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
