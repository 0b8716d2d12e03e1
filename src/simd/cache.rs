//! Cache sizes, and hints that fill the caches.

use once_cell::sync::Lazy;

pub const CACHE_LINE: usize = 64;

/// The bytes of data cache at each level, as seen from one core.
#[derive(Clone, Copy, Debug)]
pub struct Caches {
    pub l1: usize,
    pub l2: usize,
    /// The last level, usually shared with other cores.
    pub l3: usize,
}

/// The sizes that the system reports, or modest ones where it reports none.
pub fn caches() -> Caches {
    static CACHES: Lazy<Caches> = Lazy::new(|| {
        let mut caches = Caches { l1: 32 << 10, l2: 512 << 10, l3: 4 << 20 };
        for (level, bytes) in (0..5).filter_map(reported_data_cache) {
            match level {
                1 => caches.l1 = bytes.max(16 << 10),
                2 => caches.l2 = bytes.max(128 << 10),
                3 => caches.l3 = bytes,
                _ => {}
            }
        }
        caches
    });
    *CACHES
}

/// The level and size of the first core's cache number `index`, unless it holds instructions.
fn reported_data_cache(index: usize) -> Option<(u32, usize)> {
    let read = |field| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{field}")).ok();
    if read("type")?.trim() == "Instruction" {
        return None;
    }
    let kibibytes: usize = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
    Some((read("level")?.trim().parse().ok()?, kibibytes << 10))
}

macro_rules! prefetch_hint {
    ($(#[$doc:meta])* $name:ident, $x86:ident, $arm:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name<T>(address: *const T) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch never faults, and every x86-64 processor has the instruction.
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::$x86 }>(address.cast())
            };
            #[cfg(target_arch = "aarch64")]
            // SAFETY: a prefetch never faults.
            unsafe {
                std::arch::asm!($arm, in(reg) address, options(nostack, readonly, preserves_flags))
            };
            let _ = address;
        }
    };
}

prefetch_hint!(
    /// Asks for the line at `address` in the first-level cache. Any address is allowed.
    prefetch, _MM_HINT_T0, "prfm pldl1keep, [{0}]"
);
prefetch_hint!(
    /// Asks for the line at `address` in the second-level cache. Any address is allowed.
    prefetch_l2, _MM_HINT_T1, "prfm pldl2keep, [{0}]"
);
