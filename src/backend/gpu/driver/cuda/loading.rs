//! Finds NVIDIA's libraries and binds their functions.

use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use parking_lot::Mutex;

use crate::error;
use crate::error::Result;

/// Any of the libraries' opaque pointers.
pub(super) type Raw = usize;

/// Declares a table of a library's functions. Those under `checked` return a status, 0 for success, and each also
/// becomes a method that gives a failure to the table's own `failure(&self, call, status)`.
macro_rules! functions {
    (
        $table:ident
        checked { $($name:ident($($argument:ident: $type:ty),*);)* }
        $(plain { $($plain:ident($($plain_type:ty),*) -> $result:ty;)* })?
    ) => {
        #[allow(non_snake_case, reason = "the library's names")]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($type),*) -> i32,)*
            $($(pub $plain: unsafe extern "C" fn($($plain_type),*) -> $result,)*)?
        }

        #[allow(non_snake_case, dead_code, clippy::too_many_arguments, reason = "the library's functions")]
        impl $table {
            fn bind(library: &'static libloading::os::unix::Library) -> $crate::error::Result<Self> {
                use $crate::backend::gpu::driver::cuda::loading::symbol;
                // SAFETY: each type is the function's declaration in the library's header.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, stringify!($name))?,)*
                        $($($plain: symbol(library, stringify!($plain))?,)*)?
                    })
                }
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> $crate::error::Result<()> {
                // SAFETY: the caller keeps the function's own rules.
                match unsafe { (self.$name)($($argument),*) } {
                    0 => Ok(()),
                    status => Err(self.failure(stringify!($name), status)),
                }
            })*
        }
    };
}
pub(super) use functions;

/// # Safety
/// `F` is the type of the function `name`.
pub(super) unsafe fn symbol<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise, and the library is never unloaded.
    let found = unsafe { library.get::<F>(name) };
    found.map(|function| *function).map_err(|_| error!(DeviceUnavailable, "NVIDIA's library is too old to have {name}"))
}

/// The value that a call writes through its result pointer.
pub(super) fn written<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&raw mut value)?;
    Ok(value)
}

/// # Safety
/// `text` is null or ends with a NUL.
pub(super) unsafe fn text_at(text: *const std::ffi::c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { std::ffi::CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds a folder that holds NVIDIA's libraries or their pip wheels. The latest is searched first.
pub fn add_library_folder(folder: &Path) {
    let mut folders = FOLDERS.lock();
    let folder = std::path::absolute(folder).unwrap_or_default();
    folders.retain(|known| *known != folder);
    folders.insert(0, folder);
}

/// Loads the first of `names` that can be found, for good: these libraries start threads and cannot be unloaded.
///
/// A copy that the process already has wins. Wheels come before the system, since a framework that is imported later
/// gets whichever copy has the name and expects its own wheel's.
pub(super) fn find(names: &[String]) -> Result<&'static Library> {
    let in_folders = || {
        let mut paths = folders().into_iter().flat_map(|folder| names.iter().map(move |name| folder.join(name)));
        paths.find_map(|path| path.is_file().then(|| load_with_builtins(&path))?)
    };
    let by_name = |flags| names.iter().find_map(|name| load(Path::new(name), flags));
    by_name(libc::RTLD_NOLOAD).or_else(in_folders).or_else(|| by_name(0)).ok_or_else(|| {
        error!(
            DeviceUnavailable,
            "found no {}; install it, or name its folder in the option cuda_library_folder",
            names.join(" or ")
        )
    })
}

pub(super) fn load(path: &Path, flags: i32) -> Option<&'static Library> {
    // SAFETY: NVIDIA's libraries may be loaded from any thread.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) }.ok()?;
    log::debug!("loaded {}", path.display());
    Some(Box::leak(Box::new(library)))
}

/// NVRTC opens its second half by name, and some of its wheels have no search path that leads there.
fn load_with_builtins(path: &Path) -> Option<&'static Library> {
    if name_starts_with(path, "libnvrtc.") {
        for builtins in entries(path.parent()?).filter(|entry| name_starts_with(entry, "libnvrtc-builtins.so.")) {
            load(&builtins, 0);
        }
    }
    load(path, 0)
}

fn folders() -> Vec<PathBuf> {
    let mut roots = FOLDERS.lock().clone();
    for environment in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os) {
        let libraries = Path::new(&environment).join("lib");
        let pythons = entries(&libraries).filter(|entry| name_starts_with(entry, "python"));
        roots.extend(pythons.map(|python| python.join("site-packages")));
        roots.push(libraries);
    }
    roots.extend(std::env::var_os("CUDA_HOME").map(|toolkit| Path::new(&toolkit).join("lib64")));
    let with_wheels = |root: PathBuf| entries(&root.join("nvidia")).map(|wheel| wheel.join("lib")).chain([root]);
    roots.into_iter().filter(|root| root.is_absolute()).flat_map(with_wheels).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name_starts_with(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}
