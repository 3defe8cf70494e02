//! The demo, and what the manual tells people to type.

use crate::support::{Scratch, assert_mentions};

#[test]
fn the_demo_measures_what_eval_measures_and_leaves_nothing_behind() {
    let scratch = Scratch::new();
    let table = scratch.qcc("demo");
    assert!(scratch.listing().is_empty());
    scratch.qcc("demo --keep .");
    let found =
        scratch.json("eval int8.qir --against fashion.onnx --data test.npz --seconds 0 --max-drop 0.5 --min-sqnr 30");
    let [int8, float] =
        [&found["outputs"][0], &found["outputs"][0]["against"]].map(|model| model["top1"].as_f64().unwrap());
    assert!(float > 89.0);
    assert_mentions(&table, &[&format!("{int8:.2}%"), &format!("{float:.2}%"), "latency", "size", "integer-only"]);
}

#[test]
fn provenance_travels_in_every_format_and_reveals_calibration_samples() {
    let scratch = Scratch::with_demo();
    for model in ["int8.qir", "int8.qcm", "int8.onnx", "int8.tflite"] {
        scratch.qcc(&format!("quantize fashion.onnx --calib calib.npz --limit 8 -o {model}"));
        let provenance = &scratch.json(&format!("inspect {model}"))["provenance"];
        for (key, value) in
            [("qcc_version", env!("CARGO_PKG_VERSION")), ("weight_bits", "8"), ("calibration_samples", "8")]
        {
            assert_eq!(provenance[key], value, "{model}");
        }
        assert_mentions(
            &scratch.qcc(&format!("inspect {model}")),
            &["calibration_hash", "per channel", "mode", "method"],
        );
        let warns = |data: &str| {
            scratch.expect(0, &format!("eval {model} --data {data} --limit 16 --seconds 0")).1.contains("calibrated on")
        };
        assert!(warns("calib.npz") && !warns("test.npz"), "{model}");
    }
}

#[test]
fn the_walk_through_runs_as_it_is_written() {
    let (scratch, mut commands) = (Scratch::new(), 0);
    let parts: Vec<_> = include_str!("../../../docs/walkthrough.md").split("```").collect();
    for [prose, block] in parts.as_chunks().0 {
        match block.split_once('\n').unwrap() {
            ("toml", text) => scratch.write(prose.rsplit('`').nth(1).unwrap(), text),
            (_, lines) => {
                for line in lines.lines() {
                    let (command, status) = line.split_once("# exits with ").unwrap_or((line, "0"));
                    scratch.expect(status.parse().unwrap(), command.strip_prefix("qcc ").unwrap());
                    commands += 1;
                }
            }
        }
    }
    assert!(commands > 10 && scratch.path("int2.html").exists());
}

#[test]
fn every_flag_of_the_reference_page_exists() {
    let (scratch, page) = (Scratch::new(), include_str!("../../../docs/cli.md"));
    let known = scratch.qcc("completions bash");
    let words = page.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
    let flags: Vec<_> = words.filter(|word| word.starts_with("--") && word.ends_with(char::is_alphabetic)).collect();
    assert!(flags.len() > 20);
    assert_mentions(
        &known,
        &flags.into_iter().filter(|flag| !["--git", "--path", "--locked"].contains(flag)).collect::<Vec<_>>(),
    );
}
