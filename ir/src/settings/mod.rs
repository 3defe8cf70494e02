//! Plain data that steers quantization: a target's rules, and a user's recipe.

mod recipe;
mod rules;

pub use recipe::{Method, Recipe, Selector, Settings};
pub use rules::{GroupLimit, Rules};
