//! Finding which sizes of a loop's carried values stay the same from step to step.

use super::BodyCarried;
use crate::{Dim, Graph, Value};

/// The last attempt at a body takes every size as free.
const MAX_ATTEMPTS: usize = 3;

/// Each attempt at a body repeats those at the loops inside it, so loops deeper than this get only the last.
const MAX_RETRIED_DEPTH: usize = 4;

/// A guess at the axes whose sizes change. Build the body on it until it [settles](Self::settle).
#[derive(Clone, Debug)]
pub struct CarriedAxes {
    free: Vec<Vec<usize>>,
    attempt: usize,
}

impl CarriedAxes {
    /// The first guess for `count` values, in a loop that lies inside `outer_loops` others.
    pub fn new(count: usize, outer_loops: usize) -> Self {
        let attempt = if outer_loops < MAX_RETRIED_DEPTH { 1 } else { MAX_ATTEMPTS };
        Self { free: vec![Vec::new(); count], attempt }
    }

    /// The marker of the carried value at `index`, which has `rank` axes.
    pub fn marker(&self, index: usize, rank: usize) -> BodyCarried {
        let free_axes = if self.attempt < MAX_ATTEMPTS { self.free[index].clone() } else { (0..rank).collect() };
        BodyCarried { index, free_axes }
    }

    /// Whether a body that took the markers `given` and made `next` bears the guess out. If not, the guess is widened.
    pub fn settle(&mut self, graph: &Graph, given: &[Value], next: &[Value]) -> bool {
        let mut holds = true;
        for (free, (&given, &next)) in self.free.iter_mut().zip(given.iter().zip(next)) {
            for (axis, (given, next)) in graph.ty(given).shape.iter().zip(&graph.ty(next).shape).enumerate() {
                if *given != Dim::UNKNOWN && !given.must_equal(next) {
                    free.push(axis);
                    holds = false;
                }
            }
        }
        self.attempt += 1;
        holds
    }
}
