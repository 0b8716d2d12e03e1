//! The default place of the files that the library keeps.

use std::env;
use std::path::PathBuf;

/// `glow-onnxifi` in the user's cache folder, if the user has one.
pub fn cache_folder() -> Option<PathBuf> {
    let absolute = |variable| env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")))?.join("glow-onnxifi"))
}
