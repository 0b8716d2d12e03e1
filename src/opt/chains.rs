//! Joins neighbouring elementwise operators into chains.

use super::{Rewriter, Rule};
use crate::ir::ops::{Chain, Step};
use crate::ir::{Node, ValueId};

pub(super) const RULES: &[Rule] = &[extend_chain];

/// Keeps a chain's live blocks within the first-level cache.
const MAX_STEPS: usize = 24;
const MAX_INPUTS: usize = 8;

/// A chain with the values that it reads.
struct Applied {
    steps: Vec<Step>,
    inputs: Vec<ValueId>,
}

impl Applied {
    fn of(g: &Rewriter, node: &Node) -> Option<Self> {
        let chain = Chain::of(&*node.op, node.inputs.len(), g.dtype(*node.outputs.first()?))?;
        let is_numeric = node.inputs.iter().all(|&input| g.dtype(input).is_numeric());
        is_numeric.then(|| Self { steps: chain.steps, inputs: node.inputs.clone() })
    }

    fn reads_of(&self, value: ValueId) -> usize {
        self.steps
            .iter()
            .flat_map(|step| &step.operands)
            .filter(|&&operand| self.inputs.get(operand) == Some(&value))
            .count()
    }

    /// This chain after `earlier`, which computes its input `value`.
    fn after(&self, earlier: &Self, value: ValueId) -> Self {
        let mut inputs = Vec::new();
        for &input in earlier.inputs.iter().chain(&self.inputs) {
            if input != value && !inputs.contains(&input) {
                inputs.push(input);
            }
        }
        let own_first_step = inputs.len() + earlier.steps.len();
        let renumbered = |chain: &Self, first_step: usize| -> Vec<Step> {
            let operand = |&operand: &usize| match chain.inputs.get(operand) {
                Some(input) => inputs.iter().position(|known| known == input).unwrap_or(own_first_step - 1),
                None => first_step + operand - chain.inputs.len(),
            };
            chain
                .steps
                .iter()
                .map(|step| Step { operands: step.operands.iter().map(operand).collect(), ..*step })
                .collect()
        };
        Self { steps: [renumbered(earlier, inputs.len()), renumbered(self, own_first_step)].concat(), inputs }
    }
}

fn extend_chain(g: &mut Rewriter, node: &Node) -> Option<ValueId> {
    // A smaller operand stays outside, where it is computed once instead of for each position that it stretches to.
    let absorb_one = |chain: &Applied| {
        let candidates = chain.inputs.iter().copied();
        candidates
            .filter(|&input| g.dims(input) == g.dims(node.output()) && g.uses(input) <= chain.reads_of(input))
            .find_map(|input| {
                let longer = chain.after(&Applied::of(g, g.producer(input)?)?, input);
                (longer.steps.len() <= MAX_STEPS && longer.inputs.len() <= MAX_INPUTS).then_some(longer)
            })
    };
    let longest = std::iter::successors(absorb_one(&Applied::of(g, node)?), absorb_one).last()?;
    g.apply(Chain { steps: longest.steps }, &longest.inputs).ok()
}
