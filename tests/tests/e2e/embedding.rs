//! Models as bytes, runs into buffers, and evaluations that merge.

use std::time::Duration;

use qcc::ir::DType;
use qcc::{Buffer, Compiler, Dataset, EvalOptions, Evaluation, Format, Graph, Model, QuantizeOptions, Session, Tensor};

use crate::support::{Scratch, assert_mentions};

fn classifier() -> Model {
    let text = "qir 1 %x = input : f32[batch,40] %w = const : f32[40,30] = seeded(1) %y = matmul(%x, %w) output y = %y";
    text.parse::<Graph>().unwrap().into()
}

fn rows(count: usize, seed: u64) -> Tensor {
    Tensor::seeded(DType::F32, &[count, 40], seed).unwrap()
}

fn quantized() -> Model {
    let options = QuantizeOptions::default().target("tflite").calibration(Dataset::from_arrays([("x", rows(32, 1))]));
    Compiler::new().quantize(classifier(), &options).unwrap().model
}

#[test]
fn bytes_of_each_format_give_what_its_file_gives() {
    let (scratch, model) = (Scratch::new(), quantized());
    let run = |model: &Model| Session::new(model).unwrap().run(&[rows(1, 2)]).unwrap();
    for &format in Format::ALL {
        let path = scratch.path(&format!("model.{}", format.name()));
        model.save(&path).unwrap();
        let bytes = model.to_bytes(format).unwrap();
        assert!(format == Format::Qir || bytes == std::fs::read(&path).unwrap());
        // A slice of a larger buffer need not be aligned.
        let shifted: &'static [u8] = &[&[0], &bytes[..]].concat().leak()[1..];
        let loaded = Model::from_bytes(shifted).unwrap();
        assert_eq!(run(&loaded), run(&Model::load(&path).unwrap()), "{format:?}");
        assert_eq!(loaded.summary().file_bytes, Some(bytes.len() as u64));
        assert!(Model::from_bytes(bytes[..bytes.len() / 2].to_vec()).is_err());
    }
    let refusal = |bytes: Vec<u8>| Model::from_bytes(bytes).unwrap_err().to_string();
    assert_mentions(&refusal(std::fs::read(scratch.path("model.qir")).unwrap()), &["load it by its path"]);
    assert_mentions(&refusal(b"<!DOCTYPE html>".into()), &["web page"]);
    assert_mentions(&refusal(vec![0; 100]), &["do not start as a model"]);
}

#[test]
fn a_run_fills_the_callers_buffers_or_none() {
    let session = Session::new(&classifier()).unwrap();
    let mut values = [7f32; 61];
    session.run_into(&[rows(2, 3)], &mut [Buffer::new(&mut values)]).unwrap();
    assert_eq!((&values[..60], values[60]), (&*session.run(&[rows(2, 3)]).unwrap()[0].to_f32(), 7.0));

    let before = values;
    let mut short = [Buffer::new(&mut values)];
    let error = session.runner().run_into(&[rows(3, 3)], &mut short).unwrap_err();
    assert_mentions(&error.to_string(), &["`y` has 90 values", "holds 61"]);
    assert_eq!(short[0].shape(), [3, 30]);
    assert_eq!(values, before);
    let error = session.run_into(&[rows(1, 3)], &mut [Buffer::new(&mut [0i32; 30])]).unwrap_err();
    assert_mentions(&error.to_string(), &["is f32", "buffer is i32"]);
    assert_mentions(&session.run_into(&[rows(1, 3)], &mut []).unwrap_err().to_string(), &["0 buffers"]);
}

fn evaluation_of(model: &Model, seeds: &[u64]) -> Evaluation {
    let batch = |&seed: &u64| {
        let numbers = |modulus: u64| Tensor::vector((0..20).map(|row| ((row + seed) % modulus) as i64).collect());
        [("x", rows(20, seed)), ("labels", numbers(30)), ("groups", numbers(2))]
    };
    let data = Dataset::from_batches(seeds.iter().map(batch)).group_names(["day", "night"]);
    let options = EvalOptions::default().against(classifier()).timing(Duration::ZERO).min_sqnr(90.0);
    Compiler::new().evaluate(model, &data, &options).unwrap()
}

/// The figures that do not depend on timing, to a few digits.
fn figures(evaluation: &Evaluation) -> String {
    let Evaluation { samples, outputs, classes, groups, clipped, missed, .. } = evaluation;
    format!("{:.5?}", (samples, outputs, classes, groups, clipped, missed))
}

#[test]
fn evaluations_of_parts_merge_into_that_of_the_whole() {
    let model = quantized();
    let mut merged = evaluation_of(&model, &[4]);
    let bytes = evaluation_of(&model, &[5, 6]).to_bytes().unwrap();
    merged.merge(&Evaluation::from_bytes(&bytes).unwrap()).unwrap();
    assert_eq!(figures(&merged), figures(&evaluation_of(&model, &[4, 5, 6])));
    assert!(merged.samples == 60 && merged.check().is_err() && merged.groups.iter().any(|group| group.name == "night"));

    assert_mentions(&merged.merge(&evaluation_of(&classifier(), &[7])).unwrap_err().to_string(), &["different models"]);
    assert_mentions(&Evaluation::from_bytes(&bytes[1..]).unwrap_err().to_string(), &["not a whole evaluation"]);
}

#[test]
fn the_bytes_of_an_evaluation_of_version_1_still_open() {
    let evaluation = Evaluation::from_bytes(include_bytes!("samples/version1.evaluation")).unwrap();
    assert_eq!((evaluation.samples, evaluation.classes.len(), evaluation.missed.len()), (20, 20, 1));
    assert!(evaluation.outputs[0].sqnr_db > Some(30.0));
}
