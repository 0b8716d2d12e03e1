//! The accounts of all tensors and working memory.
//!
//! Linux grants more memory than it has and kills the process that then uses it, so a successful allocation proves
//! nothing. Memory is therefore counted, and refused past a limit. An allocation is charged to its run and to its
//! session, if they have limits, and always to the process.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use super::RunContext;
use super::idle::{self, Scope};
use crate::error::{Error, Result};
use crate::{error, os};

/// A list this small is not worth a look at the accounts.
const NEGLIGIBLE_BYTES: usize = 1 << 20;

/// The last eighth is for the host, and for the small allocations that are not counted.
static PROCESS: LazyLock<MemoryAccount> =
    LazyLock::new(|| MemoryAccount::new(Owner::Process, os::memory_limit() / 1024 / 8 * 7));

/// The bytes that a run, a session or the process holds, and its limit.
#[derive(Debug)]
pub struct MemoryAccount {
    owner: Owner,
    used: AtomicUsize,
    limit: AtomicUsize,
}

#[derive(Debug)]
enum Owner {
    Process,
    Session,
    Run { session: Option<Arc<MemoryAccount>> },
}

impl MemoryAccount {
    fn new(owner: Owner, kibibytes: u64) -> Self {
        let account = Self { owner, used: AtomicUsize::new(0), limit: AtomicUsize::new(0) };
        account.set_limit(kibibytes);
        account
    }

    /// An account for `max_memory`.
    pub fn for_session(kibibytes: u64) -> Arc<Self> {
        Arc::new(Self::new(Owner::Session, kibibytes))
    }

    /// An account for `max_run_memory`, whose charges also go to `session`.
    pub fn for_run(kibibytes: u64, session: Option<&Arc<Self>>) -> Arc<Self> {
        Arc::new(Self::new(Owner::Run { session: session.cloned() }, kibibytes))
    }

    /// This account, or that of its session if it is a run's.
    pub(super) fn without_run(self: &Arc<Self>) -> Option<&Arc<Self>> {
        if let Owner::Run { session } = &self.owner { session.as_ref() } else { Some(self) }
    }

    /// Applies to later allocations. 0 means no limit.
    pub fn set_limit(&self, kibibytes: u64) {
        let bytes = usize::try_from(kibibytes.saturating_mul(1024)).ok().filter(|&bytes| bytes > 0);
        self.limit.store(bytes.unwrap_or(usize::MAX), Relaxed);
    }

    fn take(&self, bytes: usize) -> Result<()> {
        if self.try_take(bytes) { Ok(()) } else { self.take_after_reclaiming(bytes) }
    }

    fn try_take(&self, bytes: usize) -> bool {
        let limit = self.limit.load(Relaxed);
        let raised = |used: usize| used.checked_add(bytes).filter(|&total| total <= limit);
        self.used.fetch_update(Relaxed, Relaxed, raised).is_ok()
    }

    #[cold]
    fn take_after_reclaiming(&self, bytes: usize) -> Result<()> {
        let limit = self.limit.load(Relaxed);
        let (scope, holder, rule) = match self.owner {
            Owner::Process => (Some(Scope::Process), "the library", "the machine"),
            Owner::Session => (Some(Scope::Session(SessionId::of_account(self))), "the session", "max_memory"),
            Owner::Run { .. } => (None, "the run", "max_run_memory"),
        };
        // A request that could never fit must not cost others their buffers.
        let scope = scope.filter(|_| bytes <= limit);
        scope.and_then(|scope| idle::reclaim_until(scope, &mut || self.try_take(bytes).then_some(()))).ok_or_else(
            || {
                let used = self.used.load(Relaxed);
                error!(
                    NoSystemMemory,
                    "cannot allocate {bytes} bytes: {holder} holds {used}, and {rule} allows {limit}"
                )
            },
        )
    }

