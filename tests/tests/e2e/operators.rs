//! The manual's table of operators.

use crate::support::Scratch;

#[test]
fn the_manual_lists_the_operators_that_qcc_has() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operators.md")).unwrap();
    let is_current = page.lines().eq(Scratch::new().qcc("operators").lines());
    assert!(is_current, "run `cargo run -p qcc -- operators > docs/operators.md`");
}
