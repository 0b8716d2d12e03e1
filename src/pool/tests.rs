use std::panic::catch_unwind;

use super::*;

fn assert_each_task_runs_once(tasks: usize) {
    let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
    for_each(tasks, |task| {
        runs[task].fetch_add(1, Ordering::Relaxed);
    });
    assert!(runs.iter().all(|count| count.load(Ordering::Relaxed) == 1), "{tasks} tasks");
}

#[test]
fn concurrent_and_nested_calls_run_every_task_once() {
    std::thread::scope(|scope| {
        for threads in 1..5 {
            scope.spawn(move || {
                for round in 0..200 {
                    let _lease = Lease::new(threads);
                    assert_each_task_runs_once(round % 37);
                    for_each(3, |_| assert_each_task_runs_once(5));
                }
            });
        }
    });
}

#[test]
fn a_scope_sets_the_thread_count() {
    let (one, three) = (Lease::new(1), Lease::new(3));
    assert_eq!(one.scope(|| (threads(), three.scope(threads), threads())), (1, 3, 1));
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
    let _lease = Lease::new(3);
    let panic = catch_unwind(|| for_each(9, |task| assert!(task != 7, "seven"))).unwrap_err();
    assert_eq!(panic.downcast_ref::<&str>(), Some(&"seven"));
    assert_each_task_runs_once(9);
}

#[test]
fn chunks_and_rows_cover_the_output() {
    let _lease = Lease::new(3);
    for len in [0, 1, 6, 7, 100, 1001] {
        let mut out = vec![0; len];
        for_each_chunk(&mut out, 7, |index, chunk| chunk.iter_mut().zip(index * 7..).for_each(|(x, at)| *x += at));
        for_each_rows(&mut out, 3, 2, |rows, part| part.iter_mut().zip(rows.start * 3..).for_each(|(x, at)| *x += at));
        assert!(out.iter().enumerate().all(|(at, &x)| x == 2 * at));
    }
}

#[test]
fn nested_scratch_is_aligned_and_separate() {
    with_scratch(100, |outer: &mut [f32]| {
        outer.fill(1.0);
        with_scratch(1000, |inner: &mut [u64]| {
            assert_eq!((inner.len(), inner.as_ptr().addr() % 64), (1000, 0));
            inner.fill(0);
        });
        assert_eq!(outer, [1.0; 100]);
    });
}
