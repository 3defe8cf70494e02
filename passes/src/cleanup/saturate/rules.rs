//! The equalities. Each holds bit for bit; `dequantize(quantize(x)) = x` does not, and is not here.

use std::sync::LazyLock;

use egg::{Applier, Id, Pattern, PatternAst, Rewrite, Subst, Symbol, Var};
use qcc_ir::ops::{Dequantize, FakeQuant, Quantize};
use qcc_ir::{Dim, ElemType, Role, Shape};

use super::terms::{Build, Operation, Term, Terms, Types};
use crate::cleanup::transposes::permutation::{as_reshape, compose, inverse, reshape_first, transpose_first};
use crate::cleanup::transposes::sunk;

#[rustfmt::skip]
pub(super) static ALL: LazyLock<Vec<Rewrite<Term, Types>>> = LazyLock::new(|| vec![
    rule("merge-transposes",         "(transpose ?p (transpose ?q ?x))",                   merge_transposes),
    rule("merge-reshapes",           "(reshape ?s (reshape ?t ?x))",                       merge_reshapes),
    rule("transpose-as-reshape",     "(transpose ?p ?x)",                                  transpose_as_reshape),
    rule("reshape-before-transpose", "(reshape ?s (transpose ?p ?x))",                     reshape_before_transpose),
    rule("transpose-before-reshape", "(transpose ?p (reshape ?s ?x))",                     transpose_before_reshape),
    rule("hoist-transpose",          "(transpose ?p (apply ?op ?xs))",                     hoist_transpose),
    rule("sink-transpose",           "(apply ?op ?xs)",                                    sink_transpose),
    rule("hoist-reshape",            "(reshape ?s (apply ?op ?xs))",                       hoist_reshape),
    rule("sink-reshape",             "(apply ?op ?xs)",                                    sink_reshape),
    rule("hoist-quantize",           "(apply ?q (operands (apply ?op ?xs)))",              hoist_quantize),
    rule("quantize-dequantized",     "(apply ?q (operands (apply ?d (operands ?x))))",     quantize_dequantized),
]);

/// The right-hand side of a rule: from the pattern's variables, in order, to the terms that equal the match.
struct Equals<const N: usize, R> {
    variables: Vec<Var>,
    terms: fn(&mut Terms, [Id; N]) -> R,
}

impl<const N: usize, R: IntoIterator<Item = Id>> Applier<Term, Types> for Equals<N, R> {
    fn apply_one(
        &self,
        terms: &mut Terms,
        class: Id,
        found: &Subst,
        _: Option<&PatternAst<Term>>,
        _: Symbol,
    ) -> Vec<Id> {
        let equals = (self.terms)(terms, std::array::from_fn(|index| found[self.variables[index]]));
        equals.into_iter().filter(|&equal| terms.union(class, equal)).collect()
    }
}

fn rule<const N: usize, R: IntoIterator<Item = Id> + 'static>(
    name: &str,
    pattern: &str,
    terms: fn(&mut Terms, [Id; N]) -> R,
) -> Rewrite<Term, Types> {
    let pattern: Pattern<Term> = pattern.parse().expect("a rule's pattern parses");
    let variables = pattern.vars();
    Rewrite::new(name, pattern, Equals { variables, terms }).expect("a rule binds its variables")
}

fn merge_transposes(terms: &mut Terms, [second, first, x]: [Id; 3]) -> Option<Id> {
    terms.add_transpose(x, &compose(terms.permutation(first), terms.permutation(second)))
}

fn merge_reshapes(terms: &mut Terms, [target, _, x]: [Id; 3]) -> Option<Id> {
    let target = terms.target(target).clone();
    terms.add_reshape(x, &target.shape).filter(|&merged| terms.ty(merged).elem == target.elem)
}

