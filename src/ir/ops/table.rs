//! Large attributes that an operator prepares once.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

/// Equal only to its own clones, and left out of a graph's text.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Table<T>(Arc<T>);

impl<T> From<T> for Table<T> {
    fn from(content: T) -> Self {
        Self(Arc::new(content))
    }
}

impl<T> Deref for Table<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Clone for Table<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> PartialEq for Table<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
