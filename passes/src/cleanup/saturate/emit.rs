//! From chosen terms back to nodes.

use std::collections::HashMap;

use egg::Id;
use qcc_ir::ops::{Reshape, Transpose};
use qcc_ir::{Error, Graph, NewNode, OpError, Value};

use super::extract::{Choices, operands};
use super::regions::Region;
use super::terms::{Atom, Build, Term};
use crate::cleanup::constants::{Move, MovedConstant};

/// Adds the chosen terms and makes the region's readers read them. Returns how many nodes they compute.
pub(super) fn replace_region(graph: &mut Graph, region: &Region, choices: &Choices) -> Result<usize, Error> {
    let mut values = HashMap::new();
    for (class, term) in choices {
        let value = add_term(graph, region, *class, term, &values)?;
        values.insert(*class, value);
    }
    for &(old, class) in &region.roots {
        graph.replace(old, values[&region.terms.find(class)])?;
    }
    // Later regions look at who reads a value.
    region.roots.iter().rev().for_each(|&(old, _)| graph.remove_if_unused(old.node()));
    let computes =
        |(class, term): &&(Id, Term)| !matches!(term, Term::Atom(_)) && !region.terms.facts(*class).is_constant;
    Ok(choices.iter().filter(computes).count())
}

pub(super) fn add_term(
    graph: &mut Graph,
    region: &Region,
    class: Id,
    term: &Term,
    values: &HashMap<Id, Value>,
) -> Result<Value, Error> {
    let terms = &region.terms;
    let operands: Vec<_> = operands(terms, term).iter().map(|operand| values[operand]).collect();
    let (node, step) = match *term {
        Term::Apply([op, _]) => {
            let operation = terms.operation(op);
            let node = graph[operation.origin].with_operands(operands.clone()).with_shared_op(operation.op.clone());
            (node.declaring([operation.ty.elem.clone()]), None)
        }
        Term::Transpose([perm, _]) => {
            let perm = terms.permutation(perm).to_vec();
            let name = mover_name(graph, region, class, operands[0], "transposed");
            (NewNode::new(&name, Transpose::new(&*perm), [operands[0]]), Some(Move::Transpose(perm)))
        }
        Term::Reshape([target, x]) => {
            let (target, name) = (terms.target(target), mover_name(graph, region, class, operands[0], "reshaped"));
            let needs_operand = || OpError::Invalid("its shape does not follow from its operand's".into()).at(&name);
            let reshape = Reshape::between(&terms.ty(x).shape, &target.shape).ok_or_else(needs_operand)?;
            (NewNode::new(&name, reshape, [operands[0]]), target.fixed_shape().map(Move::Reshape))
        }
        Term::Atom(_) | Term::Operands(_) => {
            let Atom::Leaf(value, _) = terms.atom(class) else { unreachable!("only leaves are tensors") };
            return Ok(*value);
        }
    };
    match step.and_then(|step| MovedConstant::new(graph, operands[0], &[step]).ok()) {
        Some(constant) => constant.add_to(graph),
        None => Ok(graph.insert(node)?.value()),
    }
}

/// The name of the transpose or reshape that gave this class before, or else one made from the operand's.
fn mover_name(graph: &Graph, region: &Region, class: Id, operand: Value, suffix: &str) -> String {
    let gave_class = |term: &Term| !matches!(term, Term::Apply(_)) && region.terms.lookup(term.clone()) == Some(class);
    match region.nodes.iter().find(|(_, term)| gave_class(term)) {
        Some(&(node, _)) => graph[node].name().to_owned(),
        None => format!("{}.{suffix}", graph.value_name(operand)),
    }
}