fn transpose_as_reshape(terms: &mut Terms, [perm, x]: [Id; 2]) -> Option<Id> {
    as_reshape(terms.ty(x), terms.permutation(perm))?;
    terms.add_reshape(x, &terms.ty(x).transposed(terms.permutation(perm)).ok()?.shape)
}

fn reshape_before_transpose(terms: &mut Terms, [target, perm, x]: [Id; 3]) -> Option<Id> {
    terms.ty(x).check_movable().ok()?;
    let (shape, perm) = reshape_first(&terms.ty(x).shape, terms.permutation(perm), &terms.target(target).shape)?;
    let reshaped = terms.add_reshape(x, &shape)?;
    terms.add_transpose(reshaped, &perm)
}

fn transpose_before_reshape(terms: &mut Terms, [perm, target, x]: [Id; 3]) -> Option<Id> {
    terms.ty(x).check_movable().ok()?;
    let result = terms.target(target).transposed(terms.permutation(perm)).ok()?;
    let (perm, _) = transpose_first(&terms.ty(x).shape, terms.permutation(perm), &result.shape)?;
    let transposed = terms.add_transpose(x, &perm)?;
    terms.add_reshape(transposed, &result.shape)
}

/// Whether `x` is one value that is broadcast over a larger result, and so fits it in any layout.
fn is_broadcast_scalar(terms: &Terms, operation: &Operation, x: Id) -> bool {
    let is_single = |shape: &[Dim]| Dim::product(shape).is(1);
    operation.op.is_elementwise() && is_single(&terms.ty(x).shape) && !is_single(&operation.ty.shape)
}

/// The transpose of an operation's result, computed from transposed operands.
fn apply_transposed(terms: &mut Terms, [op, operands]: [Id; 2], perm: &[usize]) -> Option<Id> {
    let operation = terms.operation(op).clone();
    let (op, ty) = (sunk(&operation.op, &operation.ty, &inverse(perm))?.op, operation.ty.transposed(perm).ok()?);
    let mut operands = terms.operands(operands);
    let is_full = |&x: &Id| terms.ty(x).rank() == perm.len() && !is_broadcast_scalar(terms, &operation, x);
    operands.iter().copied().find(is_full)?;
    for x in &mut operands {
        if is_broadcast_scalar(terms, &operation, *x) {
            continue;
        }
        let shape = terms.ty(*x).shape.clone();
        if shape.len() < perm.len() {
            let ones = std::iter::repeat_n(Dim::from(1), perm.len() - shape.len());
            *x = terms.add_reshape(*x, &ones.chain(shape).collect::<Shape>())?;
        }
        *x = terms.add_transpose(*x, perm)?;
    }
    Some(terms.add_apply(Operation { op, ty, ..operation }, operands))
}

fn hoist_transpose(terms: &mut Terms, [perm, op, operands]: [Id; 3]) -> Option<Id> {
    let perm = terms.permutation(perm).to_vec();
    apply_transposed(terms, [op, operands], &perm)
}

/// The terms of the operands that are not constants.
fn operand_terms(terms: &Terms, operands: Id) -> impl Iterator<Item = &Term> {
    terms.operands(operands).into_iter().filter(|&x| !terms.facts(x).is_constant).flat_map(|x| terms[x].iter())
}

/// Takes the transpose of any one operand to the result. The other operands gain its inverse, which may then cancel.
fn sink_transpose(terms: &mut Terms, [op, operands]: [Id; 2]) -> Vec<Id> {
    let permutation = |term: &Term| if let Term::Transpose([perm, _]) = term { Some(terms.find(*perm)) } else { None };
    let mut perms: Vec<_> = operand_terms(terms, operands).filter_map(permutation).collect();
    perms.sort();
    perms.dedup();
    let sink = |perm| {
        let perm = Some(terms.permutation(perm).to_vec()).filter(|perm| perm.len() == terms.operation(op).ty.rank())?;
        let untransposed = apply_transposed(terms, [op, operands], &inverse(&perm))?;
        terms.add_transpose(untransposed, &perm)
    };
    perms.into_iter().filter_map(sink).collect()
}

