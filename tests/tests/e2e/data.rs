//! NumPy files as people save them.

use std::io::{Cursor, Write};

use qcc::ir::DType;
use qcc::{Dataset, Model, Tensor};

use crate::support::{Scratch, assert_mentions, identity};

fn npy(descriptor: &str, fortran_order: bool, shape: &str, data: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let order = if fortran_order { "True" } else { "False" };
    let header = format!("{{'descr': '{descriptor}', 'fortran_order': {order}, 'shape': {shape}, }}\n");
    let start = [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat();
    start.into_iter().chain(data).collect()
}

fn compressed(arrays: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in arrays {
        let options = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Deflated);
        archive.start_file(format!("{name}.npy"), options).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_vec(shape, (0..shape.iter().product::<usize>()).map(|index| index as f32).collect())
}

fn with_model(ty: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("model.qir", identity(ty));
    scratch
}

#[test]
fn non_finite_samples_and_empty_sets_are_refused() {
    let scratch = with_model("f32[batch,2]");
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        scratch.save_arrays("bad.npz", [("x", Tensor::from_vec(&[3, 2], vec![0.0, 1.0, 2.0, 3.0, bad, 5.0]))]);
        scratch.refuses("eval model.qir --data bad.npz", &["bad.npz", "sample 2", &bad.to_string()]);
    }
    scratch.save_arrays("none.npz", [("x", counting(&[0, 2]))]);
    scratch.refuses("eval model.qir --data none.npz", &["none.npz", "no samples"]);
    scratch.write("empty/notes.txt", "");
    scratch.refuses("eval model.qir --data empty", &["empty", "no samples"]);
}

#[test]
fn other_types_orders_and_compression_read_alike() {
    // More rows and columns than one tile of the transposition.
    let (rows, height, width) = (530, 3, 200);
    let (values, shape) = (|| 0..rows * height * width, "(530, 3, 200)");
    let column_major =
        || values().map(|at| at % rows * height * width + at / rows % height * width + at / rows / height);
    let fortran = npy(">f8", true, shape, column_major().flat_map(|value| f64::from(value).to_be_bytes()));
    let files = [
        npy("<f8", false, shape, values().flat_map(|value| f64::from(value).to_le_bytes())),
        npy("<i4", false, shape, values().flat_map(i32::to_le_bytes)),
        npy(">f4", false, shape, values().flat_map(|value| (value as f32).to_be_bytes())),
        compressed(&[("arr_0", &fortran)]),
        fortran,
    ];
    for dtype in [DType::F32, DType::I64] {
        let scratch = with_model(&format!("{dtype}[batch,3,200]"));
        for (number, file) in files.iter().enumerate() {
            scratch.write("data.npz", file);
            scratch.qcc("run model.qir --data data.npz -o out.npz");
            assert!(
                scratch.array("out.npz", "y") == counting(&[530, 3, 200]).converted(dtype).unwrap(),
                "file {number}"
            );
        }
    }
}

#[test]
fn a_conversion_that_would_lose_a_value_is_refused() {
    for (ty, value, cause) in
        [("i64[1]", 1.5, "1.5 is not a whole"), ("u8[1]", 256.0, "256 does not fit"), ("f32[1]", 1e60, "1e60")]
    {
        let scratch = with_model(ty);
        scratch.save_arrays("x.npz", [("x", Tensor::vector::<f64>(vec![value]))]);
        scratch.refuses("run model.qir --input x.npz -o out.npz", &["x.npz", "input `x`", cause]);
    }
}

#[test]
fn floats_go_through_a_quantized_input_s_grid_and_integers_do_not() {
    let scratch = with_model("q<i8, 0.5, 10>[2]");
    scratch.save_arrays("real.npz", [("x", Tensor::vector(vec![1.0f32, -2.0]))]);
    scratch.save_arrays("stored.npz", [("x", Tensor::vector(vec![12i32, 6]))]);
    for file in ["real.npz", "stored.npz"] {
        scratch.qcc(&format!("run model.qir --input {file} -o out.npz"));
        assert_eq!(scratch.array("out.npz", "y"), Tensor::vector(vec![12i8, 6]));
    }
}

#[test]
fn a_wrong_layout_or_name_is_refused_with_both_sides() {
    let scratch = with_model("f32[batch,3,8,8]");
    scratch.save_arrays("nhwc.npz", [("x", counting(&[2, 8, 8, 3]))]);
    scratch.refuses(
        "run model.qir --data nhwc.npz -o out.npz",
        &["nhwc.npz", "[2,8,8,3]", "[batch,3,8,8]", "transpose(0, 3, 1, 2)"],
    );
    scratch.save_arrays("names.npz", [("images", counting(&[2, 3, 8, 8])), ("extra", counting(&[2]))]);
    scratch.refuses("run model.qir --data names.npz -o out.npz", &["names.npz", "`x`", "`images`, `extra`"]);
    assert!(!scratch.path("out.npz").exists());
}

