use crate::harness::check;

#[test]
fn every_cell_matches_the_reference_in_float_and_exactly_in_integers() {
    let forms = [("f32", "f32", "f32"), ("q<i16, 0.0001, 0>", "q<i8, 0.004, 0>", "q<u8, 0.008, 127>")];
    let dynamic = ("q<u8, 0.02, 100>", "q<u8, 0.004, 131>", "q<i16, 0.0001, 0>");
    let cells =
        [(4, "lstm", ", %h0, %h0"), (3, "gru", ", %h0"), (3, "gru_reset_after", ", _, _, %bias"), (1, "plain", "")];
    for (gates, weights, results) in forms.into_iter().chain([dynamic]) {
        for ((count, cell, optional), size) in cells.into_iter().flat_map(|cell| [(cell, 1), (cell, 8), (cell, 19)]) {
            let (width, state, is_reversed) = (count * size, format!("{results}[2,{size}]"), size == 8);
            let (names, last) =
                if count == 4 { ("%y, %h, %c", format!(", {state}")) } else { ("%y, %h", String::new()) };
            let source = format!(
                "qir 1
                %gates = input : {gates}[3,2,{width}]
                %h0 = input : {state}
                %r = const : {weights}[{width},{size}] = seeded(1)
                %bias = const : f32[{size}] = seeded(2)
                {names} = recurrent(%gates, %r{optional}) {{cell={cell}, reverse={is_reversed}}}
                    : {results}[3,2,{size}], {state}{last}
                output y = %y
                output h = %h"
            );
            assert!(check(&source.parse().unwrap())[0].starts_with("recurrent"));
        }
    }
}
