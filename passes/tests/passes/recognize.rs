use qcc_passes::testing::Snapshots;
use qcc_passes::{Pipeline, narrow_rows, recognize};

#[test]
fn compound_operators_are_found_in_each_spelling() {
    Snapshots::new(Pipeline::new().with(recognize())).with_tolerance(1e-3).check("tests/cases/recognize");
}

#[test]
fn only_the_position_that_is_read_is_computed() {
    Snapshots::new(Pipeline::new().with(narrow_rows())).check("tests/cases/narrow-rows");
}
