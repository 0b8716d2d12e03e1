//! Which size of pages new memory gets.
//!
//! Huge pages make a run about 3% faster, and usually arrive sooner than as many small ones. But the host of a virtual
//! machine may take free huge pages away, and getting one back then costs several times as much. So the first ones are
//! timed. If they are slow, memory starts in small pages. Runs then spend a small share of their time on joining those,
//! so a process that runs once pays nothing, and a busy one has them within seconds.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::os::{self, HUGE_PAGE};
use crate::pool;

/// About what the small pages of a huge one take.
const SLOW: Duration = Duration::from_micros(700);
/// How long huge pages are avoided after a slow one.
const PAUSE: Duration = Duration::from_secs(2);
/// Small pages are populated in tasks of this many bytes.
const PIECE: usize = HUGE_PAGE / 8;

/// Runs compute for this many times as long as they join pages.
const COMPUTING_PER_JOINING: u32 = 16;

/// For a small model, even one slow page would be much of its loading.
static BYTES_BEFORE_FIRST_TRY: AtomicUsize = AtomicUsize::new(8 * HUGE_PAGE);
/// By [`milliseconds`].
static PAUSED_UNTIL: AtomicU64 = AtomicU64::new(0);

static BACKLOG: Mutex<Backlog> =
    Mutex::new(Backlog { waiting: Vec::new(), earned: Duration::ZERO, spent: Duration::ZERO });
static HAS_BACKLOG: AtomicBool = AtomicBool::new(false);

/// The memory that still has small pages, and the time for joining them.
struct Backlog {
    waiting: Vec<Waiting>,
    earned: Duration,
    spent: Duration,
}

struct Waiting {
    addresses: Range<usize>,
    owner: Weak<()>,
    /// A forked child shares the pages with its parent, and would copy them by joining them.
    forks: u32,
}

impl Waiting {
    fn is_due(&self) -> bool {
        !self.addresses.is_empty() && self.owner.strong_count() > 0 && self.forks == os::fork_count()
    }
}

/// The small pages of some memory are joined only while this lives.
#[derive(Debug, Default)]
pub(super) struct Joinable {
    _owner: Option<Arc<()>>,
}

impl Backlog {
    fn add(&mut self, addresses: Range<usize>) -> Joinable {
        let owner = Arc::new(());
        // Sweeping only before the list grows keeps the time linear.
        if self.waiting.len() == self.waiting.capacity() {
            self.waiting.retain(Waiting::is_due);
            self.waiting.reserve(self.waiting.len());
        }
        self.waiting.push(Waiting { addresses, owner: Arc::downgrade(&owner), forks: os::fork_count() });
        // Earlier runs do not pay for the first one that uses this memory.
        self.earned = self.earned.min(self.spent);
        Joinable { _owner: Some(owner) }
    }

    /// The next page, if there is time for it.
    fn take(&mut self) -> Option<usize> {
        while self.waiting.pop_if(|last| !last.is_due()).is_some() {}
        let addresses = &mut self.waiting.last_mut().filter(|_| self.earned > self.spent)?.addresses;
        addresses.end -= HUGE_PAGE;
        Some(addresses.end)
    }
}

/// Joins as many pages as earlier runs have earned, after a run that computed for this long.
pub(crate) fn join_pages_after(computing: Duration) {
    let mut spent = Duration::ZERO;
    while HAS_BACKLOG.load(Relaxed)
        && let Some(mut backlog) = BACKLOG.try_lock()
    {
        backlog.spent += spent;
        let Some(page) = backlog.take() else {
            backlog.earned += computing / COMPUTING_PER_JOINING;
            return HAS_BACKLOG.store(!backlog.waiting.is_empty(), Relaxed);
        };
        drop(backlog);
        let began = Instant::now();
        os::join_pages(std::ptr::without_provenance(page));
        spent = began.elapsed();
    }
}

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It may be dropped soon, or never be filled. It gets its pages when it is touched.
    Passing,
    /// It is filled at once, and serves many runs.
    Lasting,
    /// Runs read it at many scattered places, where huge pages save a sixth of the time.
    Lookups,
}

fn milliseconds() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_millis() as u64
}

fn are_huge_pages_slow() -> bool {
    milliseconds() < PAUSED_UNTIL.load(Relaxed)
}

/// Prepares `len` untouched bytes of a mapping from `start` on, both multiples of [`HUGE_PAGE`].
pub(super) fn prepare(start: *const u8, len: usize, purpose: Purpose) -> Joinable {
    if purpose != Purpose::Lasting {
        os::advise_huge_pages(start, len, purpose == Purpose::Lookups || !are_huge_pages_slow());
        return Joinable::default();
    }
    let (mut next, end) = (start.addr(), start.addr() + len);
    let at = std::ptr::without_provenance::<u8>;
    let is_early =
        BYTES_BEFORE_FIRST_TRY.fetch_update(Relaxed, Relaxed, |left| (left > 0).then(|| left.saturating_sub(len)));
    while next < end && !is_early.is_ok_and(|left| len <= left) && !are_huge_pages_slow() {
        let count = pool::threads().min((end - next) / HUGE_PAGE);
        os::advise_huge_pages(at(next), count * HUGE_PAGE, true);
        // One thread for each page, since two that met on a page would both clear one.
        pool::for_each(count, |page| {
            let began = Instant::now();
            os::populate_pages(at(next + page * HUGE_PAGE), HUGE_PAGE);
            if began.elapsed() > SLOW {
                PAUSED_UNTIL.store(milliseconds() + PAUSE.as_millis() as u64, Relaxed);
            }
        });
        next += count * HUGE_PAGE;
    }
    if next == end {
        return Joinable::default();
    }
    os::advise_huge_pages(at(next), end - next, false);
    pool::for_each_range((end - next) / PIECE, 1, |own| {
        os::populate_pages(at(next + own.start * PIECE), own.len() * PIECE)
    });
    os::advise_huge_pages(at(next), end - next, true);
    // Nothing waits for this lock, which a forked child may find held for good. The system joins the pages too, slowly.
    let Some(mut backlog) = BACKLOG.try_lock() else { return Joinable::default() };
    HAS_BACKLOG.store(true, Relaxed);
    backlog.add(next..end)
}

#[test]
fn only_pages_that_are_still_held_are_joined_and_only_in_earned_time() {
    let mut backlog = Backlog { waiting: Vec::new(), earned: SLOW, spent: Duration::ZERO };
    let _held = backlog.add(0..2 * HUGE_PAGE);
    drop(backlog.add(4 * HUGE_PAGE..9 * HUGE_PAGE));
    assert_eq!(backlog.take(), None);
    backlog.earned += SLOW;
    assert_eq!([(); 3].map(|()| backlog.take()), [Some(HUGE_PAGE), Some(0), None]);
    assert!(backlog.waiting.is_empty());
}
