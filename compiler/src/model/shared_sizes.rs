//! Input axes that have one name. Passes take them to be equal, but a file's names do not promise that.

use indexmap::IndexMap;
use qcc_ir::ops::Input;
use qcc_ir::{Dim, Graph, Tensor, Values};

#[derive(Clone, Copy)]
struct InputAxis {
    input: usize,
    axis: usize,
}

/// The axes of each name that more than one has.
#[derive(Default)]
pub(crate) struct SharedSizes(IndexMap<String, Vec<InputAxis>>);

impl SharedSizes {
    pub fn of(graph: &Graph) -> Self {
        let mut axes = IndexMap::<String, Vec<_>>::new();
        for (input, &value) in graph.inputs().iter().enumerate() {
            for (axis, dim) in graph.ty(value).shape.iter().enumerate() {
                if let Some(name) = dim.as_symbol() {
                    axes.entry(name.to_owned()).or_default().push(InputAxis { input, axis });
                }
            }
        }
        axes.retain(|_, axes| axes.len() > 1);
        Self(axes)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names whose axes differ in `inputs`.
    pub fn all_broken_by<'a>(&'a self, inputs: &[Tensor]) -> impl Iterator<Item = &'a str> {
        let size = |place: &InputAxis| inputs.get(place.input)?.shape().get(place.axis);
        let differ = move |axes: &[InputAxis]| axes.iter().any(|place| size(place) != size(&axes[0]));
        self.0.iter().filter(move |(_, axes)| differ(axes)).map(|(name, _)| name.as_str())
    }

    pub fn broken_by(&self, inputs: &[Tensor]) -> Option<&str> {
        self.all_broken_by(inputs).next()
    }

    /// The graph with a name of its own for each axis whose name `is_parted` picks. The first keeps the old one.
    pub fn parted(graph: &Graph, is_parted: impl Fn(&str) -> bool) -> Result<Graph, qcc_ir::Error> {
        let mut types: Vec<_> = graph.inputs().iter().map(|&input| graph.ty(input).clone()).collect();
        for (name, axes) in Self::of(graph).0.iter().filter(|(name, _)| is_parted(name)) {
            for &InputAxis { input, axis } in &axes[1..] {
                types[input].shape[axis] = Dim::symbol(&format!("{name}_of_input{input}_dim{axis}"));
            }
        }
        let mut types = types.into_iter();
        graph.rebuilt(|new, id, operands| match graph[id].is::<Input>().then(|| types.next()).flatten() {
            Some(ty) => Ok(Values::from_elem(new.add_input(graph.value_name(id.value()), ty)?, 1)),
            None => new.copy_node(graph, id, operands),
        })
    }
}
