//! Printing a graph.

use std::collections::HashMap;
use std::fmt::{self, Display, Write};

use super::compact::{self, Twins};
use super::lex::is_word_char;
use super::version_for;
use crate::ops::{Constant, Input};
use crate::settings::Selector;
use crate::{Attr, Attributes, Attrs, ElemType, Granularity, Graph, Grid, Rounding, Tensor, TensorType};

/// A constant with more elements than this stands apart in a split graph.
const MAX_INLINE: usize = 16;

/// A name from a model: bare if it could not be taken for anything else, and quoted if it could.
pub(crate) struct Name<'a>(pub &'a str);

impl Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_bare = self.0.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_' || c == '/')
            && self.0.chars().all(is_word_char)
            && self.0.parse::<f32>().is_err();
        if is_bare { f.write_str(self.0) } else { write!(f, "\"{}\"", self.0.escape_default()) }
    }
}

/// A graph as text, with its large constants and long lists of scales kept apart.
#[derive(Clone, Debug)]
pub struct Split {
    version: u32,
    body: String,
    tensors: Vec<Tensor>,
}

/// Prints `graph`, writing `#0`, `#1` and so on for what is too large to stand inline.
pub fn split(graph: &Graph) -> Split {
    let mut printer = Printer { external: Some(Vec::new()), ..Printer::default() };
    printer.numbers = graph.has_bodies().then(HashMap::new);
    Split { version: version_for(graph), body: printer.graph(graph), tensors: printer.external.unwrap_or_default() }
}

impl Split {
    /// The tensors that the text refers to by number.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The text. `file` names where the tensors are kept, and is given to the loader when the text is parsed.
    pub fn text(&self, file: Option<&str>) -> String {
        let constants = file.map(|file| format!("constants {}\n", Name(file))).unwrap_or_default();
        format!("qir {}\n{constants}{}", self.version, self.body)
    }
}

#[derive(Default)]
struct Printer {
    external: Option<Vec<Tensor>>,
    twins: Twins,
    /// The number of each tensor in `external` by its address, so that bodies can share a weight.
    numbers: Option<HashMap<(usize, TensorType), usize>>,
    /// How many bodies lie around the graph that is being printed.
    depth: usize,
}

fn joined(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

impl Printer {
    fn graph(&mut self, graph: &Graph) -> String {
        let mut text = String::new();
        self.write_graph(graph, &mut text).expect("writing to a string cannot fail");
        text
    }

    fn write_graph(&mut self, graph: &Graph, out: &mut String) -> fmt::Result {
        let indent = "  ".repeat(self.depth);
        if graph.rounding() != Rounding::default() && self.depth == 0 {
            writeln!(out, "rounding {}", graph.rounding().name())?;
        }
        for (key, value) in graph.metadata() {
            writeln!(out, "{indent}meta {} = {}", Name(key), Name(value))?;
        }
        for (selector, settings) in graph.annotations().entries() {
            if let Selector::Exact(name) = selector {
                writeln!(out, "{indent}annotate {}{}", Name(name), self.attrs(settings.attrs()))?;
            }
        }
        let names = graph.with_given_names_apart().unique_names();
        let reference = |value| format!("%{}", Name(&names[&value]));
        for id in graph.order() {
            let node = &graph[id];
            write!(out, "{indent}{} = {}", joined(graph.results(id).into_iter().map(reference)), node.op().name())?;
            if !node.is::<Input>() && !node.is::<Constant>() {
                let operands = joined(node.operands().iter().map(|slot| slot.map_or("_".into(), reference)));
                write!(out, "({operands}){}", self.attrs(node.op().attrs()))?;
            }
            for body in node.op().bodies() {
                self.depth += 1;
                write!(out, " body {{\n{}{indent}}}", self.graph(body))?;
                self.depth -= 1;
            }
            write!(out, " : {}", joined(node.types().iter().map(|ty| self.ty(ty))))?;
            if let Some(constant) = node.op_as::<Constant>() {
                write!(out, " = {}", self.tensor(constant.tensor()))?;
            }
            if node.name() != names[&id.value()] {
                write!(out, " @{}", Name(node.name()))?;
            }
            writeln!(out)?;
        }
        graph
            .outputs()
            .iter()
            .try_for_each(|output| writeln!(out, "{indent}output {} = {}", Name(&output.name), reference(output.value)))
    }

    fn attrs(&mut self, attrs: Attrs) -> String {
        if attrs.is_empty() {
            return String::new();
        }
        format!(" {{{}}}", joined(attrs.iter().map(|(name, value)| format!("{name}={}", self.attr(value)))))
    }

    fn attr(&mut self, attr: &Attr) -> String {
        match attr {
            Attr::Int(x) => x.to_string(),
            Attr::Float(x) => format!("{x:?}"),
            Attr::Word(word) => Name(word).to_string(),
            Attr::List(items) => format!("[{}]", joined(items.iter().map(|item| self.attr(item)))),
            Attr::Grid(grid) => self.grid(grid),
        }
    }

    fn ty(&mut self, ty: &TensorType) -> String {
        ty.elem.grid().map_or_else(|| ty.elem.dtype().to_string(), |grid| self.grid(grid)) + &ty.shape_text()
    }

    fn grid(&mut self, grid: &Grid) -> String {
        let layout = match grid.granularity() {
            Granularity::Tensor => String::new(),
            Granularity::Axis(axis) => format!("axis={axis}, "),
            Granularity::Block { axis, size } => format!("axis={axis}, block={size}, "),
        };
        let zero_points = grid.zero_points();
        let is_shared = zero_points.iter().all(|&point| point == zero_points[0]);
        let scales = self.parameters(grid, Tensor::vector(grid.scales().to_vec()));
        let zero_points =
            self.parameters(grid, Tensor::vector(if is_shared { &zero_points[..1] } else { zero_points }.to_vec()));
        format!("q<{}, {layout}{scales}, {zero_points}>", grid.storage())
    }

    fn parameters(&mut self, grid: &Grid, values: Tensor) -> String {
        if values.len() == 1 {
            return values.stored_text(0);
        }
        let stands_apart = self.external.is_some() && values.len() > MAX_INLINE;
        if let Some((narrow, name)) = stands_apart.then(|| compact::narrowed(grid, &values)).flatten() {
            return format!("{} {name}[{}]", self.tensor(&narrow), values.len());
        }
        let text = self.tensor(&values);
        if text.starts_with('#') { format!("{text}[{}]", values.len()) } else { text }
    }

    fn tensor(&mut self, tensor: &Tensor) -> String {
        match &mut self.external {
            Some(external) if tensor.len() > MAX_INLINE => {
                let mut number = self.twins.number(external, tensor);
                if let Some(numbers) = &mut self.numbers {
                    number = *numbers.entry((tensor.bytes().as_ptr().addr(), tensor.ty())).or_insert(number);
                }
                if number == external.len() {
                    external.push(tensor.clone());
                }
                format!("#{number}")
            }
            _ => format!("[{}]", joined((0..tensor.len()).map(|index| tensor.stored_text(index)))),
        }
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "qir {}\n{}", version_for(self), Printer::default().graph(self))
    }
}

impl Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Printer::default().attr(self))
    }
}

impl Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Printer::default().grid(self))
    }
}

impl Display for ElemType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => dtype.fmt(f),
            Self::Quantized(grid) => grid.fmt(f),
        }
    }
}
