use std::fmt;
use std::path::{Path, PathBuf};

/// The result of anything in this crate that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong, for callers that react to some failures and not others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written.
    Io,
    /// The model is damaged, inconsistent or past a stated limit.
    Model,
    /// The model is valid, but uses something that qcc, the format or the back end lacks.
    Unsupported,
    /// The samples are damaged or do not fit the model.
    Data,
    /// The options contradict each other or name something that does not exist.
    Options,
    /// The model failed while running.
    Run,
    /// The result misses a quality, size or speed that was asked for.
    Threshold,
    /// The caller asked to stop.
    Interrupted,
}

/// A refusal: the file or node that it is about, the cause, and what to try.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    file: Option<PathBuf>,
    node: Option<String>,
    message: String,
    help: Option<String>,
}

impl Error {
    /// An error whose `message` states the cause.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details { kind, file: None, node: None, message: message.to_string(), help: None }))
    }

    pub(crate) fn data(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    pub(crate) fn options(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Options, message)
    }

    /// Names the file at fault, unless one is named already.
    #[must_use]
    pub fn in_file(mut self, path: impl AsRef<Path>) -> Self {
        self.0.file.get_or_insert_with(|| path.as_ref().to_owned());
        self
    }

    /// Names the node at fault, unless one is named already.
    #[must_use]
    pub fn at_node(mut self, name: impl Into<String>) -> Self {
        self.0.node.get_or_insert_with(|| name.into());
        self
    }

    /// Says what to try.
    #[must_use]
    pub fn with_help(mut self, help: impl fmt::Display) -> Self {
        self.0.help = Some(help.to_string());
        self
    }

    /// Puts `context`, such as "sample 3", in front of the cause.
    #[must_use]
    pub fn within(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The file at fault.
    pub fn file(&self) -> Option<&Path> {
        self.0.file.as_deref()
    }

    /// The name of the node at fault.
    pub fn node(&self) -> Option<&str> {
        self.0.node.as_deref()
    }

    /// The cause.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What to try.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = self.file() {
            write!(f, "{}: ", file.display())?;
        }
        if let Some(node) = self.node() {
            write!(f, "node {}: ", quoted(node))?;
        }
        f.write_str(self.message())?;
        self.help().map_or(Ok(()), |help| write!(f, "\n  help: {help}"))
    }
}

// `main` and `unwrap` print this form, and people read it.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

impl From<qcc_ir::OpError> for Error {
    fn from(cause: qcc_ir::OpError) -> Self {
        let is_unsupported = matches!(cause, qcc_ir::OpError::Unsupported(_));
        Self::new(if is_unsupported { ErrorKind::Unsupported } else { ErrorKind::Model }, cause)
    }
}

impl From<qcc_ir::Error> for Error {
    fn from(error: qcc_ir::Error) -> Self {
        Self::from(error.cause().clone()).at_node(error.node())
    }
}

impl From<qcc_passes::PassError> for Error {
    fn from(error: qcc_passes::PassError) -> Self {
        match error {
            qcc_passes::PassError::UnknownPass { .. } => Self::options(error),
            qcc_passes::PassError::Failed { pass, cause } => match cause.downcast::<Self>() {
                Ok(own) => *own,
                Err(cause) => Self::new(ErrorKind::Model, qcc_passes::PassError::Failed { pass, cause }),
            },
            _ => Self::new(ErrorKind::Model, error),
        }
    }
}

impl From<qcc_backend::Error> for Error {
    fn from(error: qcc_backend::Error) -> Self {
        match error {
            qcc_backend::Error::Graph(error) => error.into(),
            qcc_backend::Error::Unsupported { .. } => {
                Self::new(ErrorKind::Unsupported, error).with_help("with `--cpu-fallback`, the CPU runs these nodes")
            }
            _ => Self::new(ErrorKind::Run, error),
        }
    }
}

/// Names the file on the failure of any result that converts to ours.
pub(crate) trait InFile<T> {
    fn in_file(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Into<Error>> InFile<T> for Result<T, E> {
    fn in_file(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| error.into().in_file(path))
    }
}

/// `text` with its control characters spelled out, so that a name from a file cannot steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// A name as messages show it.
pub(crate) fn quoted(name: &str) -> String {
    format!("`{}`", printable(name))
}

/// Names as messages list them, cut short when there are many.
pub(crate) fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const SHOWN: usize = 20;
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(SHOWN).map(|name| quoted(name.as_ref())).collect();
    match names.count() {
        _ if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
