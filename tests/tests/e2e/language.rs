//! Language models: caches in streams, `qcc generate`, and text as data.

use qcc::ir::testing::{Tolerance, compare};
use qcc::ir::{DType, interpret};
use qcc::{Compiler, GenerateOptions, Graph, Model, Session, SessionOptions, Tensor};

use crate::support::{Scratch, assert_mentions};

const WORDS: [&str; 11] = ["<unk>", "</s>", "the", "cat", "sat", "on", "a", "mat", "dog", "ran", "off"];

/// One layer with a cache, under names that tell nothing. `places` turns `%c` into `%angles`, `[batch, new, 1, 4]`.
fn decoder(places: &str, total: &str) -> Model {
    let text = format!(
        "qir 1
        %c = input : i64[batch,new]
        %d = input : f32[batch,1,past,4]
        %a = input : i64[batch,new]
        %b = input : i64[batch,{total}]
        %e = input : f32[batch,1,past,4]
        %words = const : f32[11,8] = seeded(1)
        %x = gather(%words, %a)
        {places}
        %waves = cos(%angles)
        %to_query = const : f32[8,8] = seeded(2)
        %to_key = const : f32[8,4] = seeded(3)
        %to_value = const : f32[8,4] = seeded(4)
        %q.flat = matmul(%x, %to_query)
        %q.split = reshape(%q.flat) {{shape=[axis0, axis1, 2, 4]}}
        %q = mul(%q.split, %waves)
        %k.flat = matmul(%x, %to_key)
        %k.split = reshape(%k.flat) {{shape=[axis0, axis1, 1, 4]}}
        %k.waved = mul(%k.split, %waves)
        %k.new = transpose(%k.waved) {{perm=[0, 2, 1, 3]}}
        %k = concat(%d, %k.new) {{axis=2}}
        %v.flat = matmul(%x, %to_value)
        %v.new = reshape(%v.flat) {{shape=[axis0, 1, axis1, 4]}}
        %v = concat(%e, %v.new) {{axis=2}}
        %twice = const : i64[3] = [2, 1, 1]
        %k.wide = expand(%k, %twice)
        %v.wide = expand(%v, %twice)
        %k.all = transpose(%k.wide) {{perm=[0, 2, 1, 3]}}
        %v.all = transpose(%v.wide) {{perm=[0, 2, 1, 3]}}
        %zero = const : i64[] = 0
        %one = const : i64[] = 1
        %two = const : i64[] = 2
        %before = shape(%d)
        %after = shape(%k)
        %start = gather(%before, %two)
        %end = gather(%after, %two)
        %keys = range(%zero, %end, %one)
        %queries = range(%start, %end, %one)
        %last = reshape(%queries) {{shape=[axis0, 1]}}
        %causal = less_equal(%keys, %last)
        %marks = cast(%b) : bool[batch,{total}]
        %kept = reshape(%marks) {{shape=[axis0, 1, 1, axis1]}}
        %mask = and(%causal, %kept)
        %mixed = attention(%q, %k.all, %v.all, %mask) {{scale=0.5}}
        %flat = reshape(%mixed) {{shape=[axis0, axis1, 8]}}
        %hidden = add(%x, %flat)
        %head = const : f32[8,11] = seeded(5)
        %scores = matmul(%hidden, %head)
        output p = %v
        output r = %scores
        output s = %k"
    );
    text.parse::<Graph>().unwrap().into()
}

fn rotary_decoder(total: &str) -> Model {
    let places = "%real = cast(%c) : f32[batch,new]
        %column = reshape(%real) {shape=[axis0, axis1, 1, 1]}
        %rates = const : f32[4] = [1.0, 0.5, 0.2, 0.1]
        %angles = mul(%column, %rates)";
    decoder(places, total)
}

/// Its table of positions is longer than its vocabulary.
fn decoder_of_20_positions() -> Model {
    let places = "%table = const : f32[20,4] = seeded(6)
        %rows = gather(%table, %c)
        %angles = reshape(%rows) {shape=[axis0, axis1, 1, 4]}";
    decoder(places, "total")
}

fn rows(batch: usize, tokens: &[i64]) -> Tensor {
    Tensor::from_vec(&[batch, tokens.len() / batch], tokens.to_vec())
}

