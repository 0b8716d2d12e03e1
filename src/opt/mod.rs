//! Graph optimizations.

mod lower;
mod rewriter;

pub use lower::lower;
pub use rewriter::{Rewriter, Rule, rewrite};
