//! The float kernels against sums in `f64`. The integer ones meet the reference interpreter in the back end's tests.

use fastrand::Rng;
use half::f16;
use qcc_kernels::Isa;
use qcc_kernels::float::Finish;
use qcc_kernels::pool::Pool;
use qcc_kernels::transformer::*;

fn noise(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| 4.0 * rng.f32() - 2.0).collect()
}

fn dot(a: impl Iterator<Item = f32>, b: impl Iterator<Item = f32>) -> f64 {
    a.zip(b).map(|(a, b)| f64::from(a) * f64::from(b)).sum()
}

fn softmax(row: &[f64]) -> Vec<f64> {
    let top = row.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = row.iter().map(|x| (x - top).exp()).sum();
    row.iter().map(|x| if total == 0.0 { 0.0 } else { (x - top).exp() / total }).collect()
}

/// Runs `kernel` on every instruction set, with one thread and with three.
fn check(want: &[f64], tolerance: f64, kernel: impl Fn(Isa, &mut [f32], &mut Pool)) {
    for (isa, threads) in Isa::available().flat_map(|isa| [(isa, 1), (isa, 3)]) {
        let mut got = vec![f32::NAN; want.len()];
        kernel(isa, &mut got, &mut Pool::new(threads));
        for (at, (&got, want)) in got.iter().zip(want).enumerate() {
            assert!((f64::from(got) - want).abs() <= tolerance, "{isa}, element {at}: {got} should be {want}");
        }
    }
}

#[test]
fn softmax_and_norms_take_rows_of_any_length() {
    let mut rng = Rng::with_seed(1);
    for len in [1, 7, 8, 31, 32, 45, 200] {
        let (input, scale, shift) = (noise(&mut rng, 5 * len), noise(&mut rng, len), noise(&mut rng, len));
        let rows: Vec<Vec<f64>> = input.chunks(len).map(|row| row.iter().map(|&x| x.into()).collect()).collect();
        for log in [false, true] {
            let want: Vec<_> = rows.iter().flat_map(|row| softmax(row)).map(|p| if log { p.ln() } else { p }).collect();
            check(&want, 1e-5, |isa, out, pool| Softmax { len, log }.run(isa, &input, out, pool));
        }
        for rms in [false, true] {
            let mut want = Vec::new();
            for row in &rows {
                let mean = if rms { 0.0 } else { row.iter().sum::<f64>() / len as f64 };
                let deviation = (row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len as f64 + 1e-3).sqrt();
                want.extend((0..len).map(|i| (row[i] - mean) / deviation * f64::from(scale[i]) + f64::from(shift[i])));
            }
            let norm = Norm { scale: &scale, shift: &shift, epsilon: 1e-3, rms };
            check(&want, 1e-5, |isa, out, pool| norm.run(isa, &input, out, pool));
        }
    }
}

#[test]
fn quantized_rows_lie_within_half_a_step_of_the_producers_result() {
    let (mut rng, len, rows) = (Rng::with_seed(2), 77, 300);
    let (mut input, factors) = (noise(&mut rng, rows * len), noise(&mut rng, len));
    input[..len].fill(0.0);
    let want: Vec<_> = (0..input.len()).map(|i| input[i] / (1.0 + (-input[i]).exp()) * factors[i % len]).collect();
    let step = want.iter().fold(0.0, |top: f32, x| top.max(x.abs())) / 127.0;
    let job = QuantizeRows { len, producer: Producer::Silu, factors: Some(&factors) };
    check(&want.iter().map(|&x| x.into()).collect::<Vec<_>>(), f64::from(step) * 0.501, |isa, out, pool| {
        let (mut codes, mut scales, mut zeros) = (vec![0; out.len()], vec![0.0; rows], vec![0; rows]);
        job.run(isa, &input, QuantizedRows { codes: &mut codes, scales: &mut scales, zero_points: &mut zeros }, pool);
        for (at, out) in out.iter_mut().enumerate() {
            *out = (i32::from(codes[at]) - zeros[at / len]) as f32 * scales[at / len];
        }
    });
}

