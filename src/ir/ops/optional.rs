//! Values that may be absent. In a run, an optional that holds something is that value itself.

use serde::{Deserialize, Serialize};

use crate::error;
use crate::error::Result;
use crate::ir::{Builder, Evaluation, Inference, Operator, ValueId};
use crate::tensor::{DType, Number, Type, Value};

/// An optional of this content: the node's input, or nothing if it has none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MakeOptional {
    pub content: Type,
}

impl Operator for MakeOptional {
    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        if cx.input_count() == 0 { Ok(()) } else { cx.conforms(cx.ty(0)?, &self.content, &|_| false) }
    }

    fn infer(&self, _: &mut Inference<'_>) -> Result<Vec<Type>> {
        match &self.content {
            Type::Optional(_) => Err(error!(InvalidModel, "an optional cannot hold {}", self.content)),
            content => Ok(vec![Type::Optional(content.clone().into())]),
        }
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        Ok(vec![cx.inputs.first().cloned().unwrap_or(Value::None)])
    }

    fn folds(&self) -> bool {
        false
    }
}

/// Whether an optional holds something.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HasContent;

impl Operator for HasContent {
    fn check_stored(&self, cx: &mut Inference<'_>) -> Result<()> {
        cx.ty(0).map(drop)
    }

    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        cx.one(DType::Bool, Vec::new())
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        cx.compute(|_| Ok(Number::Int((!matches!(cx.inputs[0], Value::None)).into())))
    }
}

/// What an optional holds. An empty one fails the run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Content;

impl Operator for Content {
    fn infer(&self, cx: &mut Inference<'_>) -> Result<Vec<Type>> {
        match cx.ty(0)? {
            Type::Optional(content) => Ok(vec![(**content).clone()]),
            other => Err(error!(InvalidModel, "expected an optional, found {other}")),
        }
    }

    fn evaluate(&self, cx: &mut Evaluation<'_>) -> Result<Vec<Value>> {
        match &cx.inputs[0] {
            Value::None => Err(error!(InvalidData, "the optional is empty")),
            content => Ok(vec![content.clone()]),
        }
    }
}

impl Builder {
    /// True for anything but an optional.
    pub fn has_content(&mut self, value: ValueId) -> Result<ValueId> {
        match (self.ty(value), self.made_by::<MakeOptional>(value)) {
            (_, Some((_, content))) => self.scalar(DType::Bool, content.len() as f64),
            (Type::Optional(_), _) => self.apply(HasContent, &[value]),
            _ => self.scalar(DType::Bool, 1.0),
        }
    }

    /// Anything but an optional is its own content.
    pub fn content(&mut self, value: ValueId) -> Result<ValueId> {
        match (self.ty(value), self.made_by::<MakeOptional>(value)) {
            (_, Some((_, &[content]))) => Ok(content),
            (Type::Optional(_), _) => self.apply(Content, &[value]),
            _ => Ok(value),
        }
    }
}
