//! Elementwise operators, alone or in chains.

use smallvec::SmallVec;

use crate::backend::cpu::kernel::{Binding, Kernel, Site};
use crate::error::Result;
use crate::ir::ops::Chain;
use crate::kernels::elementwise::{Operand, Parameter, Program};

pub(super) const BINDINGS: &[Binding] = &[Binding { accepts: |site| program(site).is_some(), prepare }];

fn program(site: &Site<'_>) -> Option<Program> {
    let inputs = &site.node.inputs;
    let chain = Chain::of(&*site.node.op, inputs.len(), site.graph.dtype(*site.node.outputs.first()?))?;
    let parameter = |&input| Parameter { dtype: site.graph.dtype(input), constant: site.graph.as_scalar(input) };
    Program::new(&chain, &inputs.iter().map(parameter).collect::<Vec<_>>())
}

fn prepare(site: &Site<'_>) -> Result<Kernel> {
    let program = program(site).expect("the binding accepted this node");
    Ok(Kernel::new(move |call| {
        let inputs = call.inputs.iter().map(|input| Operand { shape: input.shape(), bytes: input.bytes() });
        let output = &mut call.outputs[0];
        program.run(output.shape(), &inputs.collect::<SmallVec<[_; 8]>>(), output.bytes_mut())
    }))
}
