//! The language of the e-graph, and the types that its analysis keeps.

use std::sync::Arc;

use egg::{Analysis, DidMerge, EGraph, Id, define_language};
use qcc_ir::{Dim, NodeId, Operator, TensorType, Value};

use crate::cleanup::transposes::permutation::{is_same_type, reshape_to};

define_language! {
    /// The first child of a transpose, a reshape or an apply is an [`Atom`] that holds its attributes.
    pub(super) enum Term {
        "transpose" = Transpose([Id; 2]),
        "reshape" = Reshape([Id; 2]),
        "apply" = Apply([Id; 2]),
        "operands" = Operands(Box<[Id]>),
        Atom(usize),
    }
}

#[derive(Clone, Debug)]
pub(super) enum Atom {
    /// A value from outside the region.
    Leaf(Value, Facts),
    Permutation(Vec<usize>),
    /// The type that a reshape gives.
    Target(TensorType),
    Operation(Operation),
}

/// A node of the region, perhaps in another layout.
#[derive(Clone, Debug)]
pub(super) struct Operation {
    pub origin: NodeId,
    pub op: Arc<dyn Operator>,
    pub ty: TensorType,
}

/// What is known of a class of tensors.
#[derive(Clone, Debug)]
pub(super) struct Facts {
    pub ty: TensorType,
    /// Whether it is a stored constant in some layout, and so free to move.
    pub is_constant: bool,
}

#[derive(Debug, Default)]
pub(super) struct Types {
    atoms: Vec<Atom>,
}

pub(super) type Terms = EGraph<Term, Types>;

impl Analysis<Term> for Types {
    /// `None` for attributes and lists.
    type Data = Option<Facts>;

    fn make(terms: &mut Terms, term: &Term, _: Id) -> Option<Facts> {
        let moved = |x: Id, ty| Facts { ty, is_constant: terms.facts(x).is_constant };
        match *term {
            Term::Transpose([perm, x]) => Some(moved(x, terms.ty(x).transposed(terms.permutation(perm)).ok()?)),
            Term::Reshape([target, x]) => Some(moved(x, terms.target(target).clone())),
            Term::Apply([op, _]) => Some(Facts { ty: terms.operation(op).ty.clone(), is_constant: false }),
            Term::Atom(index) => match &terms.analysis.atoms[index] {
                Atom::Leaf(_, facts) => Some(facts.clone()),
                _ => None,
            },
            Term::Operands(_) => None,
        }
    }

    fn merge(&mut self, ours: &mut Option<Facts>, theirs: Option<Facts>) -> DidMerge {
        if let (Some(ours), Some(theirs)) = (ours, theirs) {
            assert!(ours.ty.is_compatible(&theirs.ty), "a rule made {} equal to {}", ours.ty, theirs.ty);
        }
        DidMerge(false, false)
    }
}

/// Reading classes, and adding terms. Where a term would be ill-typed, `None` is returned.
pub(super) trait Build {
    fn atom(&self, id: Id) -> &Atom;
    fn facts(&self, id: Id) -> &Facts;
    fn operands(&self, id: Id) -> Vec<Id>;
    fn add_atom(&mut self, atom: Atom) -> Id;
    fn add_transpose(&mut self, x: Id, perm: &[usize]) -> Option<Id>;
    fn add_reshape(&mut self, x: Id, shape: &[Dim]) -> Option<Id>;
    fn add_apply(&mut self, operation: Operation, operands: Vec<Id>) -> Id;

    fn ty(&self, id: Id) -> &TensorType {
        &self.facts(id).ty
    }

    fn permutation(&self, id: Id) -> &[usize] {
        let Atom::Permutation(perm) = self.atom(id) else { unreachable!("a transpose has a permutation") };
        perm
    }

    fn target(&self, id: Id) -> &TensorType {
        let Atom::Target(ty) = self.atom(id) else { unreachable!("a reshape has a target") };
        ty
    }

    fn operation(&self, id: Id) -> &Operation {
        let Atom::Operation(operation) = self.atom(id) else { unreachable!("an apply has an operation") };
        operation
    }
}

impl Build for Terms {
    fn atom(&self, id: Id) -> &Atom {
        let index = self[id].iter().find_map(|term| if let Term::Atom(index) = term { Some(*index) } else { None });
        &self.analysis.atoms[index.expect("the class of an atom")]
    }

    fn facts(&self, id: Id) -> &Facts {
        self[id].data.as_ref().expect("the class of a tensor")
    }

    fn operands(&self, id: Id) -> Vec<Id> {
        egg::Language::children(&self[id].nodes[0]).to_vec()
    }

    fn add_atom(&mut self, atom: Atom) -> Id {
        let is_same = |known: &Atom| match (known, &atom) {
            (Atom::Leaf(a, _), Atom::Leaf(b, _)) => a == b,
            (Atom::Permutation(a), Atom::Permutation(b)) => a == b,
            (Atom::Target(a), Atom::Target(b)) => a == b,
            (Atom::Operation(a), Atom::Operation(b)) => {
                a.origin == b.origin && a.ty == b.ty && (Arc::ptr_eq(&a.op, &b.op) || a.op.attrs() == b.op.attrs())
            }
            _ => false,
        };
        let atoms = &mut self.analysis.atoms;
        let index = atoms.iter().position(is_same).unwrap_or(atoms.len());
        atoms.extend((index == atoms.len()).then_some(atom));
        self.add(Term::Atom(index))
    }

    fn add_transpose(&mut self, x: Id, perm: &[usize]) -> Option<Id> {
        if perm.is_sorted() {
            return Some(x);
        }
        let perm = self.add_atom(Atom::Permutation(perm.to_vec()));
        Some(self.add(Term::Transpose([perm, x])))
    }

    fn add_reshape(&mut self, x: Id, shape: &[Dim]) -> Option<Id> {
        let target = self.ty(x).reshaped(shape.into()).ok()?;
        if is_same_type(self.ty(x), &target) {
            return Some(x);
        }
        reshape_to(self.ty(x), &target)?;
        let target = self.add_atom(Atom::Target(target));
        Some(self.add(Term::Reshape([target, x])))
    }

    fn add_apply(&mut self, operation: Operation, operands: Vec<Id>) -> Id {
        let children = [self.add_atom(Atom::Operation(operation)), self.add(Term::Operands(operands.into()))];
        self.add(Term::Apply(children))
    }
}
