//! What the commands print, write and leave behind.

use std::fs;
use std::process::Stdio;

use qcc::{Model, Session, Tensor};
use serde_json::json;

use crate::support::{Scratch, assert_mentions, identity};

const TWO_STEPS: &str = "qir 1
%x = input : f32[batch,2]
%twice = add(%x, %x) : f32[batch,2]
%y = mul(%twice, %x) : f32[batch,2]
output y = %y
";

fn two_steps() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("model.qir", TWO_STEPS);
    scratch.save_arrays("x.npz", [("x", Tensor::from_vec(&[1, 2], vec![1.0f32, 3.0]))]);
    scratch
}

#[test]
fn run_can_write_every_tensor_or_stop_at_one() {
    let scratch = two_steps();
    scratch.qcc("run model.qir --input x.npz -o all.npz --dump-all");
    assert_eq!(["x", "twice", "y"].map(|name| scratch.array("all.npz", name).to_i64()), [[1, 3], [2, 6], [2, 18]]);
    scratch.qcc("run model.qir --input x.npz -o cut.npz --cut-at twice");
    assert_eq!(qcc::read_npz(scratch.path("cut.npz")).unwrap(), [("twice".into(), scratch.array("all.npz", "twice"))]);
    scratch.refuses("inspect model.qir --cut-at twise", &["`twise`", "`twice`"]);
}

#[test]
fn inspect_shows_the_file_as_it_is_and_shapes_can_be_fixed() {
    let scratch = two_steps();
    let found = scratch.json("inspect model.qir");
    assert_eq!(found["ops"], json!({"add": 1, "mul": 1}));
    assert_eq!(json!([found["float_ops"], found["integer_only"]]), json!([["twice", "y"], false]));
    assert_eq!(
        found["inputs"],
        json!([{"name": "x", "type": "float32", "shape": ["batch", 2], "scale": null, "zero_point": null}])
    );
    for shape in ["x=5x2", "x=5,?", "batch=5"] {
        assert_eq!(scratch.json(&format!("inspect model.qir --shape {shape}"))["outputs"][0]["shape"], json!([5, 2]));
    }
    scratch.refuses("inspect model.qir --shape x=5x3", &["[batch,2]", "[5,3]"]);
}

#[test]
fn only_conversions_at_the_two_ends_leave_a_model_integer_only() {
    let float_ops = |body: &str| {
        let start = "qir 1\n%x = input : f32[1,2]\n%t = transpose(%x) {perm=[1, 0]} : f32[2,1]\n%q = quantize(%t) : q<u8, 1.0, 0>[2,1]\n";
        let text = format!("{start}%d = dequantize(%q) : f32[2,1]\n{body}\noutput y = %y\n");
        Model::from(text.parse::<qcc::Graph>().unwrap()).float_ops()
    };
    assert!(float_ops("%y = transpose(%d) {perm=[1, 0]} : f32[1,2]").is_empty());
    assert_eq!(float_ops("%y = quantize(%d) : q<u8, 2.0, 0>[2,1]"), ["d", "y"]);
}

#[test]
fn compile_writes_the_same_runnable_file_twice() {
    let scratch = two_steps();
    scratch.qcc("compile model.qir -o a.qcm --shape x=1x2");
    scratch.qcc("compile model.qir -o b.qcm --shape x=1x2");
    assert_eq!(fs::read(scratch.path("a.qcm")).unwrap(), fs::read(scratch.path("b.qcm")).unwrap());
    scratch.qcc("run a.qcm --input x.npz -o out.npz");
    assert_eq!(scratch.array("out.npz", "y").to_i64(), [2, 18]);
    assert_mentions(&scratch.qcc("inspect a.qcm"), &["[1, 2]", env!("CARGO_PKG_VERSION")]);
    scratch.refuses("compile model.qir --backend cpu --emit source", &["generates no source"]);
}

