//! What stays of a sound when its parts last a little longer or shorter.

use std::f32::consts::PI;

const FRAME: usize = 256;
const HOP: usize = FRAME / 4;
const BINS: usize = FRAME / 2;

/// The root of each frequency's amplitude over the whole signal. The root lets quiet bands count, as they do to the ear.
fn spectrum(signal: &[f32]) -> [f32; BINS] {
    let window: [f32; FRAME] = std::array::from_fn(|at| (PI * at as f32 / FRAME as f32).sin().powi(2));
    let mut powers = [0.0f64; BINS];
    // An abrupt end would click in every band, more or less loudly by where it falls.
    let faded = |index: usize| {
        let from_an_end = index.min(signal.len().checked_sub(index + 1)?);
        Some(signal[index] * window[from_an_end.min(FRAME / 2)])
    };
    // Every value lies in as many frames as any other, so the first frames start before the signal.
    for end in (HOP..signal.len() + FRAME).step_by(HOP) {
        let value = |at: usize| (end + at).checked_sub(FRAME).and_then(faded);
        let mut frame = std::array::from_fn(|at| window[at] * value(at).unwrap_or(0.0));
        for (power, bin) in powers.iter_mut().zip(microfft::real::rfft_256(&mut frame)) {
            *power += f64::from(bin.norm_sqr());
        }
    }
    powers.map(|power| power.powf(0.25) as f32)
}

/// Both spectra, and after each a value that stands for its length. A length that is 10% off alone gives 20 dB.
pub(super) fn summaries(own: &[f32], reference: &[f32]) -> [Vec<f32>; 2] {
    let exact = spectrum(reference);
    let size = exact.iter().map(|root| root * root).sum::<f32>().sqrt();
    let stretch = (own.len() as f32 - reference.len() as f32) / reference.len().max(1) as f32;
    [[&spectrum(own)[..], &[size * stretch]].concat(), [&exact[..], &[0.0]].concat()]
}
