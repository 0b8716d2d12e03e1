//! Conditions on sizes that only a run can decide.

use std::borrow::Cow;
use std::sync::Arc;

use super::Operands;
use crate::error;
use crate::error::{Context, Result};
use crate::tensor::{Bindings, Dim};

/// How a found size must relate to the expected one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Relation {
    Equal,
    AtMost,
    AtLeast,
    EqualOrOne,
}

/// A condition that a node needs of a run's sizes.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Requirement {
    /// What is being measured, as in "the input's channel count".
    pub subject: Cow<'static, str>,
    pub found: Dim,
    pub relation: Relation,
    pub expected: Dim,
    /// The text of the node's [`Origin`](super::Origin), which only messages need.
    pub origin: Arc<str>,
    /// What that node reads, for messages too.
    #[serde(skip)]
    pub operands: Option<Arc<Operands>>,
}

impl Requirement {
    /// Whether the condition holds in every run, or in none; `None` if that depends on the run.
    pub(super) fn decide(&self) -> Option<bool> {
        let (found, expected) = (&self.found, &self.expected);
        let at_most = |a: &Dim, b: &Dim| a.is_at_most(b).then_some(true).or((b + 1).is_at_most(a).then_some(false));
        let equal = |a: &Dim, b: &Dim| a.equals(b).as_fixed().map(|equal| equal == 1);
        match self.relation {
            Relation::Equal => equal(found, expected),
            Relation::AtMost => at_most(found, expected),
            Relation::AtLeast => at_most(expected, found),
            // Most operands broadcast so, and comparing a symbolic size with 1 is slow.
            Relation::EqualOrOne if found.is_one() || found == expected && !found.is_intractable() => Some(true),
            Relation::EqualOrOne => match (equal(found, expected), equal(found, &Dim::ONE)) {
                (Some(true), _) | (_, Some(true)) => Some(true),
                (Some(false), Some(false)) => Some(false),
                _ => None,
            },
        }
    }

    pub(super) fn describe(&self, expected: &Dim, found: &Dim) -> String {
        let wanted = match self.relation {
            Relation::Equal => format!("{expected}"),
            Relation::AtMost => format!("at most {expected}"),
            Relation::AtLeast => format!("at least {expected}"),
            Relation::EqualOrOne => format!("{expected} or 1"),
        };
        format!("{}: expected {wanted}, found {found}", self.subject)
    }

    pub fn check(&self, bindings: &Bindings) -> Result<()> {
        let value = |dim| bindings.integer(dim).within(|| &self.origin);
        let (found, expected) = (value(&self.found)?, value(&self.expected)?);
        let holds = match self.relation {
            Relation::Equal => found == expected,
            Relation::AtMost => found <= expected,
            Relation::AtLeast => found >= expected,
            Relation::EqualOrOne => found == expected || found == 1,
        };
        if holds {
            return Ok(());
        }
        let fault = self.describe(&expected.into(), &found.into());
        let cause =
            self.operands.as_ref().map(|operands| operands.explain_run([&self.found, &self.expected], bindings));
        Err(error!(MismatchingShape, "{}: {fault}{}", self.origin, cause.unwrap_or_default()))
    }
}