#[test]
fn bench_times_the_model_and_its_nodes() {
    let found = two_steps().json("bench model.qir --seconds 0.01 --profile --backend reference");
    let [best, median] = ["min_ms", "median_ms"].map(|key| found[key].as_f64().unwrap());
    assert!(0.0 < best && best <= median && found["runs"].as_u64() > Some(0));
    assert_eq!(json!([found["profile"][0]["node"], found["profile"][1]["op"]]), json!(["twice", "mul"]));
}

#[test]
fn a_session_compiles_again_when_an_input_decides_a_shape() {
    let text = "qir 1\n%x = input : f32[n]\n%to = input : i64[2]\n%y = reshape(%x, %to) : f32[?,?]\noutput y = %y\n";
    let session = Session::new(&text.parse::<qcc::Graph>().unwrap().into()).unwrap();
    std::thread::scope(|scope| {
        for rows in [1, 2] {
            let session = &session;
            scope.spawn(move || {
                for columns in (1..40).chain(1..4) {
                    let inputs = [Tensor::vector(vec![7.0f32; rows * columns]), Tensor::vector(vec![rows as i32, -1])];
                    assert_eq!(session.run(&inputs).unwrap(), [inputs[0].reshaped(&[rows, columns]).unwrap()]);
                }
            });
        }
    });
    assert_mentions(&session.run(&[]).unwrap_err().to_string(), &["`x`, `to`"]);
}

#[test]
fn bad_usage_and_refusals_have_their_own_statuses() {
    let scratch = two_steps();
    scratch.expect(2, "run model.qir -o out.npz");
    scratch.expect(2, "bench model.qir --seconds=-1");
    scratch.refuses("inspect missing.onnx", &["missing.onnx"]);
    scratch.refuses("bench model.qir --backend tpu", &["`tpu`", "`cpu`"]);
    scratch.refuses("run model.qir --input x.npz -o nowhere/out.npz", &["nowhere", "create the folder"]);
    assert_mentions(&scratch.qcc("completions bash"), &["--dump-all", "complete -F"]);
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let scratch = two_steps();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = scratch.command("opt model.qir --stop-after 0 --trace trace.json");
    assert!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success());
    assert!(scratch.path("trace.json").exists());
}

/// A limit on file size makes writes fail as a full disk does.
#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_older_file_whole() {
    let scratch = Scratch::new();
    scratch.write("model.qir", identity("f32[n]"));
    scratch.save_arrays("x.npz", [("x", Tensor::vector(vec![0.0f32; 50_000]))]);
    scratch.write("out.npz", "older");
    let script = "ulimit -f 16 && exec \"$0\" run model.qir --input x.npz -o out.npz";
    let mut shell = std::process::Command::new("sh");
    let ended = shell.current_dir(scratch.path("")).args(["-c", script, crate::support::QCC]).output().unwrap();
    assert_eq!(ended.status.code(), Some(1));
    assert_mentions(&String::from_utf8(ended.stderr).unwrap(), &["error: out.npz"]);
    assert_eq!(fs::read(scratch.path("out.npz")).unwrap(), b"older");
    assert_eq!(scratch.listing(), ["model.qir", "out.npz", "x.npz"]);
}

#[cfg(unix)]
#[test]
fn ctrl_c_leaves_the_older_file_whole() {
    use std::io::Write;
    use std::os::unix::process::ExitStatusExt;

    let scratch = two_steps();
    scratch.write("out.npz", "older");
    let mut child =
        scratch.command("run model.qir --input /dev/stdin -o out.npz").stdin(Stdio::piped()).spawn().unwrap();
    // A pipe holds less than this, so the write returns only once the command is at work.
    let mut input = child.stdin.take().unwrap();
    input.write_all(&vec![0; 1 << 21]).unwrap();
    std::process::Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    assert_eq!(child.wait().unwrap().signal(), Some(2));
    assert_eq!(fs::read(scratch.path("out.npz")).unwrap(), b"older");
    assert_eq!(scratch.listing(), ["model.qir", "out.npz", "x.npz"]);
}
