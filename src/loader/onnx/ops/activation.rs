//! Activation functions.

use super::{Node, Outputs, Rule};
use crate::error::Result;
use crate::ir::Builder;
use crate::ir::ops::Unary;

pub(super) const RULES: &[Rule] = &[Rule::new("LeakyRelu", 1, leaky_relu)];

fn leaky_relu(n: &Node<'_>, b: &mut Builder) -> Result<Outputs> {
    Ok(vec![b.unary(Unary::LeakyRelu { alpha: n.attr_or("alpha", 0.01)? }, n.input(0)?)?])
}
