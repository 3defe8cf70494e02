//! Comparing two models whose images differ in layout, as a model and its source do after `--io-layout`.

use qcc_ir::{Graph, Value};

use crate::model::{Turn, state, turn_between, with_turned_edges};
use crate::{Dataset, Model};
use qcc_ir::diagnostic::Result;

/// `other` with its images in `model`'s layout and with `model`'s state, and `data` as both then take it, in whichever
/// layout it was saved.
pub(crate) fn aligned(model: &Model, other: &Model, data: &Dataset) -> Result<(Model, Dataset)> {
    let mut state = state::declared(model.graph());
    state.retain(|(output, input)| state::positions(other.graph(), output, input).is_ok());
    let other = &other.with_state(state)?;
    let (mut data, graph) = (data.shared_with(other), other.graph());
    let [inputs, outputs] = [true, false].map(|is_input| {
        let (own, others) = (edges(model.graph(), is_input), edges(graph, is_input));
        let turn = |&(name, edge): &(&str, Value)| -> Option<(String, Turn)> {
            let &(own_name, own_edge) =
                own.iter().find(|own_edge| own_edge.0 == name || own.len() + others.len() == 2)?;
            Some((own_name.to_owned(), turn_between((graph, edge), (model.graph(), own_edge), is_input)?))
        };
        others.iter().map(turn).collect::<Vec<_>>()
    });
    if inputs.iter().chain(&outputs).all(Option::is_none) {
        return Ok((other.clone(), data));
    }
    for (port, found) in other.inputs().into_iter().zip(&inputs) {
        if let Some((own_name, turn)) = found {
            data = data.or_turned(own_name, *turn).or_turned(&port.name, *turn);
        }
    }
    let [inputs, outputs] =
        [inputs, outputs].map(|found| found.into_iter().map(|found| Some(found?.1)).collect::<Vec<_>>());
    Ok((other.with_graph(with_turned_edges(graph, &inputs, &outputs).map_err(|error| other.blame(error))?), data))
}

fn edges(graph: &Graph, of_inputs: bool) -> Vec<(&str, Value)> {
    match of_inputs {
        true => graph.inputs().iter().map(|&input| (graph.value_name(input), input)).collect(),
        false => graph.outputs().iter().map(|output| (output.name.as_str(), output.value)).collect(),
    }
}
