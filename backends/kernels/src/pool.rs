//! The thread pool: fork and join in well under a microsecond, with no allocation per job.
//!
//! A job is a number of tasks. Each thread is dealt a run of neighbouring tasks, so that successive layers find their
//! rows in the same core's cache, and steals from the far end of the others' runs when its own is done. The caller
//! works too, and never waits for a worker that has not started a task.
#![allow(unsafe_code)]

mod scratch;
mod tile;

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use scratch::{Carver, Scratch, Worker};
pub use tile::Tile;

/// How long an idle worker spins before it sleeps: longer than the gaps between a network's layers.
const SPIN: Duration = Duration::from_micros(300);

/// The least time worth handing to another thread, in nanoseconds.
const TASK_NANOS: usize = 2_000;

/// More tasks than threads, so that a thread that is held up does not hold up the job.
const TASKS_PER_THREAD: usize = 4;

type Job<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

/// A fixed set of threads, the caller's included, each with its own [`Scratch`].
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
    /// The process that the workers are in. A forked one has none of them.
    process: u32,
}

struct Shared {
    /// One for each thread; the caller's is the first.
    seats: Box<[Seat]>,
    job: JobCell,
    unfinished: Padded<AtomicUsize>,
    panicked: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closing: AtomicBool,
}

#[repr(align(128))]
#[derive(Default)]
struct Padded<T>(T);

#[derive(Default)]
struct Seat {
    /// The unclaimed tasks: the first in the low half, the end in the high half.
    tasks: Padded<AtomicU64>,
    asleep: AtomicBool,
    scratch: Padded<Mutex<Scratch>>,
}

struct JobCell(UnsafeCell<&'static Job<'static>>);

// SAFETY: the cell is written only while no task is unfinished, and read only by a thread that holds a task.
unsafe impl Sync for JobCell {}

impl Pool {
    /// Starts `threads - 1` workers, or as many of them as the system allows.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared {
            seats: (0..threads.max(1)).map(|_| Seat::default()).collect(),
            job: JobCell(UnsafeCell::new(&|_, _| {})),
            unfinished: Padded::default(),
            panicked: AtomicBool::new(false),
            panic: Mutex::new(None),
            closing: AtomicBool::new(false),
        });
        let spawn = |seat| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("qcc-worker-{seat}")).spawn(move || shared.serve(seat)).ok()
        };
        let workers = (1..threads).map_while(spawn).collect();
        Self { shared, workers, scratch: Scratch::default(), process: std::process::id() }
    }

    /// The number of threads that run a job, the caller's included.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Into how many tasks to cut a job that would take one thread about `nanos` nanoseconds.
    pub fn tasks_for(&self, nanos: usize) -> usize {
        let (threads, worthwhile) = (self.threads(), (nanos / TASK_NANOS).max(1));
        match threads {
            1 => 1,
            _ if worthwhile <= threads => worthwhile,
            _ => threads * (worthwhile / (8 * threads)).clamp(1, TASKS_PER_THREAD),
        }
    }

    /// Grows every thread's scratch to `bytes` now, so that no job has to.
    pub fn reserve(&mut self, bytes: usize) {
        self.scratch.reserve(bytes);
        for seat in &self.shared.seats[1..] {
            lock(&seat.scratch.0).reserve(bytes);
        }
    }

    /// Calls `job(task, scratch)` once for each task below `tasks`, and returns when all have finished.
    ///
    /// A single task runs on the caller at no extra cost. A panic in any task is raised again here.
    pub fn run(&mut self, tasks: usize, job: &Job<'_>) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| job(task, &mut self.scratch));
        }
        // Asking for the process costs less than the waking that would follow.
        if self.shared.seats[1].asleep.load(Relaxed) && self.process != std::process::id() {
            *self = Self::new(self.threads());
        }
        assert!(u32::try_from(tasks).is_ok(), "a job has at most 2^32 - 1 tasks");
        let shared = &*self.shared;
        // SAFETY: `&mut self` means that the last job has ended, so nobody reads the cell. The lifetime may be erased
        // because this function neither returns nor unwinds until every task has finished.
        unsafe { *shared.job.0.get() = std::mem::transmute::<&Job<'_>, &'static Job<'static>>(job) };
        shared.unfinished.0.store(tasks, Relaxed);
        let threads = self.threads().min(tasks);
        for (index, seat) in shared.seats[..threads].iter().enumerate().rev() {
            let bound = |index: usize| tasks as u64 * index as u64 / threads as u64;
            seat.tasks.0.store(bound(index) | bound(index + 1) << 32, SeqCst);
            if seat.asleep.load(SeqCst) {
                self.workers[index - 1].thread().unpark();
            }
        }
        shared.work(0, &mut self.scratch);
        let mut spins = 0_usize;
        while shared.unfinished.0.load(Acquire) != 0 {
            spins += 1;
            // After a while the worker has probably lost its core, and may need this one.
            if spins < 4096 { std::hint::spin_loop() } else { thread::yield_now() }
        }
        if shared.panicked.load(Relaxed) {
            shared.panicked.store(false, Relaxed);
            let payload = lock(&shared.panic).take();
            resume_unwind(payload.expect("the flag is set after the payload is stored"));
        }
    }

    /// Cuts `out` into chunks of `len` elements (the last may be shorter) and calls `job(index, chunk, scratch)` on
    /// each.
    pub fn chunks<T: Send>(&mut self, out: &mut [T], len: usize, job: impl Fn(usize, &mut [T], &mut Scratch) + Sync) {
        let (columns, len) = (out.len(), len.max(1));
        self.tiles(out, columns, [1, len], |mut tile, scratch| job(tile.columns().start / len, tile.row(0), scratch));
    }

    /// Cuts `out`, a matrix whose rows have `row_len` elements, into bands of whole rows, as many as a job of `nanos`
    /// nanoseconds deserves, and calls `job(first_row, band, scratch)` on each.
    pub fn rows<T: Send>(
        &mut self,
        out: &mut [T],
        row_len: usize,
        nanos: usize,
        job: impl Fn(usize, &mut [T], &mut Scratch) + Sync,
    ) {
        if out.is_empty() {
            return;
        }
        let band = out.len().div_ceil(row_len).div_ceil(self.tasks_for(nanos));
        self.chunks(out, band * row_len, |index, chunk, scratch| job(index * band, chunk, scratch));
    }

    /// Cuts `out`, a matrix whose rows have `row_len` elements, into tiles of `size = [rows, columns]` (smaller at the
    /// edges) and calls `job(tile, scratch)` on each. Tiles are dealt out in row-major order.
    pub fn tiles<T: Send>(
        &mut self,
        out: &mut [T],
        row_len: usize,
        size: [usize; 2],
        job: impl Fn(Tile<'_, T>, &mut Scratch) + Sync,
    ) {
        let grid = tile::Grid::new(out, row_len, size);
        // SAFETY: `run` passes each task number once.
        self.run(grid.len(), &|task, scratch| job(unsafe { grid.tile(task) }, scratch));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !self.workers.is_empty() && self.process != std::process::id() {
            return std::mem::forget(std::mem::take(&mut self.workers));
        }
        self.shared.closing.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker catches its tasks' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool").field("threads", &self.threads()).finish_non_exhaustive()
    }
}