/// The values, the scores and the keys of one whole run.
fn whole(model: &Model, batch: usize, tokens: &[i64]) -> Vec<Tensor> {
    let empty = Tensor::zeros(DType::F32, &[batch, 1, 0, 4]).unwrap();
    let places: Vec<_> = (0..tokens.len()).map(|at| (at % (tokens.len() / batch)) as i64).collect();
    let mask = rows(batch, &vec![1; tokens.len()]);
    interpret(model.graph(), &[rows(batch, &places), empty.clone(), rows(batch, tokens), mask, empty]).unwrap()
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor) {
    let mut graph = Graph::new();
    let x = graph.add_input("x", expected.ty()).unwrap();
    graph.add_output("y", x);
    compare(&graph, std::slice::from_ref(expected), std::slice::from_ref(found), Tolerance::Relative(2e-5)).unwrap();
}

fn greedy(model: &Model, prompt: &[i64], count: usize) -> Vec<i64> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        let scores = whole(model, 1, &tokens)[1].to_f32().to_vec();
        let last = &scores[scores.len() - WORDS.len()..];
        tokens.push((0..WORDS.len()).max_by(|&a, &b| last[a].total_cmp(&last[b])).unwrap() as i64);
    }
    tokens.split_off(prompt.len())
}

fn with_files(model: &Model) -> Scratch {
    let scratch = Scratch::new();
    model.save(scratch.path("model.qcm")).unwrap();
    let vocabulary: serde_json::Map<_, _> = WORDS.iter().zip(0..).map(|(&word, id)| (word.into(), id.into())).collect();
    let end = serde_json::json!({
        "id": 1, "content": "</s>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false
    });
    let tokenizer = serde_json::json!({
        "added_tokens": [end],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    });
    scratch.write("tokenizer.json", tokenizer.to_string());
    scratch
}

#[test]
fn a_stream_gives_the_scores_of_one_whole_run() {
    // The last gives its mask and its tokens one name for their lengths.
    for model in [rotary_decoder("total"), decoder_of_20_positions(), rotary_decoder("new")] {
        assert_eq!(model.state(), [("s".into(), "d".into()), ("p".into(), "e".into())]);
        let expected = whole(&model, 2, &[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3]);
        for backend in ["cpu", "reference"] {
            let session = Compiler::new().session(&model, &SessionOptions::default().backend(backend)).unwrap();
            let mut stream = session.stream().unwrap();
            assert_eq!([stream.inputs().len(), stream.outputs().len()], [1, 1]);
            let parts = [&[3, 1, 4, 1, 5, 9, 5, 3, 5, 8, 9, 7][..], &[2, 9], &[6, 3]];
            let parts = parts.map(|part| stream.run(&[rows(2, part)]).unwrap().remove(0));
            assert_close(&Tensor::concat(&parts.each_ref(), 1).unwrap(), &expected[1]);
            assert_close(&stream.state().unwrap()[0].1, &expected[2]);
        }
    }
}

#[test]
fn a_stream_is_cloned_reset_and_resumed() {
    let session = Session::new(&rotary_decoder("total")).unwrap();
    let mut stream = session.stream().unwrap();
    let first = stream.run(&[rows(1, &[2, 3])]).unwrap();
    let (mut clone, mut resumed) = (stream.try_clone().unwrap(), session.stream().unwrap());
    resumed.set_state(&stream.state().unwrap()).unwrap();
    assert_mentions(&stream.run(&[rows(1, &[99])]).unwrap_err().to_string(), &["the token 99"]);
    assert_mentions(&stream.run(&[rows(2, &[1, 1])]).unwrap_err().to_string(), &["a batch of 1", "reset"]);
    let next = stream.run(&[rows(1, &[4])]).unwrap();
    let elsewhere = std::thread::spawn(move || clone.run(&[rows(1, &[4])]).unwrap());
    assert_eq!([elsewhere.join().unwrap(), resumed.run(&[rows(1, &[4])]).unwrap()], [next.clone(), next]);
    stream.reset();
    assert_eq!(stream.run(&[rows(1, &[2, 3])]).unwrap(), first);
}

