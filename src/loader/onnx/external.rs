//! Tensor data that lies in files beside the model.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::proto::StringStringEntryProto;
use crate::error::{Context, Result};
use crate::loader::LoadOptions;
use crate::tensor::FileRange;
use crate::{check, error};

/// The files of one model's folder, each opened once.
pub struct ExternalData {
    folder: Option<PathBuf>,
    model: Option<PathBuf>,
    files: Mutex<HashMap<String, Arc<File>>>,
}

impl ExternalData {
    pub fn new(options: &LoadOptions) -> Self {
        // The folder of a bare file name is the empty path.
        let folder = options.folder.as_ref().map(|folder| Path::new(".").join(folder));
        Self { folder, model: options.file.clone(), files: Mutex::default() }
    }

    /// The bytes that a tensor's `external_data` entries point to. `expected` stands in for a missing length.
    pub fn locate(&self, entries: &[StringStringEntryProto], expected: usize) -> Result<FileRange> {
        let entry = |key: &str| entries.iter().find(|entry| entry.key() == key).map(StringStringEntryProto::value);
        let number = |key: &str, default: usize| {
            let invalid = |text| error!(InvalidModel, "expected a number as the external {key}, found {text:?}");
            entry(key).map_or(Ok(default), |text| text.parse().map_err(|_| invalid(text)))
        };
        let location = entry("location").ok_or_else(|| error!(InvalidModel, "the external data has no location"))?;
        let (offset, length) = (number("offset", 0)?, number("length", expected)?);

        let mut files = self.files.lock();
        if !files.contains_key(location) {
            files.insert(location.to_owned(), Arc::new(self.open(location)?));
        }
        let range = FileRange::new(Arc::clone(&files[location]), offset as u64, length);
        range.within(|| format!("the external file {location:?}"))
    }

    /// Forgets the open files, and tells whether there were any.
    pub fn close(&mut self) -> bool {
        self.files.get_mut().drain().count() > 0
    }

    fn open(&self, location: &str) -> Result<File> {
        let folder = self.folder.as_ref().ok_or_else(|| {
            error!(InvalidModel, "its data is in the file {location:?}, but the model was given without a folder")
        })?;
        let outside = || error!(InvalidModel, "the external file {location:?} is outside the model's folder");
        let descends = |part| matches!(part, std::path::Component::Normal(_) | std::path::Component::CurDir);
        if !Path::new(location).components().all(descends) {
            return Err(outside());
        }
        let unreadable = |cause| error!(Io, "cannot read the external file {location:?}: {cause}");
        // Resolving both paths also keeps symbolic links from leading out.
        let path = folder.join(location).canonicalize().map_err(unreadable)?;
        let model = self.model.as_ref().and_then(|model| model.canonicalize().ok());
        let is_beside_model = model.is_some_and(|model| model.parent() == path.parent());
        if !is_beside_model && !path.starts_with(folder.canonicalize().map_err(unreadable)?) {
            return Err(outside());
        }
        check!(path.is_file(), InvalidModel, "the external location {location:?} is not a regular file")?;
        File::open(path).map_err(unreadable)
    }
}
