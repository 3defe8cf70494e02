//! Loads a model from bytes and runs it once, which needs none of qcc's features.
//!
//! `cargo run --release -p qcc --no-default-features --example embed -- model.qcm`

use qcc::{Model, Session};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("give a .qcm or .onnx file")?;
    let session = Session::new(&Model::from_bytes(std::fs::read(path)?)?)?;
    let outputs = session.run(&session.example_inputs()?)?;
    for (port, output) in session.outputs().iter().zip(outputs) {
        println!("{}: {:?}", port.name, output.shape());
    }
    Ok(())
}
