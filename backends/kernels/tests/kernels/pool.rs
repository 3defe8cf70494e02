use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use qcc_kernels::pool::{Pool, Scratch};

#[test]
fn every_element_is_handed_out_once() {
    let mut rng = fastrand::Rng::with_seed(1);
    for threads in 1..=4 {
        let mut pool = Pool::new(threads);
        for _ in 0..200 {
            let (rows, columns) = (rng.usize(0..20), rng.usize(0..20));
            let mut matrix = vec![0; rows * columns];
            pool.tiles(&mut matrix, columns, [rng.usize(1..9), rng.usize(1..9)], |mut tile, _| {
                for row in tile.rows() {
                    tile.columns().zip(tile.row(row)).for_each(|(column, x)| *x += row * columns + column);
                }
            });
            pool.rows(&mut matrix, columns, rng.usize(0..1_000_000), |first, band, _| {
                band.iter_mut().zip(first * columns..).for_each(|(x, at)| *x += at);
            });
            assert!(matrix.iter().enumerate().all(|(at, &x)| x == 2 * at));
        }
    }
}

#[test]
fn sleeping_workers_wake_and_have_scratch_of_their_own() {
    let mut pool = Pool::new(3);
    std::thread::sleep(std::time::Duration::from_millis(20));
    let (all_here, mut seen) = (Barrier::new(3), [0; 3]);
    pool.chunks(&mut seen, 1, |task, seen, scratch| {
        scratch.slice::<usize>(1)[0] = task;
        all_here.wait();
        seen[0] = scratch.slice::<usize>(1)[0];
    });
    assert_eq!(seen, [0, 1, 2]);
}

#[test]
fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
    let mut pool = Pool::new(2);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task, _| assert_ne!(task, 6)))).is_err());
    let mut out = [0; 8];
    pool.chunks(&mut out, 1, |task, out, _| out[0] = task);
    assert_eq!(out, [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn carved_slices_start_on_cache_lines() {
    let mut scratch = Scratch::default();
    let mut carver = scratch.carve(Scratch::bytes_for::<u8>(3) + Scratch::bytes_for::<f32>(17));
    let (bytes, floats) = (carver.take::<u8>(3), carver.take::<f32>(17));
    assert_eq!((bytes.as_ptr().addr() % 64, floats.as_ptr().addr() % 64, floats.len()), (0, 0, 17));
}
