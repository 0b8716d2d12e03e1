//! Finds the importer for an operator.

use std::collections::HashMap;

use once_cell::sync::Lazy;

use super::node::Node;
use super::ops::{CAFFE2, FAMILIES};
use super::proto::OperatorSetIdProto;
use crate::check;
use crate::error::Result;
use crate::ir::{Builder, ValueId};
use crate::loader::{OPSETS, caffe2};

/// A node's results in order. The list may end after the last one that [`Node::wants`].
pub type Outputs = Vec<ValueId>;

/// How to import one operator, from version `since` of its domain until a later rule takes over.
pub struct Rule {
    pub name: &'static str,
    pub since: i64,
    pub import: fn(&Node<'_>, &mut Builder) -> Result<Outputs>,
}

impl Rule {
    pub const fn new(name: &'static str, since: i64, import: fn(&Node<'_>, &mut Builder) -> Result<Outputs>) -> Self {
        Self { name, since, import }
    }
}

pub fn find(domain: &str, name: &str, version: i64) -> Option<&'static Rule> {
    static BY_NAME: Lazy<HashMap<&str, Vec<(&str, &Rule)>>> = Lazy::new(|| {
        let mut table: HashMap<_, Vec<_>> = HashMap::new();
        for (domain, rules) in FAMILIES {
            rules.iter().for_each(|rule| table.entry(rule.name).or_default().push((*domain, rule)));
        }
        table
    });
    if domain == caffe2::host_onnx::DOMAIN {
        return caffe2::has_operator(name).then_some(&CAFFE2);
    }
    let applicable = BY_NAME.get(name)?.iter().filter(|(home, rule)| *home == domain && rule.since <= version);
    applicable.map(|(_, rule)| *rule).max_by_key(|rule| rule.since)
}

/// The default domain has two names.
pub fn canonical(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

/// The version that `imports` ask of a domain.
pub fn version_of(imports: &[OperatorSetIdProto], domain: &str) -> Option<i64> {
    imports.iter().filter(|import| canonical(import.domain()) == domain).map(OperatorSetIdProto::version).max()
}

/// Fails if operators may have changed their meaning since the rules were written.
pub fn check_version(domain: &str, version: i64) -> Result<()> {
    let name = if domain.is_empty() { "ai.onnx" } else { domain };
    let newest = OPSETS.iter().find(|(known, _)| *known == name).map_or(i64::MAX, |(_, newest)| *newest);
    check!(version >= 1, InvalidModel, "expected version 1 or later of {name}, found {version}")?;
    check!(version <= newest, UnsupportedVersion, "{name} is supported up to opset {newest}, the model has {version}")
}
