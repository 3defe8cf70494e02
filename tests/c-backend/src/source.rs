//! The C file: the kernels, the constants, the arena and `model_run`.

use std::collections::BTreeMap;

use qcc::backend::{Error, MemoryPlan, Place, byte_size, schedule};
use qcc::ir::{Graph, Value};

use crate::calls::{Argument, Call, call};

/// A name from the model, with nothing in it that could end a comment or continue its line.
fn comment(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"./-".contains(c), "_")
}

fn array(ty: &str, name: &str, values: &[i64]) -> String {
    let line = |values: &[i64]| values.iter().map(|value| format!(" {value},")).collect::<String>();
    let lines: String = values.chunks(24).map(|values| format!("   {}\n", line(values))).collect();
    format!("const {ty} {name}[{}] = {{\n{lines}}};\n", values.len())
}

struct Writer<'a> {
    graph: &'a Graph,
    memory: MemoryPlan,
    tables: Vec<String>,
    constants: BTreeMap<Value, String>,
}

impl Writer<'_> {
    fn table(&mut self, ty: &str, values: &[i64]) -> String {
        let name = format!("table{}", self.tables.len());
        self.tables.push(format!("static {}", array(ty, &name, values)));
        name
    }

    fn pointer(&mut self, value: Value) -> String {
        match self.memory.place(value) {
            Place::Input(index) => format!("inputs[{index}]"),
            Place::Arena(offset) => format!("arena + {offset}"),
            Place::Constant(constant) => {
                if let Some(tensor) = self.graph.constant(constant).filter(|_| !self.constants.contains_key(&constant))
                {
                    let bytes: Vec<_> = tensor.bytes().iter().map(|&byte| i64::from(byte as i8)).collect();
                    let name = self.table("int8_t", &bytes);
                    self.constants.insert(constant, name);
                }
                self.constants[&constant].clone()
            }
        }
    }

    fn statement(&mut self, Call(kernel, arguments): Call, result: Value) -> String {
        let text = |argument| match argument {
            Argument::Read(value) => self.pointer(value),
            Argument::Table(ty, values) => self.table(ty, &values),
            Argument::Text(text) => text,
        };
        let arguments: Vec<_> = arguments.into_iter().chain([Argument::Read(result)]).map(text).collect();
        format!("    // {}\n    {kernel}({});\n", comment(self.graph[result.node()].name()), arguments.join(", "))
    }
}

/// The lines that tell a caller about the inputs or the outputs.
fn ports(graph: &Graph, kind: &str, ports: &[(&str, Value)]) -> Result<String, Error> {
    let describe = |(index, &(name, value)): (usize, &(&str, Value))| {
        format!("// {kind}s[{index}]: {}, {}\n", comment(name), graph.ty(value).summary())
    };
    let mut sizes: Vec<_> =
        ports.iter().map(|port| Ok(byte_size(graph, port.1)? as i64)).collect::<Result<_, Error>>()?;
    sizes.push(-1);
    let described: String = ports.iter().enumerate().map(describe).collect();
    Ok(described + &array("int32_t", &format!("model_{kind}_bytes"), &sizes))
}

pub fn write(graph: &Graph) -> Result<String, Error> {
    let stages = schedule(graph, |node| {
        let call = call(graph, node).map_err(Error::failed)?;
        Ok::<_, Error>((call, graph[node].present_operands().collect()))
    })?;
    let memory = MemoryPlan::new(graph, stages.iter().map(|(_, stage)| stage))?;
    let mut writer = Writer { graph, memory, tables: Vec::new(), constants: BTreeMap::new() };
    let mut body = String::new();
    for (call, stage) in stages {
        body.extend(call.map(|call| writer.statement(call, stage.node.value())));
    }
    for (index, output) in graph.outputs().iter().enumerate() {
        body += &format!(
            "    copy({}, {}, outputs[{index}]);\n",
            byte_size(graph, output.value)?,
            writer.pointer(output.value)
        );
    }
    let inputs: Vec<_> = graph.inputs().iter().map(|&input| (graph.value_name(input), input)).collect();
    let outputs: Vec<_> = graph.outputs().iter().map(|output| (&*output.name, output.value)).collect();
    Ok(format!(
        "{}\n{}\nstatic int8_t arena[{}];\n\n// The lists of sizes end with -1.\n{}{}\n\
         void model_run(const int8_t *const inputs[], int8_t *const outputs[]) {{\n    \
         (void)inputs;\n    (void)arena;\n{body}}}\n",
        include_str!("kernels.c"),
        writer.tables.concat(),
        writer.memory.size().max(1),
        ports(graph, "input", &inputs)?,
        ports(graph, "output", &outputs)?,
    ))
}
