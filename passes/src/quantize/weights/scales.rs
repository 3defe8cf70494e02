//! Searching one output channel's scale, by a model of the noise that rounding and clipping leave.

use qcc_ir::Storage;
use qcc_ir::settings::GroupLimit;

/// The scale with the least expected noise for a symmetric `row`, and that noise. `variances` weighs the columns.
pub(super) fn best_scale(row: &[f32], variances: &[f32], storage: Storage, limit: Option<GroupLimit>) -> (f32, f64) {
    // Each weight, and each group's sum of one sign, as the scale that it needs and what a step too few costs.
    let mut needs: Vec<(f32, f32)> = Vec::with_capacity(row.len());
    let (up, down) = (1.0 / storage.max() as f32, 1.0 / storage.min() as f32);
    let reach = storage.max() as f32;
    match limit {
        None => needs.extend(
            row.iter().zip(variances).map(|(&w, &variance)| ((w * up).max(w * down), variance * reach * reach)),
        ),
        Some(limit) => {
            let mut groups = vec![[0.0f32; 3]; row.len().next_multiple_of(limit.span) / limit.size];
            for (column, (&w, &variance)) in row.iter().zip(variances).enumerate() {
                let [positive, negative, cost] = &mut groups[limit.group_of(column)];
                (*positive, *negative, *cost) =
                    (*positive + w.max(0.0), *negative + (-w).max(0.0), *cost + variance * w.abs());
            }
            let reach = reach.min(limit.limit as f32);
            let need = |&[positive, negative, cost]: &[f32; 3]| {
                (positive.max(negative) / reach, cost / (positive + negative).max(f32::MIN_POSITIVE) * reach * reach)
            };
            needs.extend(groups.iter().map(need));
        }
    }
    let whole = needs.iter().fold(0.0f32, |whole, need| if need.0 > whole { need.0 } else { whole });
    let rounding = f64::from(variances.iter().sum::<f32>()) / 12.0;
    let lowest = whole * if storage.bits() < 7 { 0.15 } else { 0.6 };
    needs.retain(|need| need.0 > lowest);
    let noise = |scale: f32| {
        let clipping: f64 =
            needs.iter().map(|&(need, cost)| f64::from((need - scale).max(0.0)).powi(2) * f64::from(cost)).sum();
        clipping + rounding * f64::from(scale).powi(2)
    };
    // The noise is convex in the scale, so the first rise ends the search.
    let mut best = (whole, noise(whole));
    let ratio = if storage.bits() < 7 { 0.96 } else { 0.985 };
    while best.0 * ratio > lowest
        && let next = noise(best.0 * ratio)
        && next < best.1
    {
        best = (best.0 * ratio, next);
    }
    best
}
