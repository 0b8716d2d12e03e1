//! Everything that depends on the operating system. Each file holds one subject, for Linux, macOS and Windows.

#![allow(unsafe_code, reason = "calls into the system's libraries")]

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
compile_error!("`src/os` has code for Linux, macOS and Windows only");

mod files;
mod gpu;
mod libraries;
mod memory;
mod pages;
mod process;
mod processor;
#[cfg(test)]
mod tests;

#[cfg(feature = "cli")]
pub use files::standard_input_path;
pub use files::{
    FileId, create_private_folder, file_status, is_stream_name, path_from_bytes, read_exact_at, user_cache_folder,
};
pub use gpu::{CudaLibrary, OPENCL_LIBRARY, cuda_library_folders, entries_named, may_have_opencl_gpu};
pub use libraries::{load_library, loaded_library, pin_own_library};
#[cfg(feature = "cli")]
pub use memory::peak_resident_bytes;
pub use memory::{memory_limit, physical_memory};
pub use pages::{HUGE_PAGE, advise_huge_pages, join_pages, populate_pages, release_free_memory, release_pages};
pub use process::{fork_count, on_fork_in_child, thread_id};
pub use processor::{cores, data_cache_bytes};

/// The number that macOS keeps under `name`, if it has one.
#[cfg(target_os = "macos")]
fn sysctl_number(name: &std::ffi::CStr) -> Option<u64> {
    let (mut number, mut size) = (0_u64, size_of::<u64>());
    // SAFETY: `name` ends in a zero, and the call writes at most `size` bytes to `number`. A narrower number fills
    // the low bytes, since every Mac is little-endian.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut number).cast(), &mut size, std::ptr::null_mut(), 0) };
    (status == 0).then_some(number)
}
