//! Writes files so that nobody ever sees half of one.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{BufWriter, Write};
use std::path::Path;

use crate::error;
use crate::error::Result;

/// Writes `pieces` under a temporary name beside `path`, and renames that.
pub(crate) fn replace_file(path: &Path, pieces: &mut dyn Iterator<Item = &[u8]>) -> Result<()> {
    let temporary = path.with_added_extension(format!("{:x}.tmp", RandomState::new().hash_one(())));
    let mut write = || {
        let mut file = BufWriter::new(File::create_new(&temporary)?);
        for piece in &mut *pieces {
            file.write_all(piece)?;
        }
        file.into_inner()?.sync_all()?;
        fs::rename(&temporary, path)
    };
    write().map_err(|cause| {
        // It may never have been made.
        let _ = fs::remove_file(&temporary);
        error!(Io, "cannot write {}: {cause}", path.display())
    })
}
