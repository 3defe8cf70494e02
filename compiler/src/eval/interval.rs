//! How far a measured change in accuracy can be trusted.

const Z_95: f64 = 1.959_964;

/// A 95% interval for the change in accuracy when two models answer the same `count` samples, of which the second
/// `gained` some and `lost` others.
///
/// This is the Wald interval with one more sample of each kind, which keeps it honest when few answers differ.
pub(super) fn paired_interval(gained: usize, lost: usize, count: usize) -> [f64; 2] {
    let [gained, lost] = [gained, lost].map(|samples| (samples + 1) as f64 / (count + 2) as f64);
    let change = gained - lost;
    let margin = Z_95 * ((gained + lost - change * change) / (count + 2) as f64).sqrt();
    [(change - margin).max(-1.0), (change + margin).min(1.0)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_holds_the_true_change_about_95_times_in_100() {
        let mut random = fastrand::Rng::with_seed(1);
        let (gain, loss, count) = (0.01, 0.03, 500);
        let held = (0..1000).filter(|_| {
            let draws: Vec<_> = (0..count).map(|_| random.f64()).collect();
            let gained = draws.iter().filter(|&&draw| draw < gain).count();
            let lost = draws.iter().filter(|&&draw| draw > 1.0 - loss).count();
            let [low, high] = paired_interval(gained, lost, count);
            (low..=high).contains(&(gain - loss))
        });
        assert!((930..=980).contains(&held.count()));
    }

    #[test]
    fn equal_answers_on_few_samples_prove_little() {
        assert!(paired_interval(0, 0, 10)[0] < -0.2);
        assert!(paired_interval(0, 0, 10_000)[0] > -0.001);
    }
}