    fn give_back(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    fn parent(&self) -> Option<&Self> {
        match &self.owner {
            Owner::Process => None,
            Owner::Run { session: Some(session) } => Some(session),
            Owner::Run { session: None } | Owner::Session => Some(&PROCESS),
        }
    }
}

/// Whether the current session or the process holds more than half of what it may, so that memory which only buys
/// speed is better left for runs.
pub fn is_scarce() -> bool {
    RunContext::with_current(|context| !stays_within_half(context.memory.and_then(MemoryAccount::without_run), 0))
}

/// Whether the current run, its session and the process can each spare `bytes` that only buy speed.
pub fn can_spare(bytes: usize) -> bool {
    RunContext::with_current(|context| stays_within_half(context.memory, bytes))
}

fn stays_within_half(account: Option<&Arc<MemoryAccount>>, bytes: usize) -> bool {
    let has_room = |own: &MemoryAccount| own.used.load(Relaxed).saturating_add(bytes) <= own.limit.load(Relaxed) / 2;
    Charge::on(account).accounts().all(has_room)
}

/// Tells apart the sessions that have an account. All others have the same ID.
///
/// It is the account's address, which no other can have while a [`Charge`] or a model of the session exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionId(usize);

impl SessionId {
    /// That of the thread's current context.
    #[inline]
    pub fn current() -> Self {
        RunContext::with_current(|context| Self::of(context.memory))
    }

    /// That of a session's account, or of the account of one of its runs.
    #[inline]
    pub fn of(account: Option<&Arc<MemoryAccount>>) -> Self {
        let session = match account.map(|account| &account.owner) {
            Some(Owner::Run { session }) => session.as_ref(),
            _ => account,
        };
        session.map_or(Self(0), |session| Self::of_account(session))
    }

    fn of_account(session: &MemoryAccount) -> Self {
        Self(std::ptr::from_ref(session).addr())
    }
}

/// Bytes that count against the limits on memory until this is dropped.
#[derive(Debug, Default)]
pub struct Charge {
    bytes: usize,
    account: Option<Arc<MemoryAccount>>,
}

impl Charge {
    /// No bytes yet. The first that are added decide the account: that of the thread's current context.
    pub const NONE: Self = Self { bytes: 0, account: None };

    /// Charges `bytes` to the thread's current context.
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let mut charge = Self::NONE;
        charge.add(bytes).map(|()| charge)
    }

    /// No bytes yet, on this account.
    pub(crate) fn on(account: Option<&Arc<MemoryAccount>>) -> Self {
        Self { bytes: 0, account: account.cloned() }
    }

    /// Charges `bytes` more, or nothing if a limit would be passed even without the idle memory.
    pub fn add(&mut self, bytes: usize) -> Result<()> {
        if self.bytes == 0 && self.account.is_none() {
            self.account = RunContext::with_current(|context| context.memory.cloned());
        }
        for (charged, account) in self.accounts().enumerate() {
            let undo = |_: &Error| self.accounts().take(charged).for_each(|account| account.give_back(bytes));
            account.take(bytes).inspect_err(undo)?;
        }
        self.bytes += bytes;
        Ok(())
    }

    /// The session that pays.
    #[inline]
    pub(crate) fn session(&self) -> SessionId {
        SessionId::of(self.account.as_ref())
    }

    fn accounts(&self) -> impl Iterator<Item = &MemoryAccount> {
        std::iter::successors(Some(self.account.as_deref().unwrap_or_else(|| &PROCESS)), |account| account.parent())
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.accounts().for_each(|account| account.give_back(self.bytes));
        }
    }
}

/// Asks the system for `bytes` that have been charged. If it refuses, idle memory is freed and it is asked again.
#[inline]
pub fn allocate<T>(bytes: usize, mut ask: impl FnMut() -> Option<T>) -> Result<T> {
    ask().or_else(|| idle::reclaim_until(Scope::Process, &mut ask)).ok_or_else(|| refused(bytes))
}

/// Fails unless `count` items of `size` bytes could be had now. It goes before code that allocates them infallibly.
pub fn check_room(count: usize, size: usize) -> Result<()> {
    let bytes = count.saturating_mul(size);
    if bytes <= NEGLIGIBLE_BYTES {
        return Ok(());
    }
    Charge::new(bytes)?;
    // The host may have used up the address space. The pages are never touched, so asking costs little.
    allocate(bytes, || memmap2::MmapMut::map_anon(bytes).ok()).map(drop)
}

/// The error for memory that the system did not grant.
#[cold]
fn refused(bytes: usize) -> Error {
    error!(NoSystemMemory, "cannot allocate {bytes} bytes")
}

/// Ends the run with `error`, from a kernel that returns no result. Unlike a panic, it prints nothing.
#[cold]
pub fn abandon_run(error: Error) -> ! {
    std::panic::resume_unwind(Box::new(error))
}
