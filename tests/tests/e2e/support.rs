//! A scratch folder to run `qcc` in.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use qcc::Tensor;

pub const QCC: &str = env!("CARGO_BIN_EXE_qcc-under-test");

/// Commands are split at spaces, and their paths are relative to this folder.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A folder that holds the demo's `fashion.onnx`, `calib.npz` and `test.npz`.
    pub fn with_demo() -> Self {
        let scratch = Self::new();
        for name in ["fashion.onnx", "calib.npz", "test.npz"] {
            fs::copy(Path::new(env!("CARGO_MANIFEST_DIR")).join("../compiler/demo").join(name), scratch.path(name))
                .unwrap();
        }
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn save_arrays<const N: usize>(&self, name: &str, arrays: [(&str, Tensor); N]) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        qcc::write_npz(self.path(name), arrays).unwrap();
    }

    pub fn array(&self, file: &str, name: &str) -> Tensor {
        let mut arrays = qcc::read_npz(self.path(file)).unwrap().into_iter();
        arrays.find(|(other, _)| other == name).unwrap_or_else(|| panic!("{file} has no array {name}")).1
    }

    /// The names of the folder's files, sorted.
    pub fn listing(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(QCC);
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command
    }

    /// Runs a command that must end with `status`, and returns its standard output and standard error.
    #[track_caller]
    pub fn expect(&self, status: i32, arguments: &str) -> (String, String) {
        let Output { status: ended, stdout, stderr } = self.command(arguments).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(ended.code(), Some(status), "qcc {arguments}\n{stdout}{stderr}");
        (stdout, stderr)
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub fn qcc(&self, arguments: &str) -> String {
        self.expect(0, arguments).0
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> serde_json::Value {
        serde_json::from_str(&self.qcc(&format!("{arguments} --json"))).unwrap()
    }

    /// Runs a command that must be refused with a message that holds all of `phrases`.
    #[track_caller]
    pub fn refuses(&self, arguments: &str, phrases: &[&str]) {
        assert_mentions(&self.expect(1, arguments).1, phrases);
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}

/// A model whose output `y` is its input `x`, of a type such as `f32[batch,3]`.
pub fn identity(ty: &str) -> String {
    format!("qir 1\n%x = input : {ty}\noutput y = %x\n")
}