#[test]
fn damaged_and_foreign_files_are_refused() {
    let scratch = with_model("f32[batch,2]");
    scratch.save_arrays("good.npz", [("x", counting(&[100, 2]))]);
    let good = std::fs::read(scratch.path("good.npz")).unwrap();
    let mut flipped = good.clone();
    flipped[500] ^= 1;
    for (bytes, cause) in [
        (good[..good.len() / 2].to_vec(), "cut short"),
        (flipped, "damaged"),
        (Vec::new(), "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS"),
        (npy("<f4", false, "(1000000000, 2)", [0; 8]), "needs 8000000000 bytes"),
        (npy("<f4", false, "(4294967296, 4294967296, 2)", []), "past the limit"),
        (npy("|O", false, "(2,)", []), "Python objects"),
        (npy("<c8", false, "(1, 2)", [0; 16]), "not plain numbers"),
    ] {
        scratch.write("bad.npz", bytes);
        scratch.refuses("run model.qir --data bad.npz -o out.npz", &["bad.npz", cause]);
    }
}

#[test]
fn a_fixed_batch_is_filled_up_and_cut_back() {
    let scratch = with_model("f32[4,2]");
    scratch.save_arrays("rows.npy", [("x", counting(&[10, 2]))]);
    scratch.save_arrays("whole.npy", [("x", counting(&[3, 4, 2]))]);
    for (file, rows) in [("rows.npy", 10), ("whole.npy", 12)] {
        scratch.qcc(&format!("run model.qir --data {file} -o out.npz --threads 3"));
        assert_eq!(scratch.array("out.npz", "y"), counting(&[rows, 2]));
    }
}

#[test]
fn a_folder_holds_samples_of_different_lengths() {
    let scratch = with_model("f32[batch,length]");
    (1..=40).for_each(|length| scratch.save_arrays(&format!("data/{length:02}.npz"), [("x", counting(&[2, length]))]));
    scratch.save_arrays("data/41.NPY", [("", counting(&[41]))]);
    let inputs = Model::load(scratch.path("model.qir")).unwrap().inputs();
    let samples = Dataset::open(scratch.path("data")).unwrap().samples(&inputs).unwrap();
    let lengths = (0..samples.len()).map(|index| samples.get(index).unwrap()[0].shape()[1]);
    assert!(lengths.eq((0..81).map(|index| index / 2 + 1)));
    assert_eq!(scratch.json("eval model.qir --against model.qir --data data --seconds 0")["samples"], 81);
    scratch.qcc("run model.qir --data data -o out.npz");
    assert_eq!(scratch.array("out/080.npz", "y"), counting(&[1, 41]));
}

#[test]
fn a_limit_spreads_over_the_set_and_inputs_must_have_equally_many_samples() {
    let graph: qcc::Graph = "qir 1\n%a = input : f32[1]\n%b = input : f32[1]\noutput y = %a\n".parse().unwrap();
    let inputs = Model::from(graph).inputs();
    let samples =
        Dataset::from_arrays([("b", counting(&[9])), ("a", counting(&[9]))]).limit(3).samples(&inputs).unwrap();
    assert_eq!([0, 1, 2].map(|index| samples.get(index).unwrap()[0].to_f32()[0]), [0.0, 3.0, 6.0]);
    let uneven = Dataset::from_arrays([("a", counting(&[9])), ("b", counting(&[8]))]).samples(&inputs);
    assert_mentions(&uneven.err().unwrap().to_string(), &["`a` holds 9", "`b` holds 8"]);
}

#[test]
fn groups_may_be_text() {
    let scratch = with_model("f32[batch,2]");
    let x = npy("<f4", false, "(3, 2)", [1.0f32, 0.0, 1.0, 0.0, 1.0, 0.0].into_iter().flat_map(f32::to_le_bytes));
    let groups = npy("<U4", false, "(3,)", "day\0nuitday\0".chars().flat_map(|letter| u32::from(letter).to_le_bytes()));
    scratch.write(
        "data.npz",
        compressed(&[("x", &x), ("labels", &npy("|u1", false, "(3,)", [0, 1, 0])), ("groups", &groups)]),
    );
    let groups = &scratch.json("eval model.qir --data data.npz --seconds 0")["groups"];
    assert_eq!((&groups[0]["name"], &groups[0]["top1"]), (&"nuit".into(), &0.0.into()));
    assert_eq!((&groups[1]["name"], &groups[1]["samples"]), (&"day".into(), &2.into()));
}
