//! The importers, one family of operators a file.

mod activation;

use super::node::Node;
use super::rules::{Outputs, Rule};

/// Every table of rules, with its domain.
pub const FAMILIES: &[(&str, &[Rule])] = &[
    // One family a line.
    ("", activation::RULES),
];
