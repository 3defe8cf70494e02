//! Parsing a graph, statement by statement.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use super::lex::{Cursor, ParseError, Parsed};
use super::values::ValueParser;
use super::{BODIES_VERSION, VERSION};
use crate::graph::{check_stated_types, too_deep};
use crate::limits::MAX_BODY_DEPTH;
use crate::settings::Settings;
use crate::{
    AttrValue, Graph, NewNode, NodeId, Operator, Registry, Rounding, Tensor, TensorType, Value, nearest_names,
};

/// Parses a graph whose constants all stand inline, with the operators in `registry`.
pub fn parse(text: &str, registry: &Registry) -> Result<Graph, ParseError> {
    parse_split(text, registry, |_, _, _| {
        Err("this constant is stored in another file; load the model by its path".into())
    })
}

/// Parses a graph, calling `load(file, index, type)` for each constant that [`split`](super::split) kept apart.
pub fn parse_split(
    text: &str,
    registry: &Registry,
    mut load: impl FnMut(&str, usize, &TensorType) -> Result<Tensor, String>,
) -> Result<Graph, ParseError> {
    let values = ValueParser { load: &mut load, file: String::new() };
    let at = Cursor::new(text);
    Parser { at, registry, values, version: 1, depth: 0, graph: Graph::new(), defined: HashMap::new() }.graph()
}

impl FromStr for Graph {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse(text, &Registry::default())
    }
}

struct Parser<'a, 'b> {
    at: Cursor<'a>,
    registry: &'a Registry,
    values: ValueParser<'a, 'b>,
    version: u32,
    /// How many bodies lie around `graph`.
    depth: usize,
    graph: Graph,
    /// The names in the present scope. A body sees none from around it.
    defined: HashMap<String, Value>,
}

impl Parser<'_, '_> {
    fn graph(mut self) -> Parsed<Graph> {
        let start = self.at;
        if !self.at.eat_word("qir") {
            return Err(start.error("a .qir file starts with its format version, such as `qir 1`"));
        }
        let version: u32 = self.at.number("a format version")?;
        if !(1..=VERSION).contains(&version) {
            return Err(start
                .error(format!("this is format version {version}, but this qcc reads up to {VERSION}; upgrade qcc")));
        }
        self.version = version;
        while self.at.peek().is_some() {
            self.statement()?;
        }
        if self.graph.outputs().is_empty() {
            return Err(self.at.error("the graph has no `output` line; the file may be cut short"));
        }
        self.at.blame(self.graph.verify())?;
        Ok(self.graph)
    }

    /// The statements in braces after the word `body`, which stands at `start`.
    fn body(&mut self, start: Cursor<'_>) -> Parsed<Graph> {
        if self.version < BODIES_VERSION {
            return Err(start.error(format!("bodies need the first line to be `qir {BODIES_VERSION}`")));
        }
        if self.depth == MAX_BODY_DEPTH {
            return Err(start.error(too_deep()));
        }
        self.at.expect('{')?;
        let outer = std::mem::take(&mut self.graph);
        let outer_names = std::mem::take(&mut self.defined);
        self.graph.set_rounding(outer.rounding());
        self.depth += 1;
        while !self.at.eat('}') {
            self.statement()?;
        }
        self.depth -= 1;
        self.defined = outer_names;
        Ok(std::mem::replace(&mut self.graph, outer))
    }

