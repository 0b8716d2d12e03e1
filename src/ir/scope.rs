//! Builds a region, and brings in the values that it reads from the graph around it.

use std::collections::{HashMap, HashSet};
use std::ops::{Deref, DerefMut};

use super::ops::{MakeOptional, MakeSequence, Sizes};
use super::{Builder, Region, ValueId};
use crate::error::Result;
use crate::tensor::{Dim, Symbol};

/// A region under construction. It dereferences to the region's own [`Builder`].
pub struct Scope<'a> {
    outer: &'a Builder,
    inner: Builder,
    captures: Vec<ValueId>,
    brought: HashMap<ValueId, ValueId>,
}

/// A finished region, and the outer values that its last inputs stand for.
pub struct Closure {
    pub region: Region,
    pub captures: Vec<ValueId>,
}

impl Deref for Scope<'_> {
    type Target = Builder;
    fn deref(&self) -> &Builder {
        &self.inner
    }
}

impl DerefMut for Scope<'_> {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.inner
    }
}

impl<'a> Scope<'a> {
    /// Add the region's own inputs before capturing anything.
    pub fn within(outer: &'a Builder) -> Self {
        Self { outer, inner: outer.nested(), captures: Vec::new(), brought: HashMap::new() }
    }

    /// The region's name for a value of the outer graph. What is known at load time is made again inside, so that it
    /// stays known.
    pub fn capture(&mut self, value: ValueId) -> Result<ValueId> {
        if let Some(&known) = self.brought.get(&value) {
            return Ok(known);
        }
        let outer = self.outer;
        let is_transparent = |op: &dyn super::Operator| {
            op.downcast::<Sizes>().is_some()
                || op.downcast::<MakeSequence>().is_some()
                || op.downcast::<MakeOptional>().is_some()
        };
        let inner = if let Some(tensor) = outer.as_constant(value) {
            self.inner.constant(tensor.clone())
        } else if let Some(node) = outer.producer(value).filter(|node| is_transparent(&*node.op)) {
            let inputs = node.inputs.iter().map(|&input| self.capture(input)).collect::<Result<Vec<_>>>()?;
            self.inner.add_node(node.op.clone(), &inputs)?[0]
        } else {
            self.captures.push(value);
            self.inner.input(outer.ty(value).clone())
        };
        self.brought.insert(value, inner);
        Ok(inner)
    }

    pub fn close(self, outputs: &[ValueId]) -> Closure {
        Closure { region: self.inner.finish(outputs).into(), captures: self.captures }
    }
}

/// The symbols that have a meaning only inside a region.
pub(super) struct LocalSymbols(HashSet<Symbol>);

impl LocalSymbols {
    pub(super) fn of(region: &Region) -> Self {
        let bound = region.nodes().iter().flat_map(|node| node.op.binds());
        Self(region.input_symbols().iter().chain(bound).copied().collect())
    }

    pub(super) fn appear_in(&self, dim: &Dim) -> bool {
        let mut found = false;
        dim.for_each_symbol(&mut |symbol| found |= self.0.contains(&symbol));
        found
    }
}
