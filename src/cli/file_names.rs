//! Names for the files that hold results.

use std::collections::HashMap;

/// Makes the names of files from those of images and outputs, never the same one twice.
#[derive(Default)]
pub struct FileNames(HashMap<String, usize>);

impl FileNames {
    /// Leaves room for an extension within the 255 bytes that file systems allow.
    const LONGEST: usize = 200;

    pub fn unique(&mut self, stem: &str) -> String {
        let stem = &stem[..stem.floor_char_boundary(Self::LONGEST)];
        // Some file systems ignore case.
        let uses = self.0.entry(stem.to_lowercase()).and_modify(|uses| *uses += 1).or_insert(1);
        if *uses == 1 {
            stem.to_owned()
        } else {
            let next = format!("{stem}-{uses}");
            self.unique(&next)
        }
    }
}

/// An output's name as a part of a file's name.
pub fn file_safe(name: &str) -> String {
    name.replace(|c: char| !c.is_alphanumeric(), "_")
}
