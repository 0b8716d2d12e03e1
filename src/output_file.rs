//! Writes files so that nobody ever sees half of one.

use std::fs::{self, File, Metadata};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::error;
use crate::error::Result;

type Pieces<'a, 'b> = &'a mut dyn Iterator<Item = &'b [u8]>;

/// Writes `pieces` under a temporary name beside the file, and renames that. A link keeps pointing at the file, and the
/// file keeps its permissions. A pipe or a device, such as `/dev/stdout`, is written to and never replaced.
pub(crate) fn replace_file(path: &Path, pieces: Pieces<'_, '_>) -> Result<()> {
    let written = match path.metadata() {
        Ok(old) if old.is_file() => path.canonicalize().and_then(|target| replace(&target, Some(old), pieces)),
        Ok(_) => File::create(path).and_then(|file| fill(file, pieces)).map(drop),
        Err(_) => replace(path, None, pieces),
    };
    written.map_err(|cause| error!(Io, "cannot write {}: {cause}", path.display()))
}

fn replace(path: &Path, old: Option<Metadata>, pieces: Pieces<'_, '_>) -> io::Result<()> {
    let temporary = path.with_file_name(format!(".{:x}.tmp", RandomState::new().hash_one(())));
    let file = File::create_new(&temporary)?;
    // Some file systems have no permissions to set.
    let _ = old.map(|old| file.set_permissions(old.permissions()));
    let written = fill(file, pieces).and_then(|file| file.sync_all()).and_then(|()| fs::rename(&temporary, path));
    written.inspect_err(|_| drop(fs::remove_file(&temporary)))
}

fn fill(file: File, pieces: Pieces<'_, '_>) -> io::Result<File> {
    let mut writer = BufWriter::new(file);
    for piece in pieces {
        writer.write_all(piece)?;
    }
    Ok(writer.into_inner()?)
}
