//! A table that is also a layer's weights, which exporters often write twice.

use ndarray::ArrayView2;
use qcc_ir::ops::MatMul;
use qcc_ir::{Error, Graph, Value};

use super::layers::{Layer, layers_by_input};
use super::stored;

/// Makes each matmul whose weights equal an embedding table read that table.
pub(super) fn share_tables(graph: &mut Graph) -> Result<(), Error> {
    let lookups = graph.live_order().into_iter().filter_map(|id| stored::lookup(graph, id));
    let tables: Vec<_> = lookups.map(|[table, _]| table).collect();
    for layer in layers_by_input(graph).into_values().flatten() {
        let node = graph[layer.node].clone();
        let Some(&table) = tables.iter().find(|&&table| node.is::<MatMul>() && equals(graph, table, &layer)) else {
            continue;
        };
        if table != layer.source {
            let product = node.with_operands([graph[layer.node].operand(0), Some(table), node.operand(2)]);
            let result = graph.insert(product.with_op(MatMul::new(true).with_clamp(layer.clamp)))?.value();
            let name = graph.value_name(layer.node.value()).to_owned();
            graph.rename_value(result, &name);
            graph.replace(layer.node.value(), result)?;
            graph.remove_if_unused(layer.node);
        }
    }
    Ok(())
}

fn equals(graph: &Graph, table: Value, layer: &Layer) -> bool {
    let weights = layer.weights();
    let values = graph.constant(table).filter(|table| table.shape() == weights.shape()).map(|table| table.as_slice());
    let Some(Ok(values)) = values else { return false };
    ArrayView2::<f32>::from_shape(weights.dim(), values).is_ok_and(|table| table == weights)
}