#[test]
fn attention_obeys_either_kind_of_mask_at_any_size() {
    let mut rng = Rng::with_seed(3);
    for case in 0..24 {
        let [batch, queries, keys, heads, depth, value_depth] = [3, 40, 40, 4, 20, 36].map(|end| rng.usize(1..end));
        // Some cases have several tiles of queries and of keys.
        let [queries, keys] = if case % 5 == 0 { [queries + 48, 11 * keys + 190] } else { [queries, keys] };
        // Others have heads of several runs of vectors.
        let [depth, value_depth] = if case % 7 == 3 { [depth + 60, value_depth + 110] } else { [depth, value_depth] };
        let scale = if depth < 60 { 0.3 } else { 0.125 };
        let shape = AttentionShape { batch, queries, keys, heads, depth, value_depth };
        let [query, key, value] =
            [queries * depth, keys * depth, keys * value_depth].map(|len| noise(&mut rng, batch * heads * len));
        let keep: Vec<u8> = (0..batch * queries * keys).map(|_| rng.u8(0..2)).collect();
        let added: Vec<f32> = keep.iter().map(|&keep| if keep == 0 { f32::NEG_INFINITY } else { 0.0 }).collect();
        let strides = [[queries * keys, 0, keys, 1], [keys, 0, 0, 1], [0, queries, 1, 0]][case % 3];
        let strides = if strides[1] > 0 && heads > batch * keys { [0, 0, 1, 0] } else { strides };
        let values = if case % 2 == 0 { MaskValues::Keep(&keep, f32::NEG_INFINITY) } else { MaskValues::Add(&added) };
        let mut want = Vec::new();
        for row in 0..batch * queries * heads {
            let (b, q, h) = (row / heads / queries, row / heads % queries, row % heads);
            let place = |k: usize| (b * keys + k) * heads + h;
            let score = |k: usize| {
                let product =
                    dot(query[row * depth..][..depth].iter().copied(), key[place(k) * depth..].iter().copied());
                f64::from(scale) * product
                    + f64::from(added[b * strides[0] + h * strides[1] + q * strides[2] + k * strides[3]])
            };
            let shares = softmax(&(0..keys).map(score).collect::<Vec<_>>());
            let mean =
                |d: usize| (0..keys).map(|k| shares[k] * f64::from(value[place(k) * value_depth + d])).sum::<f64>();
            want.extend((0..value_depth).map(mean));
        }
        let attention = Attention { shape, scale, layout: KeyLayout::dense(shape) };
        let visible = Visible { mask: Some(Mask { values, strides }), ends: &[] };
        let operands = [&query[..], &key, &value];
        check(&want, 1e-5, |isa, out, pool| attention.run(isa, operands, visible, out, pool));
        for (bits, tolerance) in [(8, 0.06), (16, 4e-3)] {
            check(&want, tolerance, |isa, out, pool| attention.run_rounded(isa, bits, operands, visible, out, pool));
        }
    }
}

#[test]
fn compressed_weights_multiply_like_the_floats_they_stand_for() {
    let mut rng = Rng::with_seed(4);
    for (rows, depth, columns) in [(1, 300, 37), (2, 5, 16), (13, 530, 50), (100, 33, 3), (3, 270, 83), (97, 40, 130)] {
        let (left, bias, scales) = (noise(&mut rng, rows * depth), noise(&mut rng, columns), noise(&mut rng, 4000));
        for reach in [8, 128, 0] {
            let codes: Vec<i8> = (0..columns * depth).map(|_| rng.i32(-reach.max(1)..reach.max(1)) as i8).collect();
            let code = |column: usize, at: usize| codes[column * depth + at];
            let grid = |column: usize, block: usize| (scales[column * 30 + block] / 100.0, (column % 3) as i32);
            let half = |column: usize, at: usize| f16::from_f32(scales[(column * 7 + at) % 4000]);
            let weight = |column: usize, at: usize| match (reach, grid(column, at / 24)) {
                (0, _) => half(column, at).to_f32(),
                (_, (scale, zero)) => (i32::from(code(column, at)) - zero) as f32 * scale,
            };
            let weights = match reach {
                0 => CompressedWeights::halves([depth, columns], &half),
                _ => CompressedWeights::codes([depth, columns], BlockCodes { code: &code, block: 24, grid: &grid }),
            };
            let sum = |row: usize, column: usize| {
                let sum = dot(left[row * depth..].iter().copied(), (0..depth).map(|at| weight(column, at)));
                (sum + f64::from(bias[column])).max(-1.0)
            };
            let want: Vec<_> = (0..rows * columns).map(|at| sum(at / columns, at % columns)).collect();
            let finish = Finish { bias: Some(&bias), clamp: [-1.0, f32::INFINITY], residual: None };
            check(&want, 1e-3, |isa, out, pool| weights.multiply(isa, &left, finish, out, pool));
        }
    }
}
