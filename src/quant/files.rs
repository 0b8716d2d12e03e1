//! Where profiles are kept.

use std::path::{Path, PathBuf};

use crate::error;
use crate::error::Result;

fn is_one_of(setting: &str, words: &[&str]) -> bool {
    words.iter().any(|word| setting.eq_ignore_ascii_case(word))
}

/// Whether the value of `dump_profile` or `load_profile` turns it on.
pub(super) fn is_set(setting: &str) -> bool {
    !is_one_of(setting, &["", "0", "false", "no", "off"])
}

/// The file that such a value stands for, given the model's hash.
pub(super) fn profile_path(setting: &str, hash: u64) -> Result<PathBuf> {
    let (path, name) = (Path::new(setting), format!("glow-profile-{hash:016x}.yaml"));
    if is_one_of(setting, &["1", "true", "yes", "on"]) {
        let folder = crate::options::cache_folder();
        let homeless = || error!(InvalidOption, "there is no home folder for profiles: name a folder instead");
        return Ok(folder.ok_or_else(homeless)?.join("profiles").join(name));
    }
    let is_yaml = path.extension().and_then(|end| end.to_str()).is_some_and(|end| is_one_of(end, &["yaml", "yml"]));
    let is_file = if path.exists() { !path.is_dir() } else { is_yaml };
    Ok(if is_file { path.to_owned() } else { path.join(name) })
}
