//! Refusing a command that would write over what it reads, or write two things to one file.

use std::path::{Path, PathBuf};

use clap::ArgMatches;
use qcc_formats::files::resolved;
use qcc_ir::diagnostic::{Error, Result};

/// The arguments whose files are written. Every other path is read, so a new flag is protected without being listed.
const OUTPUTS: [&str; 5] = ["output", "write_recipe", "simulated", "checkpoint", "trace"];
const MODEL: &str = "the model";
const OUTPUT: &str = "--output";

/// The files that a command names.
#[derive(Default)]
pub struct Files {
    read: Vec<Named>,
    written: Vec<Named>,
    /// Whether `--output` may be the model itself.
    rewrites_model: bool,
}

struct Named {
    /// What messages call it.
    role: String,
    path: PathBuf,
}

impl Files {
    /// The paths among the arguments of one of `program`'s commands.
    pub(super) fn of(program: &clap::Command, matches: &ArgMatches) -> Self {
        let mut files = Self::default();
        let Some((name, matches)) = matches.subcommand() else { return files };
        let arguments = program.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments);
        for argument in arguments.chain(program.get_arguments()) {
            let id = argument.get_id().as_str();
            let Ok(Some(paths)) = matches.try_get_many::<PathBuf>(id) else { continue };
            let role = argument.get_long().map_or(MODEL.into(), |flag| format!("--{flag}"));
            let list = if OUTPUTS.contains(&id) { &mut files.written } else { &mut files.read };
            list.extend(paths.map(|path| Named { role: role.clone(), path: path.clone() }));
        }
        files
    }

    /// Adds a file that is read: a model with its weights, or a folder with its samples.
    pub fn also_reads(&mut self, role: &str, path: PathBuf) {
        self.read.push(Named { role: role.into(), path });
    }

    /// Adds a file that is written under a name which no argument gives.
    pub fn also_writes(&mut self, role: &str, path: PathBuf) {
        self.written.push(Named { role: role.into(), path });
    }

    pub(super) fn allow_rewriting_the_model(&mut self) {
        self.rewrites_model = true;
    }

    pub fn check(&self) -> Result<()> {
        for (index, output) in self.written.iter().enumerate() {
            // A device or a pipe is written to, not replaced.
            if output.path.exists() && !output.path.is_file() {
                continue;
            }
            let target = resolved(&output.path);
            let role = &output.role;
            let refusal =
                |message: String| Error::options(message).in_file(&output.path).with_help("choose another name");
            if let Some(other) = self.written[..index].iter().find(|other| resolved(&other.path) == target) {
                return Err(refusal(format!("both {} and {role} would be written here", other.role)));
            }
            let may_replace = |input: &Named| {
                self.rewrites_model && role == OUTPUT && input.role == MODEL && resolved(&input.path) == target
            };
            if let Some(input) = self.read.iter().find(|input| !may_replace(input) && holds(&input.path, &target)) {
                return Err(refusal(format!("this is read for {}, and {role} would replace it", input.role)));
            }
        }
        Ok(())
    }
}

/// Whether reading `input`, which may be a model of several files or a folder of samples, reads `file`.
fn holds(input: &Path, file: &Path) -> bool {
    if !file.exists() {
        return false;
    }
    let parts = match input.is_dir() {
        true if file.starts_with(resolved(input)) => crate::data::files_in(input),
        true => Vec::new(),
        false => qcc_formats::weight_files(input),
    };
    resolved(input) == file || parts.iter().any(|part| resolved(part) == file)
}