#[test]
fn generate_takes_the_best_token_unless_it_has_a_temperature() {
    let model = rotary_decoder("total");
    let scratch = with_files(&model);
    let expected = greedy(&model, &[2, 3, 4], 12);
    let json = scratch.json("generate model.qcm --tokens 2,3,4 --max-tokens 12");
    assert_eq!(json["tokens"], serde_json::json!(expected));
    assert!(json["prompt_ms"].is_number() && json["ms_per_token"].is_number());

    let drawn =
        |seed| scratch.qcc(&format!("generate model.qcm --tokens 2 --max-tokens 30 --temperature 9 --seed {seed}"));
    assert!(drawn(1) == drawn(1) && drawn(1) != drawn(2));
    // Among so many free draws is the end token, which stops the text and is not printed.
    let flags = "--tokenizer tokenizer.json --prompt cat --max-tokens 500 --temperature 99";
    let json = scratch.json(&format!("generate model.qcm {flags}"));
    let words: Vec<_> =
        json["tokens"].as_array().unwrap().iter().map(|id| WORDS[id.as_u64().unwrap() as usize]).collect();
    assert!(words.len() < 500 && !words.contains(&"</s>"));
    assert_eq!(scratch.qcc(&format!("generate model.qcm {flags}")).trim(), words.join(" "));
}

#[test]
fn a_long_prompt_is_read_in_pieces() {
    let (model, prompt) = (rotary_decoder("total"), (0..600).map(|at| at * 7 % 11).collect::<Vec<i64>>());
    let tokens: Vec<_> = prompt.iter().map(|&token| token as u32).collect();
    let mut generation = Session::new(&model).unwrap().generate(&tokens, &GenerateOptions::default()).unwrap();
    assert_eq!([i64::from(generation.next().unwrap().unwrap())], greedy(&model, &prompt, 1)[..]);
}

#[test]
fn generate_refuses_what_it_cannot_do() {
    let scratch = with_files(&decoder_of_20_positions());
    assert_eq!(scratch.json("generate model.qcm --tokens 2,3")["tokens"].as_array().unwrap().len(), 19);
    scratch.refuses("generate model.qcm --tokens 2,3 --max-tokens 20", &["model.qcm", "21 tokens long", "most is 20"]);
    scratch.refuses("generate model.qcm --tokens 2,11", &["the token 11", "the model has 11"]);
    scratch.refuses("generate model.qcm --tokens ,", &["the prompt is empty"]);
    scratch.refuses("generate model.qcm --prompt a --tokenizer model.qcm", &["model.qcm"]);
    scratch.write("other.qir", crate::support::identity("f32[3]"));
    scratch.refuses("generate other.qir --tokens 1", &["other.qir", "does not take tokens"]);
}

#[test]
fn text_calibrates_and_gives_a_perplexity() {
    let model = decoder_of_20_positions();
    let scratch = with_files(&model);
    let tokens: Vec<i64> = (0..50).map(|at| 2 + at * at % 9).collect();
    let words: Vec<_> = tokens.iter().map(|&token| WORDS[token as usize]).collect();
    scratch.write("text.txt", format!("\u{feff}{}\r\n\r\n{}\r\n", words[..7].join(" "), words[7..].join(" ")));
    let said =
        scratch.qcc("quantize model.qcm --calib text.txt --tokenizer tokenizer.json --weight-bits 8 -o small.qcm");
    let judged = |port: &&qcc::Port| said.contains(&format!("`{}` ", port.name));
    assert_eq!(model.outputs().iter().filter(judged).count(), 1, "the caches are not judged: {said}");
    let json =
        scratch.json("eval small.qcm --against model.qcm --data text.txt --tokenizer tokenizer.json --seconds 0");

    let is_cache = |output: &&serde_json::Value| output["is_cache"] == true;
    assert_eq!(json["outputs"].as_array().unwrap().iter().filter(is_cache).count(), model.outputs().len() - 1);

    let mut surprise = 0.0;
    for passage in tokens.chunks(20) {
        for (scores, &next) in whole(&model, 1, passage)[1].to_f64().chunks(WORDS.len()).zip(&passage[1..]) {
            surprise += scores.iter().map(|score| score.exp()).sum::<f64>().ln() - scores[next as usize];
        }
    }
    let figure = |name: &str| json["predictions"][name].as_f64().unwrap();
    assert_eq!(figure("tokens"), 47.0);
    assert!((figure("against_perplexity") / (surprise / 47.0).exp() - 1.0).abs() < 1e-4, "{json}");
    assert!((figure("perplexity") / figure("against_perplexity") - 1.0).abs() < 0.05 && figure("divergence") < 0.01);
    assert_eq!(scratch.json("generate small.qcm --tokens 2,3 --max-tokens 4")["tokens"].as_array().unwrap().len(), 4);
}