    fn statement(&mut self) -> Parsed<()> {
        let start = self.at;
        if self.at.peek() == Some('%') {
            return self.node();
        }
        match self.at.word("a statement")? {
            "constants" => self.values.file = self.at.name()?,
            "rounding" if self.depth > 0 => return Err(start.error("a body rounds as the graph around it does")),
            "rounding" => {
                self.graph.set_rounding(start.blame(Rounding::from_attr(&self.values.attr(&mut self.at, 0)?))?)
            }
            "meta" => {
                let key = self.at.name()?;
                self.at.expect('=')?;
                self.graph.metadata_mut().insert(key, self.at.name()?);
            }
            "annotate" => {
                let (name, mut settings) = (self.at.name()?, Settings::default());
                self.values.attrs(&mut self.at, &mut settings)?;
                self.graph.annotate_name(name, settings);
            }
            "output" => {
                let name = self.at.name()?;
                self.at.expect('=')?;
                self.graph.add_output(&name, reference(&mut self.at, &self.defined)?);
            }
            _ => return Err(start.error("expected `%name =`, `output`, `meta`, `annotate`, `rounding` or `constants`")),
        }
        Ok(())
    }

    fn node(&mut self) -> Parsed<()> {
        let mut names = Vec::new();
        while names.is_empty() || self.at.eat(',') {
            let start = self.at;
            self.at.expect('%')?;
            names.push((start, self.at.name()?));
        }
        self.at.expect('=')?;
        let (start, name) = (self.at, &names[0].1);
        let id = match self.at.word("an operator")? {
            kind @ ("input" | "const") => self.source(kind, name)?,
            kind => self.operation(start, kind, name)?,
        };
        if names.len() != self.graph[id].types().len() {
            return Err(start.error(format!("this operator has {} results", self.graph[id].types().len())));
        }
        if self.at.eat('@') {
            self.graph.rename_node(id, &self.at.name()?);
        }
        for (index, (start, name)) in names.into_iter().enumerate() {
            self.graph.rename_value(id.result(index), &name);
            if self.defined.insert(name, id.result(index)).is_some() {
                return Err(start.error("this name is already defined"));
            }
        }
        Ok(())
    }

    fn source(&mut self, kind: &str, name: &str) -> Parsed<NodeId> {
        self.at.expect(':')?;
        let (start, ty) = (self.at, self.values.ty(&mut self.at)?);
        if kind == "input" {
            return start.blame(self.graph.add_input(name, ty)).map(Value::node);
        }
        self.at.expect('=')?;
        Ok(self.graph.add_constant(name, self.values.tensor(&mut self.at, &ty)?).node())
    }

    fn operation(&mut self, start: Cursor<'_>, kind: &str, name: &str) -> Parsed<NodeId> {
        let unknown =
            || format!("there is no operator `{kind}`; the nearest are {}", nearest_names(kind, self.registry.names()));
        let mut op = start.blame(self.registry.create(kind).ok_or_else(unknown))?;
        let operand =
            |at: &mut Cursor<'_>| if at.eat_word("_") { Ok(None) } else { reference(at, &self.defined).map(Some) };
        let operands = self.at.list(['(', ')'], operand)?;
        self.values.attrs(&mut self.at, &mut *op)?;
        let mut op: Arc<dyn Operator> = op.into();
        let mut bodies = Vec::new();
        while let body_start = self.at
            && self.at.eat_word("body")
        {
            bodies.push(self.body(body_start)?);
        }
        if !bodies.is_empty() {
            op = op.with_bodies(bodies).ok_or_else(|| start.error("this operator takes no bodies"))?;
        }
        let (types_start, mut stated) = (self.at, Vec::new());
        while self.at.eat(if stated.is_empty() { ':' } else { ',' }) {
            stated.push(self.values.ty(&mut self.at)?);
        }
        let node = NewNode::shared(name, op, operands).declaring(stated.iter().map(|ty| ty.elem.clone()));
        let id = start.blame(self.graph.insert(node))?;
        if !stated.is_empty() {
            types_start.blame(check_stated_types(&stated, self.graph[id].types()))?;
            self.graph.set_types(id, stated);
        }
        Ok(id)
    }
}

fn reference(at: &mut Cursor<'_>, defined: &HashMap<String, Value>) -> Parsed<Value> {
    let start = *at;
    at.expect('%')?;
    defined.get(&at.name()?).copied().ok_or_else(|| start.error("no value of this name is defined above"))
}