impl Seat {
    fn has_tasks(&self) -> bool {
        let tasks = self.tasks.0.load(SeqCst);
        (tasks as u32) < (tasks >> 32) as u32
    }

    /// Takes the first task for the seat's own thread, or the last for a thief.
    fn claim(&self, own: bool) -> Option<usize> {
        let take = |tasks: u64| {
            ((tasks as u32) < (tasks >> 32) as u32).then(|| if own { tasks + 1 } else { tasks - (1 << 32) })
        };
        let before = self.tasks.0.fetch_update(Acquire, Relaxed, take).ok()?;
        Some(if own { before as u32 as usize } else { (before >> 32) as usize - 1 })
    }
}

impl Shared {
    /// A worker's whole life.
    fn serve(&self, index: usize) {
        let seat = &self.seats[index];
        while self.wait_for_tasks(seat) {
            self.work(index, &mut lock(&seat.scratch.0));
        }
    }

    /// Returns false when the pool is closing.
    fn wait_for_tasks(&self, seat: &Seat) -> bool {
        let mut idle_since = Instant::now();
        while !self.closing.load(SeqCst) {
            for _ in 0..64 {
                if seat.has_tasks() {
                    return true;
                }
                std::hint::spin_loop();
            }
            if idle_since.elapsed() > SPIN {
                // The caller stores tasks and then reads this flag; here the order is the reverse, so one of the two
                // sees the other.
                seat.asleep.store(true, SeqCst);
                if !seat.has_tasks() {
                    thread::park();
                }
                seat.asleep.store(false, SeqCst);
                idle_since = Instant::now();
            }
        }
        false
    }

    /// Runs the tasks of seat `own`, then whatever the other seats have left.
    fn work(&self, own: usize, scratch: &mut Scratch) {
        let mut finished = 0;
        for index in (own..self.seats.len()).chain(0..own) {
            while let Some(task) = self.seats[index].claim(index == own) {
                // SAFETY: the job was stored before its tasks were, and stays until this one is counted as finished.
                let job = unsafe { *self.job.0.get() };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| job(task, scratch))) {
                    *lock(&self.panic) = Some(payload);
                    self.panicked.store(true, Relaxed);
                }
                finished += 1;
            }
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }
}

/// Nothing behind these locks has an invariant that a panic could break.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
