//! Advice on the pages of a mapping. The system may refuse it, and the memory works either way.

/// The size of a transparent huge page on x86-64, and on Arm with small pages of 4 KiB.
pub const HUGE_PAGE: usize = 2 << 20;

/// Asks for huge pages under `len` bytes from `start` on, both multiples of [`HUGE_PAGE`], or against them. Small pages
/// that are already there are joined in the background. Only Linux takes such advice: macOS has none for existing
/// memory, and Windows reserves large pages for privileged programs.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn advise_huge_pages(start: *const u8, len: usize, are_wanted: bool) {
    #[cfg(target_os = "linux")]
    // SAFETY: this advice changes no contents, and fails on a range that is not mapped.
    unsafe {
        libc::madvise(
            start.cast_mut().cast(),
            len,
            if are_wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE },
        )
    };
}

/// Moves the [`HUGE_PAGE`] bytes from `start` on into a huge page now, unless the system is set never to use those. Only
/// Linux can, from 6.1 on.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn join_pages(start: *const u8) {
    #[cfg(target_os = "linux")]
    {
        /// The C library's bindings have it only for glibc.
        const MADV_COLLAPSE: libc::c_int = 25;
        // This advice would override that setting.
        let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        if setting.is_ok_and(|setting| !setting.contains("[never]")) {
            // SAFETY: this advice changes no contents, and fails on a range that is not mapped.
            unsafe { libc::madvise(start.cast_mut().cast(), HUGE_PAGE, MADV_COLLAPSE) };
        }
    }
}

/// Gets memory for whole pages in one call, which costs less than a fault for each. Only Linux can.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn populate_pages(start: *const u8, len: usize) {
    #[cfg(target_os = "linux")]
    // SAFETY: this advice changes no contents, and fails on a range that is not mapped.
    unsafe {
        libc::madvise(start.cast_mut().cast(), len, libc::MADV_POPULATE_WRITE)
    };
}

/// Has the C library give freed memory back to the system. Only glibc holds on to large amounts.
pub fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that nobody has allocated.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Takes the pages that overlap `len` bytes from `start` on out of resident memory. Those of a file come back from
/// it when they are read. Anonymous ones either keep their contents or turn to zeros.
///
/// # Safety
/// The pages belong to a read-only mapping of a file, or to an anonymous one where nothing refers to them.
pub unsafe fn release_pages(start: *const u8, len: usize) {
    #[cfg(unix)]
    {
        // SAFETY: `sysconf` takes any key and touches no memory of ours.
        let before = start.addr() % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        // SAFETY: a file's pages read the same afterwards, and no reference sees the anonymous ones change.
        unsafe { libc::madvise(start.wrapping_sub(before).cast_mut().cast(), before + len, libc::MADV_DONTNEED) };
    }
    #[cfg(windows)]
    // SAFETY: unlocking pages that are not locked only takes them out of the working set, and keeps their contents.
    unsafe {
        windows_sys::Win32::System::Memory::VirtualUnlock(start.cast(), len)
    };
}
