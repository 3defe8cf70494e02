//! What might make an evaluation's figures mislead.

use qcc_ir::diagnostic::quoted;

use super::evidence::Evidence;
use super::{CLOSE_DB, Evaluation, decibels};
use crate::data::class_count_warning;

pub(super) fn warnings(evaluation: &Evaluation) -> Vec<String> {
    let Evidence { totals, setting, data_warnings, .. } = &*evaluation.evidence;
    let mut warnings = data_warnings.clone();
    let classified = totals.scores.labelled().map(|output| &output.tally).filter(|tally| tally.is_classified());
    warnings.extend(
        classified
            .and_then(|tally| class_count_warning(setting.class_names.len(), tally.classes, setting.label_offset)),
    );
    warnings.extend(
        totals.ranges.iter().filter_map(|range| range.warning(&evaluation.model.summary.inputs[range.input].name)),
    );
    if totals.has_calibration_samples {
        warnings.push(
            "the test data holds samples that the model was calibrated on, so these figures may flatter it".into(),
        );
    }
    if let Some((output, db)) = evaluation.least_close_output()
        && let Some(part) = &output.worst_part
        && db < CLOSE_DB
        && output.sqnr_db >= Some(CLOSE_DB)
    {
        let name = quoted(&output.name);
        warnings.push(format!("the SQNR of output {name} flatters it: for {part}, it is only {}", decibels(db)));
    }
    for output in &evaluation.outputs {
        let name = quoted(&output.name);
        if output.by_spectrum {
            warnings.push(format!(
                "the length of output {name} depends on values, so only its spectrum and length are compared"
            ));
        } else if output.other_sizes > 0 && output.matched.is_none() {
            let count = output.other_sizes;
            warnings.push(format!("output {name} differs in size on {count} of the samples, which are left out"));
        }
    }
    // Timings of equal models differ by a few percent.
    if let Some(ratio) = evaluation.speed_up().filter(|&ratio| ratio < 0.95) {
        warnings.push(format!(
            "the model is slower than the one it is compared with ({ratio:.2}x the speed); `qcc bench --profile` shows where the time goes"
        ));
    }
    if totals.scores.labelled().is_none() && evaluation.predictions.is_none() {
        match (setting.has_labels, &evaluation.against) {
            (true, _) => warnings.push("the labels fit the shape of no output, so they were not used".into()),
            (false, None) => warnings.push("quality was not measured: give labels, or a model to compare with".into()),
            (false, Some(_)) => {}
        }
    }
    warnings
}