/// An elementwise operation's result in `shape`, computed from reshaped operands.
fn apply_reshaped(terms: &mut Terms, [op, operands]: [Id; 2], shape: &[Dim]) -> Option<Id> {
    let (operation, mut operands) = (terms.operation(op).clone(), terms.operands(operands));
    let is_per_tensor = |op: &FakeQuant| op.grid.as_ref().is_some_and(|grid| grid.is_per_tensor());
    if !operation.op.is_elementwise() && !operation.op.downcast().is_some_and(is_per_tensor) {
        return None;
    }
    operation.ty.check_movable().ok()?;
    for x in &mut operands {
        let own = &terms.ty(*x).shape;
        if is_broadcast_scalar(terms, &operation, *x) && own.len() <= shape.len() {
            continue;
        }
        let is_whole =
            own.len() == operation.ty.rank() && own.iter().zip(&operation.ty.shape).all(|(a, b)| a.must_equal(b));
        terms.ty(*x).check_movable().ok().filter(|()| is_whole)?;
        *x = terms.add_reshape(*x, shape)?;
    }
    Some(terms.add_apply(Operation { ty: operation.ty.with_shape(shape), ..operation }, operands))
}

fn hoist_reshape(terms: &mut Terms, [target, op, operands]: [Id; 3]) -> Option<Id> {
    let shape = terms.target(target).shape.clone();
    apply_reshaped(terms, [op, operands], &shape)
}

fn sink_reshape(terms: &mut Terms, [op, operands]: [Id; 2]) -> Vec<Id> {
    let result = terms.operation(op).ty.shape.clone();
    let source = |term: &Term| if let Term::Reshape([_, x]) = term { Some(terms.ty(*x).shape.clone()) } else { None };
    let is_whole = |shape: &Shape| Dim::product(shape).must_equal(&Dim::product(&result));
    let shapes: Vec<_> = operand_terms(terms, operands).filter_map(source).filter(is_whole).collect();
    let sink = |shape: Shape| apply_reshaped(terms, [op, operands], &shape).and_then(|x| terms.add_reshape(x, &result));
    shapes.into_iter().filter_map(sink).collect()
}

/// Quantizing and then picking or joining values is the same as the other way round.
fn hoist_quantize(terms: &mut Terms, [quantize, mover, operands]: [Id; 3]) -> Option<Id> {
    let (quantize, mover) = (terms.operation(quantize).clone(), terms.operation(mover).clone());
    let only_moves = matches!(mover.op.role(), Role::MovesValues | Role::JoinsValues) && !mover.op.is_elementwise();
    quantize.op.downcast::<Quantize>().filter(|_| only_moves && mover.ty.elem == ElemType::F32)?;
    quantize.ty.check_movable().ok()?;
    let mut operands = terms.operands(operands);
    for x in &mut operands {
        let ty = terms.ty(*x).with_elem(quantize.ty.elem.clone());
        *x = terms.add_apply(Operation { ty, ..quantize.clone() }, vec![*x]);
    }
    Some(terms.add_apply(Operation { ty: quantize.ty, ..mover }, operands))
}

fn quantize_dequantized(terms: &mut Terms, [quantize, dequantize, x]: [Id; 3]) -> Option<Id> {
    let (quantize, dequantize) = (terms.operation(quantize), terms.operation(dequantize));
    quantize.op.downcast::<Quantize>().zip(dequantize.op.downcast::<Dequantize>())?;
    let grid = terms.ty(x).elem.grid()?;
    // An `f32` tells all the points of such a grid apart.
    let is_sharp = grid.storage().bits() <= 16 && grid.scales().iter().all(|scale| (1e-30..1e30).contains(scale));
    (is_sharp && dequantize.ty.elem == ElemType::F32 && quantize.ty.elem == terms.ty(x).elem).then_some(x)
}
